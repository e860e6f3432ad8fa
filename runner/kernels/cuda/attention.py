"""Paged attention on a GPU: chooses tile shapes and launches the Triton programs."""

from functools import cache as memoize

import torch
from torch import Tensor

from runner.kernels.cuda import attention_programs as programs
from runner.kernels.paged import AttentionBatch, LayerCache

MAX_SPLITS = 32
MIN_SHARE = 64  # positions; a smaller share of a context is not worth a program
PROGRAMS_PER_MULTIPROCESSOR = 8
TILE_BYTES = 16 * 1024  # five or so tiles are in flight, and sm_86 has 99 KiB of shared memory
MIN_TILE, MAX_TILE = 16, 64  # tl.dot takes nothing narrower than 16
NO_WINDOW = 2**30


class TritonAttention:
    """Reads blocks in place. Launches depend on shapes alone, so a CUDA graph can replay them."""

    name = "triton"

    def allocate(
        self, shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device
    ) -> LayerCache:
        keys = torch.empty(shape, dtype=dtype, device=device)
        return LayerCache(keys, torch.empty_like(keys))

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: LayerCache,
        batch: AttentionBatch,
        *,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        # Triton launches on the current device, and a sharded model's layer may be on another.
        with torch.cuda.device_of(query):
            programs.store[key.shape[:2]](
                key, value, cache.keys, cache.values, batch.slots, *key.stride(), *value.stride(),
                **_layout(cache), num_warps=1,
            )  # fmt: skip
            return _attend(query, cache, batch, scale, window or NO_WINDOW, softcap or 0.0)


def _attend(
    query: Tensor, cache: LayerCache, batch: AttentionBatch, scale: float, window: int, softcap: float
) -> Tensor:
    tokens, heads, dim = query.shape
    layout = _layout(cache)
    kv_heads, padded_dim = layout["KV_HEADS"], layout["PADDED_DIM"]
    group, sequences, decode = heads // kv_heads, batch.context_lens.shape[0], batch.max_query_len == 1

    columns = min(max(TILE_BYTES // (padded_dim * cache.keys.element_size()), MIN_TILE), MAX_TILE)
    rows = max(MIN_TILE if decode else columns, _power_of_two(group))
    tiles = sequences if decode else tokens // (rows // group) + sequences
    splits = count_splits(tiles * kv_heads, min(batch.max_context_len, window), query.device)

    output = query.new_empty(query.shape)
    part_count = tokens * heads * splits if splits > 1 else 1
    parts = query.new_empty((part_count, dim), dtype=torch.float32)
    part_weights = parts.new_empty(part_count)
    programs.attend[tiles, kv_heads, splits](
        query, cache.keys, cache.values, output, parts, part_weights,
        batch.query_starts, batch.context_lens, batch.block_tables,
        *query.stride(), batch.block_tables.stride(0), sequences, window, float(scale), float(softcap),
        **layout, GROUP=group, ROWS=rows, COLUMNS=columns, MIN_SHARE=MIN_SHARE,
        DECODE=decode, CAPPED=softcap > 0, num_warps=4, num_stages=3 if decode else 2,
    )  # fmt: skip
    if splits > 1:
        programs.combine[(tokens * heads,)](
            parts, part_weights, output, splits, DIM=dim, PADDED_DIM=padded_dim, MAX_SPLITS=MAX_SPLITS
        )
    return output


def count_splits(unsplit_programs: int, context_len: int, device: torch.device) -> int:
    """How many shares to cut each context into, so that a few sequences still fill the card."""
    wanted = PROGRAMS_PER_MULTIPROCESSOR * _multiprocessors(device) // unsplit_programs
    return max(1, min(wanted, context_len // MIN_SHARE, MAX_SPLITS))


@memoize
def _multiprocessors(device: torch.device) -> int:
    if device.type != "cuda":  # Triton's interpreter
        return 4
    return int(torch.cuda.get_device_properties(device).multi_processor_count)


def _layout(cache: LayerCache) -> dict[str, int]:
    _, kv_heads, block_size, dim = cache.keys.shape
    padded_dim = max(_power_of_two(dim), MIN_TILE)
    return {"KV_HEADS": kv_heads, "BLOCK_SIZE": block_size, "DIM": dim, "PADDED_DIM": padded_dim}


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
