"""Paged attention in plain torch: what the fast kernels are checked against, and what runs without them."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from runner.kernels.paged import AttentionBatch, HeadShape, LayerCache, PagedAttention

# The most positions gathered for one group of decoding sequences; it bounds the temporary copy.
_GROUP_POSITIONS = 32_768
# The most (query, position) pairs of one sequence scored at once; it bounds the matrix of scores.
_CHUNK_SCORES = 2**20


class ReferenceAttention:
    """Gathers each sequence's blocks and attends over the copy, on any device."""

    name = "reference"

    def lay_out(self, pages: Tensor, shape: HeadShape) -> LayerCache:
        # Stored position by position, so that one token's heads are read and written as one run.
        both = pages.unflatten(1, (-1, shape.kv_heads, shape.size // shape.kv_heads)).transpose(1, 2)
        first_value = 0 if shape.latent else shape.key_dim
        values = both[..., first_value : first_value + shape.value_dim]
        return LayerCache(both[..., : shape.key_dim], values, shape.latent)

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
        def first_seen(positions: Tensor) -> Tensor:
            if window is None:
                return torch.zeros_like(positions)
            return positions - positions % window if chunked else (positions + 1 - window).clamp(min=0)

        block_size = cache.keys.shape[2]
        blocks, offsets = batch.slots // block_size, batch.slots % block_size
        cache.keys[blocks, :, offsets] = key
        cache.values[blocks, :, offsets] = value

        output = query.new_empty((*query.shape[:2], value.shape[2]))
        oldest = first_seen(batch.context_lens - batch.query_starts.diff())
        starts, lengths = batch.query_starts.tolist(), (batch.context_lens - oldest).tolist()
        for rows in _group(starts, lengths):
            picked = torch.tensor(rows, device=query.device)
            contexts = batch.context_lens[picked, None]
            seen = oldest[picked, None] + torch.arange(lengths[rows[0]], device=query.device)
            # Past its end a sequence repeats its last slot: the next may hold NaN, which no mask hides.
            keys, values = _gather(cache, batch.block_tables[picked], seen.minimum(contexts - 1))
            width = starts[rows[0] + 1] - starts[rows[0]]
            for steps in torch.arange(width, device=query.device).split(-(-_CHUNK_SCORES // keys.shape[2])):
                tokens = batch.query_starts[picked, None] + steps  # [rows, queries]
                own, other = (contexts - width + steps)[:, None, :, None], seen[:, None, None]
                visible = (first_seen(own) <= other) & (other <= own)
                output[tokens] = _attend(query[tokens], keys, values, visible, scale, softcap, sinks)
        return output


class DecodeOnly:
    """`kernel` for steps of single tokens, and the reference, over the same cache, for those with prompts."""

    def __init__(self, kernel: PagedAttention) -> None:
        self.name = f"{kernel.name} decode"
        self._kernel = kernel

    def lay_out(self, pages: Tensor, shape: HeadShape) -> LayerCache:
        return self._kernel.lay_out(pages, shape)

    def __call__(
        self, query: Tensor, key: Tensor, value: Tensor, cache: LayerCache, batch: AttentionBatch, **rest: Any
    ) -> Tensor:
        kernel: PagedAttention = self._kernel if batch.max_query_len == 1 else ReferenceAttention()
        return kernel(query, key, value, cache, batch, **rest)


def _group(starts: list[int], lengths: list[int]) -> list[list[int]]:
    """Sequences to attend together, the longest first: one-token ones in batches, the others alone."""
    groups: list[list[int]] = []
    decoding: list[int] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        if starts[row + 1] - starts[row] > 1:
            groups.append([row])
        elif decoding and _can_share(len(decoding) + 1, lengths[decoding[0]], lengths[row]):
            decoding.append(row)
        else:
            groups.append(decoding := [row])
    return groups


def _can_share(rows: int, longest: int, shortest: int) -> bool:
    return rows * longest <= _GROUP_POSITIONS and longest <= 2 * shortest + 128


def _gather(cache: LayerCache, tables: Tensor, positions: Tensor) -> tuple[Tensor, Tensor]:
    """Each sequence's keys and values at its `positions`, both [rows, kv_heads, positions, dim]."""
    block_size = cache.keys.shape[2]
    blocks, offsets = tables.gather(1, positions // block_size), positions % block_size
    return cache.keys[blocks, :, offsets].transpose(1, 2), cache.values[blocks, :, offsets].transpose(1, 2)


def _attend(
    query: Tensor,  # [rows, queries, heads, head_dim], and so is the result
    keys: Tensor,
    values: Tensor,
    visible: Tensor,  # [rows, 1, queries, positions]
    scale: float,
    softcap: float | None,
    sinks: Tensor | None,
) -> Tensor:
    rows, queries, heads, _ = query.shape
    # A group's heads become further queries, so that no key is copied and CUDA can use a fused kernel.
    grouped = query.transpose(1, 2).reshape(rows, keys.shape[1], -1, keys.shape[3])
    if softcap is None and sinks is None:
        mask = visible.repeat(1, 1, heads // keys.shape[1], 1)
        mixed = scaled_dot_product_attention(grouped, keys, values, mask, scale=scale)
        return mixed.reshape(rows, heads, queries, -1).transpose(1, 2)
    scores = (grouped.float() @ keys.float().mT).view(rows, heads, queries, -1) * scale
    if softcap is not None:
        scores = softcap * torch.tanh(scores / softcap)
    scores = scores.masked_fill(~visible, -torch.inf)
    weights = scores.softmax(-1)
    if sinks is not None:
        weights *= torch.sigmoid(scores.logsumexp(-1, keepdim=True) - sinks[:, None, None])
    mixed = weights.to(values.dtype).view(*grouped.shape[:3], -1) @ values
    return mixed.view(rows, heads, queries, -1).transpose(1, 2)
