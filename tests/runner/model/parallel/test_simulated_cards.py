"""Two ranks on simulated cards, with a stand-in for NCCL."""

from contextlib import ExitStack
from unittest.mock import patch

import pytest

from dev.card import Card
from dev.card.nccl import simulated_nccl
from runner import LLMPipeline, check_machine
from runner.model.graphs.recording import GRAPHS
from tests.oracle import TINY_TOKENS, Oracle, greedy, runtime_of, tiny_prompt
from tests.tiny import save_tiny_model

SMALL = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 128}
ON_CARDS = """
from dev.card import Card, simulated
from dev.card.nccl import simulated_nccl
undo.enter_context(simulated_nccl(undo.enter_context(simulated(Card(), Card()))))
from tests.conftest import FEW_GRAPHS
for name, sizes in FEW_GRAPHS.items():  # as the `cards` fixture does
    undo.enter_context(patch(name, sizes))
undo.enter_context(patch("runner.kernels.timing.seconds", lambda *_: 1.0))
"""


@pytest.mark.parametrize("family", ["llama", "qwen3_moe"])
def test_graphs_hold_the_collectives_and_match_generate(two_ranks, cards, tmp_path, caplog, family):
    model, prompts = save_tiny_model(tmp_path, family), [tiny_prompt(length) for length in (3, 40)]
    oracle = Oracle(model)
    expected = [oracle.generate(prompt, 10, TINY_TOKENS) for prompt in prompts]
    machine = cards(Card(), Card())
    with simulated_nccl(machine), two_ranks(model, ON_CARDS, **SMALL, max_memory=None) as llm:
        assert list(llm.info.device_map) == ["cuda:0 (rank 0)", "cuda:1 (rank 1)"], caplog.text
        assert {GRAPHS, "merged projections", "fused residual"} <= set(llm.info.kernels)
        before = machine.cards[0].replays
        llm.generate(tiny_prompt(20, seed=1), greedy(1))
        assert machine.cards[0].replays == before + 1, "a prompt is replayed too"
        assert [reply.token_ids for reply in llm.generate_batch(prompts, greedy(10))] == expected
        assert machine.cards[0].replays > before + 1
        assert not machine.cards[1].peak, "rank 0 keeps off the other's card"


TIMED = """
from runner.model.graphs.buckets import GraphLimits
undo.enter_context(patch("runner.model.graphs.buckets.MIXED_TOKENS", (16, 32)))
undo.enter_context(patch("runner.model.local.graph_limits", lambda *_, limits=GraphLimits({}): limits))
"""
# When it sizes its cache, a rank records only its largest graphs. So this fails once they record together.
FAILS_THE_PROBE = """
from runner.model.graphs import recording
def fault(executor, probe, real=recording._graph_fault):
    return real(executor, probe) or ("it is wrong" if len(executor.buckets.mixed) > 1 else None)
undo.enter_context(patch.object(recording, "_graph_fault", fault))
"""


@pytest.mark.parametrize(
    ("ours", "theirs", "agreed"),
    [
        (TIMED.format(32), TIMED.format(16), [16]),
        (TIMED.format(0), TIMED.format(32), []),
        (TIMED.format(32), TIMED.format(32) + FAILS_THE_PROBE, []),
    ],
    ids=["rank 1 times fewer", "rank 0 times none", "rank 1's fail the probe"],
)
def test_ranks_replay_only_the_prompts_that_all_can(
    two_ranks, cards, tiny_model, caplog, ours, theirs, agreed
):
    prompts, oracle = [tiny_prompt(length, seed=length) for length in (12, 30)], Oracle(tiny_model)
    expected = [oracle.generate(prompt, 4, TINY_TOKENS) for prompt in prompts]
    with simulated_nccl(cards(Card(), Card())), ExitStack() as undo:
        exec(ours, {"undo": undo, "patch": patch})
        with two_ranks(tiny_model, ON_CARDS + theirs, **SMALL, max_memory=None) as llm:
            assert (len(llm.info.device_map), GRAPHS in llm.info.kernels) == (2, True), caplog.text
            assert [it.tokens for it in runtime_of(llm).model.executor.meter.buckets.mixed] == agreed
            assert [llm.generate(prompt, greedy(4)).token_ids for prompt in prompts] == expected


def test_check_says_what_serve_does_with_too_few_cards(cards, tiny_model):
    cards(Card())
    verdict = check_machine(tiny_model, **SMALL, tensor_parallel_size=2)[-1]
    assert verdict.ok
    assert "2 ranks need a GPU each, and 1 can be used" in verdict.detail


def test_with_too_few_cards_the_model_is_served_whole(cards, tiny_model, caplog):
    caplog.set_level("INFO", "runner")
    cards(Card())
    with LLMPipeline(tiny_model, **SMALL, tensor_parallel_size=2) as llm:
        assert list(llm.info.device_map) == ["cuda:0"]
    assert "2 ranks need a GPU each, and 1 can be used" in caplog.text
    assert "a first start compiles them" in caplog.text
