"""Paged attention on a GPU: chooses tile shapes and launches the Triton programs."""

from typing import NamedTuple

import torch
from torch import Tensor

from runner.kernels.cuda import attention_programs as programs
from runner.kernels.cuda.launch import on_card_of
from runner.kernels.paged import AttentionBatch, HeadShape, LayerCache

PROGRAMS_PER_MULTIPROCESSOR = 8
TILE_BYTES = 16 * 1024  # five or so tiles are in flight, and sm_86 has 99 KiB of shared memory
MIN_TILE, MAX_TILE = 16, 64  # tl.dot sums over no fewer than 16
WIDE_HEAD = 512  # so wide that a tile holds only part of a large group of query heads
NO_WINDOW = 2**30


class Tile(NamedTuple):
    """What one program of `attend` holds at once."""

    group: int  # query heads that share a key head
    rows: int  # those heads of a few tokens
    columns: int  # positions
    warps: int
    stages: int


class TritonAttention:
    """Reads blocks in place. Launches depend on shapes alone, so a CUDA graph can replay them."""

    name = "triton"

    def lay_out(self, pages: Tensor, shape: HeadShape) -> LayerCache:
        """A block's keys, head by head, and then its values."""
        key_size = pages.shape[1] // shape.size * shape.kv_heads * shape.key_dim
        keys = pages[:, :key_size].unflatten(1, (shape.kv_heads, -1, shape.key_dim))
        if shape.latent:
            return LayerCache(keys, keys[..., : shape.value_dim], latent=True)
        return LayerCache(keys, pages[:, key_size:].unflatten(1, (shape.kv_heads, -1, shape.value_dim)))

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
        chunked: bool = False,
        softcap: float | None = None,
        sinks: Tensor | None = None,
    ) -> Tensor:
        with on_card_of(query, key, value, cache.keys, batch.slots, sinks):
            return _attend(
                query, key, value, cache, batch, scale, window or NO_WINDOW, chunked, softcap or 0.0, sinks
            )


def _attend(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    cache: LayerCache,
    batch: AttentionBatch,
    scale: float,
    window: int,
    chunked: bool,
    softcap: float,
    sinks: Tensor | None,
) -> Tensor:
    (tokens, heads, key_dim), (_, kv_heads, block_size, dim) = query.shape, cache.values.shape
    layout = {"BLOCK_STRIDE": cache.keys.stride(0), "BLOCK_SIZE": block_size, "LATENT": cache.latent}
    layout |= {"DIM": key_dim, "VALUE_DIM": dim}
    main_dim, sequences = dim if cache.latent else key_dim, batch.context_lens.shape[0]
    multiprocessors, capability = _describe(query.device)
    widest = _padded(max(main_dim, dim))
    tile = choose_tile(
        heads // kv_heads, widest, cache.keys.dtype, capability, decode=batch.max_query_len == 1
    )
    group = tile.group
    tile_tokens = tile.rows // group
    spare = max(1, PROGRAMS_PER_MULTIPROCESSOR * multiprocessors * group // heads)
    if batch.max_context_len * spare <= batch.max_query_len**2 // tile_tokens:
        spare = 0  # The longest prompt's tiles alone outweigh any context.

    schedule = batch.context_lens.new_empty(3 * sequences)
    programs.store[tokens, kv_heads](
        key, value, cache.keys, cache.values, batch.slots,
        schedule, batch.query_starts, batch.context_lens, sequences, window, spare, tile_tokens,
        *key.stride(), *value.stride(), **layout, PADDED_DIM=_padded(max(key_dim, dim)), num_warps=1,
    )  # fmt: skip
    output = query.new_empty((tokens, heads, dim))
    # A context is cut only if it is longer than a share, so its tiles have under twice their spare programs.
    part_count = max(1, 2 * spare * min(tile_tokens, batch.max_query_len) * heads)
    parts = query.new_empty((part_count, dim), dtype=torch.float32)
    part_weights = parts.new_empty(part_count)
    programs.attend[sequences + (tokens - sequences) // tile_tokens + spare, heads // group](
        query, cache.keys, cache.values, query if sinks is None else sinks, output, parts, part_weights,
        schedule, batch.query_starts, batch.context_lens, batch.block_tables,
        *query.stride(), batch.block_tables.stride(0), sequences, window, float(scale), float(softcap),
        **layout, PADDED_DIM=_padded(main_dim), PADDED_VALUE=_padded(dim),
        PADDED_REST=_padded(key_dim - main_dim), HEADS=heads, KV_HEADS=kv_heads, GROUP=group,
        ROWS=tile.rows, COLUMNS=tile.columns, CAPPED=softcap > 0, CHUNKED=chunked, SINKS=sinks is not None,
        num_warps=tile.warps, num_stages=tile.stages,
    )  # fmt: skip
    if spare:
        programs.combine[tokens, heads](
            parts, part_weights, output, schedule, batch.query_starts, sequences,
            DIM=dim, PADDED_DIM=_padded(dim),
        )  # fmt: skip
    return output


def choose_tile(group: int, dim: int, dtype: torch.dtype, capability: int, *, decode: bool) -> Tile:
    """The largest tile that stays in a program's registers."""
    plain = (
        capability < 80 or dtype == torch.float32
    )  # Triton uses no tensor cores, and holds far more numbers
    if dim >= WIDE_HEAD:
        most = 4 if plain else MIN_TILE
        group = max(part for part in range(1, most + 1) if not group % part)
        return Tile(group, _power_of_two(group) if plain and decode else most, MIN_TILE, 8, 1 if plain else 2)
    if plain:
        rows = max(1 if decode else 32 if dim <= 128 else 16, _power_of_two(group))
        return Tile(group, rows, 32 if rows * dim * dtype.itemsize <= 1024 else MIN_TILE, 8, 1)
    columns = min(max(TILE_BYTES // (dim * dtype.itemsize), MIN_TILE), MAX_TILE)
    return Tile(
        group, max(MIN_TILE if decode else columns, _power_of_two(group)), columns, 4, 3 if decode else 2
    )


def _describe(device: torch.device) -> tuple[int, int]:
    """A card's count of multiprocessors, and its compute capability, such as 86."""
    if device.type != "cuda":  # Triton's interpreter
        return 4, 80
    card = torch.cuda.get_device_properties(device)
    return card.multi_processor_count, 10 * card.major + card.minor


def _padded(dim: int) -> int:
    return _power_of_two(max(dim, MIN_TILE))


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()
