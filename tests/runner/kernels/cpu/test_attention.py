import itertools

import pytest
import torch

from runner.kernels.cpu.attention import NativeAttention
from runner.kernels.paged import AttentionBatch
from runner.kernels.reference import ReferenceAttention

CPU = torch.device("cpu")
# Tokens that each of four sequences brings to each step: prompts, later chunks, then decoding.
STEPS = [(150, 1, 16, 3), (131, 1, 17, 1), (1, 1, 1, 1)]
LONGEST = 282


def make_batch(tables, block_size, starts, widths):
    positions = [torch.arange(start, start + width) for start, width in zip(starts, widths, strict=True)]
    slots = [
        table[at // block_size].long() * block_size + at % block_size
        for table, at in zip(tables, positions, strict=True)
    ]
    query_starts = torch.tensor([0, *itertools.accumulate(widths)], dtype=torch.int32)
    lengths = (starts + torch.tensor(widths)).int()
    return AttentionBatch(torch.cat(slots), query_starts, lengths, tables, max(widths), LONGEST)


def run_steps(kernel, heads, kv_heads, head_dim, block_size, scale=0.3, **settings):
    torch.manual_seed(0)
    blocks = 4 * -(-LONGEST // block_size)
    cache = kernel.allocate((blocks, kv_heads, block_size, head_dim), torch.float32, CPU)
    cache.keys.fill_(torch.nan)
    cache.values.fill_(torch.nan)
    tables, starts = torch.randperm(blocks).view(4, -1).int(), torch.zeros(4, dtype=torch.int64)
    outputs = []
    for widths in STEPS:
        inputs = [torch.randn(n, sum(widths), head_dim).transpose(0, 1) for n in (heads, kv_heads, kv_heads)]
        batch = make_batch(tables, block_size, starts, widths)
        outputs.append(kernel(*inputs, cache, batch, scale=scale, **settings))
        starts += torch.tensor(widths)
    return torch.cat(outputs), cache.keys, cache.values


def assert_matches_reference(library, *shape, **settings):
    actual = run_steps(NativeAttention(library), *shape, **settings)
    expected = run_steps(ReferenceAttention(), *shape, **settings)
    assert actual[0].isfinite().all()
    torch.testing.assert_close(actual, expected, atol=1e-4, rtol=1e-4, equal_nan=True)


@pytest.mark.parametrize(
    ("heads", "kv_heads", "head_dim", "block_size"),
    [(9, 3, 64, 16), (2, 2, 80, 32), (7, 1, 10, 5), (2, 1, 16, 1), (2, 1, 32, 200), (70, 1, 4, 24)],
)
def test_output_and_cache_match_the_reference(library, heads, kv_heads, head_dim, block_size):
    assert_matches_reference(library, heads, kv_heads, head_dim, block_size)


@pytest.mark.parametrize(
    "settings",
    [{"window": 1}, {"window": 24}, {"window": 140, "softcap": 2.0}, {"softcap": 50.0}, {"scale": 10.0}],
    ids=str,
)
def test_windows_caps_and_sharp_scores_match_the_reference(library, settings):
    assert_matches_reference(library, 4, 2, 32, 16, **settings)


def test_other_precisions_are_declined(library):
    with pytest.raises(ValueError, match="float32 on the CPU"):
        NativeAttention(library).allocate((1, 1, 16, 16), torch.bfloat16, CPU)


def test_a_cache_in_another_layout_is_refused(library):
    cache = ReferenceAttention().allocate((1, 1, 16, 8), torch.float32, CPU)
    batch = make_batch(torch.zeros(1, 1, dtype=torch.int32), 16, torch.tensor([0]), [2])
    with pytest.raises(ValueError, match="a cache that it allocated"):
        NativeAttention(library)(*torch.zeros(3, 2, 1, 8), cache, batch, scale=1.0)
