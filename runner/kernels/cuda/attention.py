"""Paged attention on a GPU: chooses tile shapes and launches the Triton programs."""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from runner.kernels.cuda import attention_programs as programs
from runner.kernels.cuda import cache_programs
from runner.kernels.cuda.launch import describe_card, on_card_of
from runner.kernels.paged import (
    AttentionBatch,
    ChunkChoice,
    HeadShape,
    LayerCache,
    PromptChunk,
    RmsNorm,
    Rotation,
    Scoring,
)

PROGRAMS_PER_MULTIPROCESSOR = 8
TILE_BYTES = 16 * 1024  # five or so tiles are in flight, and sm_86 has 99 KiB of shared memory
MIN_TILE, MAX_TILE = 16, 64  # tl.dot sums over no fewer than 16
WIDE_HEAD = 512  # so wide that a tile holds only part of a large group of query heads
QUANTISING_REGISTERS = 128  # for each thread of `store`; left alone, the assembler aims lower and spills
NO_LIMIT = 2**30  # a window or a width that nothing reaches


class Tile(NamedTuple):
    """What one program of `attend` holds at once."""

    group: int  # query heads that share a key head
    rows: int  # those heads of a few tokens
    columns: int  # positions
    warps: int
    stages: int

    @property
    def tokens(self) -> int:
        return self.rows // self.group


class TritonAttention:
    """Reads blocks in place. Launches depend on shapes alone, so a CUDA graph can replay them.

    Outside a graph, `chunk_choice` takes over the prompt chunks that are wide enough for it.
    """

    name = "triton"

    def __init__(self, chunk_choice: ChunkChoice | None = None) -> None:
        self.chunk_choice = chunk_choice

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
        scoring: Scoring,
        rotation: Rotation | None = None,
    ) -> Tensor:
        choice = self.chunk_choice if batch.last_seen is None else None  # Those kernels are causal.
        apart = [chunk for chunk in batch.chunks if choice and chunk.width >= choice.least_width]
        with on_card_of(query, key, value, cache.keys, batch.slot_mapping, scoring.sinks):
            launches = _Launches(query, cache, batch, scoring, apart)
            query = launches.store(query, key, value, rotation)
            output = launches.attend(query)
            for chunk in apart:
                assert choice is not None
                rows = slice(chunk.first_token, chunk.first_token + chunk.width)
                table = batch.block_tables[chunk.sequence]
                output[rows] = choice.kernel(query[rows], cache, table, chunk.start, scoring)
        return output


class _Launches:
    """One layer's launches for one step. They leave out the chunks that are attended `apart`."""

    def __init__(
        self,
        query: Tensor,
        cache: LayerCache,
        batch: AttentionBatch,
        scoring: Scoring,
        apart: list[PromptChunk],
    ) -> None:
        self._cache, self._batch, self._scoring = cache, batch, scoring
        tokens, self._heads, self._key_dim = query.shape
        _, self._kv_heads, block_size, self._value_dim = cache.values.shape
        self._sequences = len(batch.context_lens)
        self._window = scoring.window or NO_LIMIT
        self._layout = {
            "scales": cache.scales,
            "BLOCK_STRIDE": cache.keys.stride(0),
            "BLOCK_SIZE": block_size,
            "LATENT": cache.latent,
            "DIM": self._key_dim,
            "VALUE_DIM": self._value_dim,
        }

        self._tokens = tokens - sum(chunk.width for chunk in apart)
        self._skip_from = min((chunk.width for chunk in apart), default=NO_LIMIT)
        self._max_query_len = batch.max_query_len
        if apart:
            self._max_query_len = max(
                (chunk.width for chunk in batch.chunks if chunk not in apart), default=1
            )

        # A latent's key is read in two pieces: the one that is also its value, and the rest.
        self._main_dim = self._value_dim if cache.latent else self._key_dim
        self._multiprocessors, capability = describe_card(query.device)
        self._tile = choose_tile(
            self._heads // self._kv_heads,
            padded_dim(max(self._main_dim, self._value_dim)),
            query.dtype,
            capability,
            decode=self._max_query_len == 1,
            quantised=cache.scales is not None,
        )
        self._spare = self._spare_programs()
        self._schedule = batch.context_lens.new_empty(programs.schedule_size(self._sequences))

    def store(self, query: Tensor, key: Tensor, value: Tensor, rotation: Rotation | None) -> Tensor:
        """Write the keys and values to the cache, and return the queries that attend to them."""
        cache, batch = self._cache, self._batch
        rotated_query = query.new_empty(query.shape) if rotation else query
        cache_programs.store[len(query), self._kv_heads](
            key, value, cache.keys, cache.values, batch.slot_mapping, *key.stride(), *value.stride(),
            self._schedule, batch.query_starts, batch.context_lens, self._sequences,
            self._window, self._spare, self._tile.tokens, self._skip_from,
            query, rotated_query, *query.stride(), **_rotation_arguments(rotation), **self._layout,
            PADDED_DIM=padded_dim(max(self._key_dim, self._value_dim)), GROUP=self._heads // self._kv_heads,
            num_warps=1, maxnreg=None if cache.scales is None else QUANTISING_REGISTERS,
        )  # fmt: skip
        return rotated_query

    def attend(self, query: Tensor) -> Tensor:
        cache, batch, scoring, tile = self._cache, self._batch, self._scoring, self._tile
        output = query.new_empty((len(query), self._heads, self._value_dim))
        if not self._tokens:
            return output
        # Only a context longer than one split is split, so its tiles have under twice their spare programs.
        part_count = max(1, 2 * self._spare * min(tile.tokens, self._max_query_len) * self._heads)
        parts = query.new_empty((part_count, self._value_dim), dtype=torch.float32)
        part_weights = parts.new_empty(part_count)
        most_tiles = self._sequences + max(0, self._tokens - self._sequences) // tile.tokens
        sinks = query if scoring.sinks is None else scoring.sinks
        programs.attend[most_tiles + self._spare, self._heads // tile.group](
            query, cache.keys, cache.values, sinks, output, parts, part_weights,
            self._schedule, batch.query_starts, batch.context_lens, batch.block_tables, batch.last_seen,
            *query.stride(), batch.block_tables.stride(0), self._sequences, self._window,
            float(scoring.scale), float(scoring.softcap or 0), **self._layout,
            PADDED_DIM=padded_dim(self._main_dim), PADDED_VALUE=padded_dim(self._value_dim),
            PADDED_REST=padded_dim(self._key_dim - self._main_dim),
            HEADS=self._heads, KV_HEADS=self._kv_heads, GROUP=tile.group,
            ROWS=tile.rows, COLUMNS=tile.columns,
            CAPPED=bool(scoring.softcap), CHUNKED=scoring.chunked, SINKS=scoring.sinks is not None,
            num_warps=tile.warps, num_stages=tile.stages,
        )  # fmt: skip
        if self._spare:
            filling_the_card = PROGRAMS_PER_MULTIPROCESSOR * self._multiprocessors
            programs.combine[(min(self._tokens * self._heads, filling_the_card),)](
                parts, part_weights, output, self._schedule, batch.query_starts, self._sequences,
                HEADS=self._heads, DIM=self._value_dim, PADDED_DIM=padded_dim(self._value_dim),
            )  # fmt: skip
        return output

    def _spare_programs(self) -> int:
        """How many programs beyond one for each tile may share the longest contexts, for each key head."""
        spare = max(1, PROGRAMS_PER_MULTIPROCESSOR * self._multiprocessors * self._tile.group // self._heads)
        if self._batch.max_context_len * spare <= self._max_query_len**2 // self._tile.tokens:
            return 0  # The longest prompt's tiles alone outweigh any context.
        return spare


def _rotation_arguments(rotation: Rotation | None) -> dict[str, Any]:
    """Those of `store`, which leaves out whatever is None."""
    arguments: dict[str, Any] = {"cos": None, "sin": None, "ROTARY_DIM": 0}
    norms: dict[str, RmsNorm | None] = {"q": None, "k": None}
    if rotation is not None:
        cos, sin = rotation.cos.contiguous(), rotation.sin.contiguous()
        arguments = {"cos": cos, "sin": sin, "ROTARY_DIM": cos.shape[-1]}
        norms = {"q": rotation.query_norm, "k": rotation.key_norm}
    for name, norm in norms.items():
        weight, epsilon, offset = norm or (None, 0.0, 0.0)
        arguments |= {f"{name}_weight": weight, f"{name}_epsilon": epsilon, f"{name}_offset": offset}
    return arguments


def choose_tile(
    group: int, dim: int, dtype: torch.dtype, capability: int, *, decode: bool, quantised: bool
) -> Tile:
    """The largest tile that stays in a program's registers."""
    if capability < 80 or dtype == torch.float32:
        return _tile_without_tensor_cores(group, dim, dtype, decode=decode)
    if dim >= WIDE_HEAD:
        return Tile(_largest_divisor(group, MIN_TILE), rows=MIN_TILE, columns=MIN_TILE, warps=8, stages=2)
    columns = min(max(TILE_BYTES // (dim * dtype.itemsize), MIN_TILE), MAX_TILE)
    if decode:
        return Tile(group, max(MIN_TILE, _power_of_two(group)), columns, warps=4, stages=3)
    rows = max(columns, _power_of_two(group))
    if quantised and dim >= 128:  # Codes and their scales take registers of their own.
        columns = min(columns, MAX_TILE // 2)
    return Tile(group, rows, columns, warps=4, stages=2)


def _tile_without_tensor_cores(group: int, dim: int, dtype: torch.dtype, *, decode: bool) -> Tile:
    """Triton then holds far more numbers in registers, so the tiles are smaller."""
    if dim >= WIDE_HEAD:
        group = _largest_divisor(group, 4)
        return Tile(group, _power_of_two(group) if decode else 4, MIN_TILE, warps=8, stages=1)
    rows = _power_of_two(group)
    if not decode:
        rows = max(rows, 32 if dim <= 128 else 16)
    columns = 32 if rows * dim * dtype.itemsize <= 1024 else MIN_TILE
    return Tile(group, rows, columns, warps=8, stages=1)


def padded_dim(dim: int) -> int:
    return _power_of_two(max(dim, MIN_TILE))


def _power_of_two(at_least: int) -> int:
    return 1 << (at_least - 1).bit_length()


def _largest_divisor(number: int, at_most: int) -> int:
    return max(divisor for divisor in range(1, at_most + 1) if not number % divisor)
