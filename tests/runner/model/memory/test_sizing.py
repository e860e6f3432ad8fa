import pytest
import torch

from dev.card import Card
from runner import LLMPipeline, LoadOptions, ModelLoadError, SamplingParams
from runner.engine.layout import CacheLayout
from runner.model.memory.rehearsal import largest_plan
from runner.model.memory.sizing import count_blocks
from runner.model.step_limits import StepLimits, step_limits
from runner.model.weights.network import load_network
from tests.oracle import tiny_prompt
from tests.tiny import save_tiny_model

MIB = 2**20


def test_the_device_with_the_least_room_for_its_layers_sets_the_cache():
    rooms, costs = {"a": 1600 * 11, "b": 1600 * 16}, {"a": 100, "b": 200}
    assert count_blocks(rooms, costs, 10**9, LoadOptions()) == 7  # and one for padding
    assert count_blocks(rooms, costs, 10**9, LoadOptions(kv_cache_bytes=4800 * 3)) == 3
    assert count_blocks(rooms, costs, 10**9, LoadOptions(kv_cache_bytes=10**9)) == 7
    with pytest.raises(ModelLoadError, match="no room for the cache"):
        count_blocks({"a": -5, "b": 10**9}, costs, 10**9, LoadOptions())


def test_a_step_has_a_token_for_every_sequence():
    assert step_limits(LoadOptions(max_num_batched_tokens=32), on_gpu=False) == StepLimits(32, 32)
    assert step_limits(LoadOptions(max_num_seqs=512), on_gpu=False) == StepLimits(512, 512)


@pytest.mark.parametrize("context", [100, 2048])
def test_the_measured_step_is_the_largest_that_the_scheduler_may_make(context):
    spans = largest_plan(StepLimits(256, 8), context, CacheLayout(1, 16)).spans
    assert (len(spans), sum(span.width for span in spans)) == (8, 256)
    assert max(span.end for span in spans) == context


def test_scoring_a_prompt_beside_a_crowd_stays_within_the_budget_and_the_cache_takes_the_rest(
    cards, tmp_path
):
    model, card = save_tiny_model(tmp_path, vocab_size=20_000), cards(Card(), Card(2**30)).cards[1]
    with LLMPipeline(model, max_memory={1: 85 * MIB}, max_num_seqs=16, max_num_batched_tokens=512) as llm:
        torch.cuda.reset_peak_memory_stats(1)
        params = [SamplingParams(max_tokens=4, top_p=0.9)] * 15 + [
            SamplingParams(max_tokens=1, prompt_logprobs=5)
        ]
        llm.generate_batch([*([5 + row] for row in range(15)), tiny_prompt(900)], params)
    assert 55 * MIB < card.peak <= 85 * MIB


@pytest.mark.parametrize(("taken", "least", "most"), [(200 * MIB, 45, 64), (980 * MIB, 5, 30)])
def test_what_another_process_takes_during_the_load_counts_only_if_the_card_runs_short(
    cards, tiny_model, monkeypatch, taken, least, most
):
    def load_beside_a_stranger(*arguments):
        card.taken = taken
        return load_network(*arguments)

    (card,) = cards(Card(1024 * MIB)).cards
    monkeypatch.setattr("runner.model.local.load_network", load_beside_a_stranger)
    with LLMPipeline(tiny_model, max_memory={0: 64 * MIB}, max_num_batched_tokens=128) as llm:
        assert least * MIB < llm.info.cache_bytes < most * MIB
