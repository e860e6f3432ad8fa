"""Random attention steps, and how far a kernel's result for one is from the reference's."""

from dataclasses import dataclass, replace
from itertools import accumulate
from unittest.mock import patch

import torch

from runner.engine.layout import Window
from runner.kernels.cuda import attention_kernel
from runner.kernels.layer_cache import dequantise_kv, lay_out_cache, token_bytes, write_slots
from runner.kernels.paged import AttentionBatch, HeadShape, PromptChunk, RmsNorm, Rotation, Scoring
from runner.kernels.reference import ReferenceAttention


@dataclass(frozen=True)
class Step:
    sequences: tuple[tuple[int, int], ...]  # (new tokens, context with them)
    heads: int = 4
    kv_heads: int = 2
    dim: int = 16
    block_size: int = 16
    window: int | None = None
    chunked: bool = False
    softcap: float | None = None
    sinks: bool = False
    value_dim: int = 0  # if not `dim`
    latent: bool = False
    scale: float = 0
    first_block: int = 0
    context_bound: int = 0  # a graph knows only an upper bound
    heads_first: bool = False  # how the query lies in memory
    rotary_dim: int = 0  # if the kernel also rotates
    normed: bool = False
    quantised: bool = False
    value_size: float = 1
    images: tuple[tuple[int, int], ...] = ()  # runs of the step's tokens that see each other


DECODING = ((1, 1), (1, 16), (1, 17), (1, 70))
MIXED = ((1, 33), (37, 37), (1, 1), (5, 90), (32, 48))
STEPS = {
    "decoding": Step(DECODING),
    "prompts beside decoding": Step(MIXED),
    "no grouping": Step(MIXED, heads=2),
    "groups of three": Step(MIXED, heads=6),
    "a group wider than a tile": Step(((1, 20), (1, 3)), heads=20, kv_heads=1),
    "head size 80": Step(MIXED, dim=80),
    "head size 8": Step(DECODING, dim=8),
    "blocks of five": Step(MIXED, block_size=5),
    "query stored head by head": Step(MIXED, heads_first=True),
    "window": Step(MIXED, window=7),
    "window of one": Step(DECODING, window=1),
    "soft cap": Step(MIXED, softcap=1.5),
    "chunks": Step(MIXED, window=20, chunked=True),
    "sinks": Step(MIXED, sinks=True, window=40),
    "narrower values": Step(MIXED, dim=24, value_dim=10),
    "latent": Step(MIXED, kv_heads=1, dim=48, value_dim=40, latent=True),
    "wide latent": Step(((1, 20), (3, 9)), heads=20, kv_heads=1, dim=576, value_dim=512, latent=True),
    "sinks and a chunk, split": Step(((1, 700), (3, 601)), sinks=True, window=600, chunked=True),
    "long context, split": Step(((1, 700), (1, 3))),
    "long window, split": Step(((1, 700),), window=300),
    "guesses after a long context, split": Step(((6, 515),), window=257, softcap=2.0),
    "a long context beside a prompt, split": Step(((20, 20), (1, 900), (3, 400))),
    "short context under a large bound": Step(((1, 5),), context_bound=4096),
    "empty sequences at the end, split": Step(((20, 20), (1, 900), (2, 300), (0, 0), (0, 0))),
    "images": Step(MIXED, images=((3, 30), (33, 38), (44, 70))),
    "images wider than the window": Step(MIXED, window=7, images=((3, 30), (44, 70))),
    "an image after a long context, split": Step(((1, 9), (20, 700)), window=600, images=((2, 19),)),
    "rotated": Step(MIXED, rotary_dim=16),
    "normed and rotated in part": Step(MIXED, heads=12, dim=24, rotary_dim=6, normed=True, heads_first=True),
}
_ALSO_IN_8_BITS = (
    *("decoding", "prompts beside decoding", "head size 80", "blocks of five", "soft cap", "sinks", "images"),
    *("narrower values", "latent", "wide latent", "long window, split", "normed and rotated in part"),
)
STEPS |= {f"8 bits: {name}": replace(STEPS[name], quantised=True) for name in _ALSO_IN_8_BITS}
STEPS["8 bits: a latent with no rotary part"] = replace(STEPS["8 bits: latent"], dim=40)
STEPS["8 bits: values of zero"] = Step(DECODING, quantised=True, value_size=0)


def make_batch(step):
    """The step's metadata, with blocks in random order. Table entries past a context name a spare block."""
    counts = [-(-context // step.block_size) for _, context in step.sequences]
    order = (torch.randperm(sum(counts)) + step.first_block + 1).split(counts)
    tables = torch.nn.utils.rnn.pad_sequence(order, batch_first=True, padding_value=step.first_block)
    widths, contexts = zip(*step.sequences, strict=True)
    slots = [
        _slots(tables[row], context - width, context, step)
        for row, (width, context) in enumerate(step.sequences)
    ]
    last_seen = None
    if step.images:
        last_seen = torch.cat(
            [torch.arange(context - width, context) for width, context in step.sequences]
        ).int()
        for first, end in step.images:
            last_seen[first:end] = last_seen[end - 1]
    return AttentionBatch(
        slot_mapping=torch.cat(slots),
        query_starts=torch.tensor([0, *accumulate(widths)], dtype=torch.int32),
        context_lens=torch.tensor(contexts, dtype=torch.int32),
        block_tables=tables.int(),
        max_query_len=max(widths),
        max_context_len=max(*contexts, step.context_bound),
        chunks=[
            PromptChunk(row, sum(widths[:row]), context - width, width)
            for row, (width, context) in enumerate(step.sequences)
            if width > 1
        ],
        last_seen=last_seen,
    )


def _slots(table, start, stop, step):
    positions = torch.arange(start, stop)
    return table[positions // step.block_size].long() * step.block_size + positions % step.block_size


def run(kernel, step, dtype, device, rounding=None):
    """The kernel's output and the cache it leaves. Every block that the step may not read holds NaN."""
    torch.manual_seed(0)

    def random(*shape):
        return torch.randn(shape).to(rounding or dtype).to(device, dtype)

    batch = make_batch(step)
    shape = HeadShape(step.kv_heads, step.dim, step.value_dim or step.dim, step.latent)
    cache = _empty_cache(kernel, step, shape, int(batch.block_tables.max()) + 1, dtype, device)
    for table, (width, context) in zip(batch.block_tables, step.sequences, strict=True):
        first = Window(step.window, step.chunked).first_seen(context - width) if step.window else 0
        past = _slots(table, first // step.block_size * step.block_size, context - width, step)
        key = random(len(past), step.kv_heads, step.dim)
        value = key if step.latent else random(*key.shape)
        write_slots(cache, past.to(device), key, value[..., : shape.value_dim] * step.value_size)

    merged = random(len(batch.slot_mapping), step.heads + 2 * step.kv_heads, step.dim)
    query, key, value = merged.split([step.heads, step.kv_heads, step.kv_heads], dim=1)
    value *= step.value_size
    value = (key if step.latent else value)[..., : shape.value_dim]
    if step.heads_first:
        query = query.transpose(0, 1).contiguous().transpose(0, 1)
    sinks = 2 + random(step.heads) if step.sinks else None
    scoring = Scoring(step.scale or step.dim**-0.5, step.window, step.chunked, step.softcap, sinks)
    rotation = None
    if step.rotary_dim:
        norms = [RmsNorm(random(step.dim), 0.1, offset) for offset in (0.0, 1.0) if step.normed]
        angles = random(len(key), step.rotary_dim)
        rotation = Rotation(angles.cos(), angles.sin(), *norms)
    output = kernel(query, key, value, cache, batch.to(torch.device(device)), scoring, rotation)
    keys, values = cache.keys[step.first_block :].cpu(), cache.values[step.first_block :].cpu()
    if step.quantised:
        keys, values = dequantise_kv(keys, values, cache.scales[step.first_block :].cpu(), latent=step.latent)
    return [tensor.float().cpu() for tensor in (output, keys, values)]


def _empty_cache(kernel, step, shape, blocks, dtype, device):
    """As in a row of memory that serves two layers."""
    dtype = torch.int8 if step.quantised else dtype
    size = step.block_size * token_bytes(shape, dtype)
    row = torch.empty((blocks, 2 * size + 256), dtype=torch.uint8, device=device)
    row[step.first_block :] = 255  # NaN in every type of float
    return lay_out_cache(kernel, row[:, size:-256], shape, dtype)


def assert_matches_reference(step, dtype, device, kernel=None):
    output, *cache = run(kernel or attention_kernel(), step, dtype, device)
    exact = replace(step, first_block=0, quantised=False)
    expected, *expected_cache = run(ReferenceAttention(), exact, torch.float32, "cpu", rounding=dtype)
    tolerance = max(2e-5, 3 * torch.finfo(dtype).eps)
    rounding = tolerance if step.rotary_dim else 0
    if step.quantised:
        _assert_rounded_to_8_bits(cache, expected_cache, step, rounding)
        expected = _attend_exactly_to(*cache, exact, dtype)
    else:
        torch.testing.assert_close(cache, expected_cache, atol=rounding, rtol=rounding, equal_nan=True)
    torch.testing.assert_close(output, expected, atol=tolerance * step.value_size, rtol=tolerance)


def _assert_rounded_to_8_bits(cache, exact_cache, step, rounding):
    """Each number is within half a code of the exact one. A latent's rotary part has codes of its own."""
    own = slice(step.value_dim if step.latent else 0, None)
    for actual, exact in ((cache[0][..., own], exact_cache[0][..., own]), (cache[1], exact_cache[1])):
        assert actual.isnan().equal(exact.isnan())
        if exact.numel():
            limit = exact.abs().amax(-1, keepdim=True) * (0.501 / 127 + rounding)
            assert not ((actual - exact).abs() > limit).any()


def _attend_exactly_to(keys, values, step, rounding):
    """The reference's output over an exact cache that holds these. A tie may round to either code."""

    def fill(cache, *_):
        cache.keys[:], cache.values[:] = keys, values

    with patch("runner.kernels.reference.write_slots", fill):
        return run(ReferenceAttention(), step, torch.float32, "cpu", rounding)[0]


def launch(steps, dtype):
    for step in steps:
        run(attention_kernel(), step, dtype, "cpu")
