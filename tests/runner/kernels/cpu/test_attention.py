from dataclasses import replace

import pytest
import torch

from runner.kernels.cpu.attention import NativeAttention
from runner.kernels.paged import HeadShape, Scoring
from runner.kernels.reference import ReferenceAttention
from tests.runner.kernels.cuda.steps import STEPS, Step, assert_matches_reference, make_batch, run

LONG = ((150, 150), (131, 281), (1, 282), (17, 33), (1, 1))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_size"),
    [(9, 3, 64, 16), (2, 2, 80, 32), (7, 1, 10, 5), (2, 1, 16, 1), (2, 1, 32, 200), (70, 1, 4, 24)],
)
@pytest.mark.parametrize("quantised", [False, True])
def test_output_and_cache_match_the_reference(library, heads, kv_heads, head_dim, block_size, quantised):
    step = Step(LONG, heads, kv_heads, head_dim, block_size, quantised=quantised)
    assert_matches_reference(step, torch.float32, "cpu", NativeAttention(library))


@pytest.mark.parametrize("name", STEPS)
def test_each_kind_of_step_matches_the_reference(library, name):
    step = STEPS[name]
    for each in (step, replace(step, sequences=LONG, block_size=24))[: 1 + (step.dim < 100)]:
        assert_matches_reference(each, torch.float32, "cpu", NativeAttention(library))


@pytest.mark.parametrize("name", [name for name, step in STEPS.items() if step.quantised])
def test_the_reference_rounds_to_8_bits_and_attends_to_what_it_stored(name):
    assert_matches_reference(STEPS[name], torch.float32, "cpu", ReferenceAttention())


def test_sharp_scores_match_the_reference(library):
    step = Step(LONG, scale=10.0, sinks=True)
    actual, expected = (
        run(it, step, torch.float32, "cpu")[0] for it in (NativeAttention(library), ReferenceAttention())
    )
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4)


def test_other_precisions_are_declined(library):
    with pytest.raises(ValueError, match="float32 on the CPU"):
        NativeAttention(library).lay_out(torch.empty(1, 256, dtype=torch.bfloat16), HeadShape(1, 8, 8))


def test_a_cache_in_another_layout_is_refused(library):
    cache = ReferenceAttention().lay_out(torch.empty(2, 256), HeadShape(1, 8, 8))
    with pytest.raises(ValueError, match="a cache that it laid out"):
        NativeAttention(library)(*torch.zeros(3, 2, 1, 8), cache, make_batch(Step(((2, 2),))), Scoring(1.0))
