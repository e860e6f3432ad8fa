"""Mixtures on simulated cards that are too small for them, placed by the planner."""

import logging

import pytest

from dev.card import Card
from dev.card.stand_ins import STAND_INS
from runner import LLMPipeline, LoadOptions, check_machine
from runner.model.host_experts import tuning
from runner.model.host_experts.tuning import COPIED, ON_CPU
from runner.model.layers.host_experts import HostExperts
from runner.model.local import plan_whole
from tests.oracle import TINY_TOKENS, Oracle, greedy, tiny_prompt
from tests.tiny import EXPERT_FAMILIES, save_tiny_model

SMALL = {"dtype": "float32", "max_num_seqs": 2, "max_num_batched_tokens": 24, "max_model_len": 48}
BREAK_EVEN = 8  # tokens
EXPERT_VALUES = 64 * 256  # in one projection of one expert
BYTE_SECONDS = 1e-12


@pytest.fixture
def small_cards(cards, monkeypatch):
    """The CPU takes a millisecond for each token, and copying the experts as long as `break_even` tokens.

    Only uploads take the cards any time, so their clocks count the bytes, those inside graphs too.
    """

    def install(count=1, break_even=BREAK_EVEN):
        def seconds(way, layers, tokens, dtype):
            return (tokens if way is HostExperts.on_cpu else break_even) / 1000

        machine = cards(*(Card(multiprocessors=1) for _ in range(count)))
        machine.duration = lambda name, ends: ends[1].nbytes * BYTE_SECONDS if name == "upload" else 0
        monkeypatch.setattr(tuning, "_seconds", seconds)
        monkeypatch.setattr("runner.model.graphs.buckets.DECODE_TOKENS", (2,))
        monkeypatch.setattr("runner.model.graphs.buckets.MIXED_TOKENS", (BREAK_EVEN,))
        monkeypatch.setattr("runner.kernels.cpu.matrix._CHUNK_BYTES", 1)  # one expert at a time
        return machine

    return install


def uploaded_bytes(machine, work):
    before = sum(card.queued_seconds for card in machine.cards)
    work()
    return (sum(card.queued_seconds for card in machine.cards) - before) / BYTE_SECONDS


def save_mixture(folder, family="qwen3_moe", **changes):
    """At least two layers have experts, which outweigh a cache."""
    sizes = {"intermediate_size": 256, "moe_intermediate_size": 256}
    two_layers = {"num_hidden_layers": 2, "layer_types": ["linear_attention", "full_attention"]}
    by_family = {
        "qwen3_5_moe": two_layers,
        "qwen3_next": two_layers,
        "granite4": two_layers,
        "nemotron_h": {"layers_block_type": ["linear_attention", "moe", "full_attention", "moe"]},
        "deepseek_v3": {"num_hidden_layers": 3},
        "glm4_moe_lite": {"num_hidden_layers": 3},
        "gemma4": {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2},
        "jamba": {"num_experts": 16, "expert_layer_period": 1, "expert_layer_offset": 0},
    }
    return save_tiny_model(folder, family, **sizes | by_family.get(family, {}) | changes)


def too_small(model, count=1, **options):
    """Options with budgets that would leave the whole model no room for a cache."""
    options = SMALL | options
    _, whole, _ = plan_whole(model, LoadOptions(**options, pipeline_parallel_size=count))
    taken = {card.index: whole.budgets[card.index] - room for card, room in whole.forecast.rooms.items()}
    return options | {"max_memory": taken}


def assert_matches_generate(llm, oracle):
    """The short prompt goes through the CPU alone, and the long one's first chunk through the copies."""
    prompts = [tiny_prompt(length) for length in (3, 30)]
    replies = llm.generate_batch(prompts, greedy(4))
    assert [reply.token_ids for reply in replies] == [oracle.generate(it, 4, TINY_TOKENS) for it in prompts]


@pytest.mark.parametrize("family", [*EXPERT_FAMILIES, "gemma4"])
def test_every_family_with_experts_matches_generate_and_decodes_without_copying(
    small_cards, tmp_path, caplog, family
):
    model = save_mixture(tmp_path, family)
    oracle, machine = Oracle(model), small_cards()
    with LLMPipeline(model, **too_small(model)) as llm:
        assert llm.info.device_map["cpu"].startswith("the experts of layers")
        assert {ON_CPU, COPIED} <= set(llm.info.kernels)
        assert ("CUDA graphs" in llm.info.kernels) == llm.info.paged
        assert llm.info.max_model_len == SMALL["max_model_len"]
        assert "Running without" not in caplog.text
        assert uploaded_bytes(machine, lambda: assert_matches_generate(llm, oracle)) > 16 * 4 * EXPERT_VALUES
        assert uploaded_bytes(machine, lambda: llm.generate([5], greedy(3))) < EXPERT_VALUES


def test_quantised_experts_stay_codes_and_a_step_is_graphs_around_them(small_cards, tmp_path, caplog):
    model, machine = save_mixture(tmp_path, num_experts=16), small_cards()
    options = too_small(model, quantization="int4")
    assert "cpu: the experts of layers 0-1" in check_machine(model, **options)[-1].detail
    with caplog.at_level(logging.INFO), LLMPipeline(model, **options) as llm:
        assert "Leaving 2 layers' experts" in caplog.text
        assert f"A step of over {BREAK_EVEN} tokens copies the experts" in caplog.text
        values = 2 * 16 * 3 * EXPERT_VALUES
        copied = uploaded_bytes(machine, lambda: llm.generate(tiny_prompt(20), greedy(1)))
        assert values / 2 < copied < llm.info.weight_bytes < values

        machine.launches.clear()
        assert uploaded_bytes(machine, lambda: llm.generate([5], greedy(3))) < EXPERT_VALUES / 2
        assert machine.launches["graph"] == 3 * 3  # before, between and after the two layers' experts
        assert not machine.launches["attend"]


def test_on_two_cards_a_prompt_stays_on_the_cpu_where_that_is_faster(small_cards, tmp_path):
    model = save_mixture(tmp_path, num_hidden_layers=4)
    oracle, machine = Oracle(model), small_cards(2, break_even=1000)
    with LLMPipeline(model, **too_small(model, count=2)) as llm:
        assert llm.info.device_map.keys() == {"cuda:0", "cuda:1", "cpu"}
        assert COPIED not in llm.info.kernels
        assert uploaded_bytes(machine, lambda: assert_matches_generate(llm, oracle)) < 4 * EXPERT_VALUES


def test_copies_that_the_card_gets_wrong_are_not_used(small_cards, tmp_path, monkeypatch, caplog):
    model = save_mixture(tmp_path)
    small_cards()
    monkeypatch.setitem(STAND_INS, "panels_to_rows", lambda rows, **_: rows.zero_())
    device_map = {"": 0, "model.layers.1.mlp.experts": "cpu"}
    with LLMPipeline(model, **SMALL, quantization="int4", device_map=device_map) as llm:
        assert ON_CPU in llm.info.kernels
        assert COPIED not in llm.info.kernels
    assert f"Running without {COPIED}" in caplog.text


@pytest.mark.gpu
def test_a_real_card_matches_generate(tmp_path):
    model = save_mixture(tmp_path)
    with LLMPipeline(model, **SMALL, device_map={"": 0, "model.layers.1.mlp.experts": "cpu"}) as llm:
        assert {ON_CPU, "CUDA graphs"} <= set(llm.info.kernels)
        assert_matches_generate(llm, Oracle(model))
