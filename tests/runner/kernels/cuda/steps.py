"""Random attention steps, and how far a kernel's result for one is from the reference's."""

from dataclasses import dataclass, replace
from itertools import accumulate

import torch

from runner.engine.cache.layout import Window
from runner.kernels.cuda import attention_kernel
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
    "rotated": Step(MIXED, rotary_dim=16),
    "normed and rotated in part": Step(MIXED, heads=12, dim=24, rotary_dim=6, normed=True, heads_first=True),
}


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
    size, blocks = step.block_size * shape.size, int(batch.block_tables.max()) + 1
    # As in a row of memory that serves two layers.
    cache = kernel.lay_out(
        torch.empty((blocks, 2 * size + 64), dtype=dtype, device=device)[:, size:-64], shape
    )
    for tensor in (cache.values, cache.keys):
        tensor[step.first_block :] = torch.nan
        for table, (width, context) in zip(batch.block_tables, step.sequences, strict=True):
            first = Window(step.window, step.chunked).first_seen(context - width) if step.window else 0
            past = _slots(table, first // step.block_size * step.block_size, context - width, step)
            written = random(len(past), step.kv_heads, tensor.shape[3])
            tensor[past // step.block_size, :, past % step.block_size] = written

    merged = random(len(batch.slot_mapping), step.heads + 2 * step.kv_heads, step.dim)
    query, key, value = merged.split([step.heads, step.kv_heads, step.kv_heads], dim=1)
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
    used = slice(step.first_block, None)
    return [tensor.float().cpu() for tensor in (output, cache.keys[used], cache.values[used])]


def assert_matches_reference(step, dtype, device, kernel=None):
    output, *cache = run(kernel or attention_kernel(), step, dtype, device)
    near = replace(step, first_block=0)
    expected, *expected_cache = run(ReferenceAttention(), near, torch.float32, "cpu", rounding=dtype)
    tolerance = max(2e-5, 3 * torch.finfo(dtype).eps)
    torch.testing.assert_close(output, expected, atol=tolerance, rtol=tolerance)
    rounding = tolerance if step.rotary_dim else 0
    torch.testing.assert_close(cache, expected_cache, atol=rounding, rtol=rounding, equal_nan=True)


def launch(steps, dtype):
    for step in steps:
        run(attention_kernel(), step, dtype, "cpu")
