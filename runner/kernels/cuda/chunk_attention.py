"""Attention for one wide chunk of a prompt on torch's flash and cuDNN kernels, which need contiguous keys.

The context is copied out of the cache in pieces of bounded size. Each piece gives a result and the log of its
softmax's sum, from which the results are merged. The two operators are private to torch: the public
`scaled_dot_product_attention` does not return that sum.
"""

from collections.abc import Callable
from typing import NamedTuple

import torch
import triton
from torch import Tensor

from runner.kernels.cuda import cache_programs
from runner.kernels.cuda.attention import padded_dim
from runner.kernels.paged import ChunkAttention, HeadShape, LayerCache, Scoring

_LONGEST_PIECE = 8192  # positions
# cuDNN builds a plan for each new shape, which takes far longer than a step. So it is given only these.
CUDNN_PIECES = (_LONGEST_PIECE, 4096, 2048)
_CUDNN_LEAST_FILL = 0.75  # of its fixed count of queries
_WIDEST_HEAD = 256
_GATHERED_ROWS = 16

# From [1, heads, queries, dim] and two of [1, kv_heads, positions, dim], to the result and its log-sum-exp.
Operator = Callable[[Tensor, Tensor, Tensor, bool, float], tuple[Tensor, Tensor]]


class Piece(NamedTuple):
    """A run of a sequence's positions, and the operator that attends to it."""

    operator: Operator
    start: int
    length: int
    is_causal: bool = False  # It is the chunk itself.


class FlashChunks:
    name = "flash"

    def __call__(
        self, query: Tensor, cache: LayerCache, table: Tensor, start: int, scoring: Scoring
    ) -> Tensor:
        pieces = [Piece(_flash, start, len(query), is_causal=True)]
        for first in range(0, start, _LONGEST_PIECE):
            pieces.append(Piece(_flash, first, min(_LONGEST_PIECE, start - first)))
        return _attend_pieces(query, cache, table, pieces, start + len(query), scoring)


class CudnnChunks:
    """Pads a chunk to `queries` tokens. A much narrower one, and the odd end of a context, go to flash."""

    name = "cuDNN"

    def __init__(self, queries: int) -> None:
        self._queries = queries

    def __call__(
        self, query: Tensor, cache: LayerCache, table: Tensor, start: int, scoring: Scoring
    ) -> Tensor:
        width = len(query)
        if not _CUDNN_LEAST_FILL * self._queries <= width <= self._queries:
            return FlashChunks()(query, cache, table, start, scoring)
        pieces, first = [Piece(_cudnn, start, self._queries, is_causal=True)], 0
        for length in CUDNN_PIECES:
            while first + length <= start:
                pieces.append(Piece(_cudnn, first, length))
                first += length
        if first < start:
            pieces.append(Piece(_flash, first, start - first))
        padded = query.new_zeros((self._queries, *query.shape[1:]))
        padded[:width] = query
        return _attend_pieces(padded, cache, table, pieces, start + width, scoring)[:width]


def library_kernels(
    shape: HeadShape, scoring: Scoring, dtype: torch.dtype, device: torch.device, step_tokens: int
) -> list[ChunkAttention]:
    """Those that can compute such a layer on that card."""
    is_plain = scoring.window is None and not scoring.softcap and not shape.latent
    heads_fit = shape.key_dim == shape.value_dim <= _WIDEST_HEAD and shape.key_dim % 8 == 0
    has_kernels = dtype.itemsize == 2 and torch.cuda.get_device_capability(device) >= (8, 0)
    if not (is_plain and heads_fit and has_kernels):
        return []
    if shape.key_dim > 128 and torch.cuda.get_device_capability(device)[0] != 9:
        return [FlashChunks()]  # cuDNN takes wider heads only on Hopper.
    return [FlashChunks(), CudnnChunks(step_tokens)]


def _attend_pieces(
    query: Tensor, cache: LayerCache, table: Tensor, pieces: list[Piece], end: int, scoring: Scoring
) -> Tensor:
    """`query` and the result are [queries, heads, dim]. The sequence has `end` positions."""
    heads_first = query.contiguous().transpose(0, 1)[None]

    def attend(piece: Piece) -> tuple[Tensor, Tensor]:
        keys, values = _gather(cache, table, piece, end, query.dtype)
        result, log_sum = piece.operator(heads_first, keys, values, piece.is_causal, scoring.scale)
        return result, log_sum.reshape(*result.shape[:3], 1)

    output, log_sum = attend(pieces[0])
    for piece in pieces[1:]:
        result, its_log_sum = attend(piece)
        output.lerp_(result, torch.sigmoid(its_log_sum - log_sum).to(output.dtype))
        log_sum = torch.logaddexp(log_sum, its_log_sum)
    if scoring.sinks is not None:
        output *= torch.sigmoid(log_sum - scoring.sinks[:, None, None])
    return output[0].transpose(0, 1)


def _gather(
    cache: LayerCache, table: Tensor, piece: Piece, end: int, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """The piece's keys and values, both [1, kv_heads, positions, dim]."""
    _, kv_heads, block_size, dim = cache.keys.shape
    keys, values = cache.keys.new_empty((2, piece.length, kv_heads, dim), dtype=dtype)
    cache_programs.gather_cache[triton.cdiv(piece.length, _GATHERED_ROWS), kv_heads](
        cache.keys, cache.values, table, keys, values, piece.start, piece.length, end - 1, cache.scales,
        BLOCK_STRIDE=cache.keys.stride(0), BLOCK_SIZE=block_size, DIM=dim, PADDED_DIM=padded_dim(dim),
        ROWS=_GATHERED_ROWS,
    )  # fmt: skip
    return keys.transpose(0, 1)[None], values.transpose(0, 1)[None]


def _flash(
    query: Tensor, keys: Tensor, values: Tensor, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    result, log_sum, *_ = torch.ops.aten._scaled_dot_product_flash_attention(
        query, keys, values, is_causal=is_causal, scale=scale
    )
    return result, log_sum


def _cudnn(
    query: Tensor, keys: Tensor, values: Tensor, is_causal: bool, scale: float
) -> tuple[Tensor, Tensor]:
    result, log_sum, *_ = torch.ops.aten._scaled_dot_product_cudnn_attention(
        query, keys, values, attn_bias=None, compute_log_sumexp=True, is_causal=is_causal, scale=scale
    )
    return result, log_sum
