"""Paged attention in plain torch: what the fast kernels are checked against, and what runs without them."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from runner.kernels.paged import AttentionBatch, LayerCache

# The most positions gathered for one group of decoding sequences; it bounds the temporary copy.
_GROUP_POSITIONS = 32_768
# The most (query, position) pairs of one sequence scored at once; it bounds the matrix of scores.
_CHUNK_SCORES = 2**20


class ReferenceAttention:
    """Gathers each sequence's blocks and attends over the copy, on any device."""

    name = "reference"

    def allocate(
        self, shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device
    ) -> LayerCache:
        blocks, kv_heads, block_size, head_dim = shape
        # Stored position by position, so that one token's heads are read and written as one run.
        both = torch.empty((2, blocks, block_size, kv_heads, head_dim), dtype=dtype, device=device)
        return LayerCache(both[0].transpose(1, 2), both[1].transpose(1, 2))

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
        block_size = cache.keys.shape[2]
        blocks, offsets = batch.slots // block_size, batch.slots % block_size
        cache.keys[blocks, :, offsets] = key
        cache.values[blocks, :, offsets] = value

        output = query.new_empty(query.shape)
        starts, lengths = batch.query_starts.tolist(), batch.context_lens.tolist()
        for rows in _group(starts, lengths):
            picked = torch.tensor(rows, device=query.device)
            contexts = batch.context_lens[picked]
            keys, values = _gather(cache, batch.block_tables[picked], contexts, lengths[rows[0]])
            width = starts[rows[0] + 1] - starts[rows[0]]
            for steps in torch.arange(width, device=query.device).split(-(-_CHUNK_SCORES // keys.shape[2])):
                tokens = batch.query_starts[picked, None] + steps  # [rows, queries]
                positions = contexts[:, None] - width + steps
                ages = positions[:, None, :, None] - torch.arange(keys.shape[2], device=query.device)
                visible = ages >= 0 if window is None else (ages >= 0) & (ages < window)
                output[tokens] = _attend(query[tokens], keys, values, visible, scale, softcap)
        return output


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


def _gather(cache: LayerCache, tables: Tensor, contexts: Tensor, longest: int) -> tuple[Tensor, Tensor]:
    """Each sequence's keys and values in order, both [rows, kv_heads, longest, head_dim]."""
    block_size = cache.keys.shape[2]
    # Past its end a sequence repeats its last slot: an unwritten one may hold NaN, which no mask hides.
    positions = torch.arange(longest, device=tables.device).minimum(contexts[:, None] - 1)
    blocks, offsets = tables.gather(1, positions // block_size), positions % block_size
    return cache.keys[blocks, :, offsets].transpose(1, 2), cache.values[blocks, :, offsets].transpose(1, 2)


def _attend(
    query: Tensor,  # [rows, queries, heads, head_dim], and so is the result
    keys: Tensor,
    values: Tensor,
    visible: Tensor,  # [rows, 1, queries, positions]
    scale: float,
    softcap: float | None,
) -> Tensor:
    query = query.transpose(1, 2)
    if softcap is None:
        mixed = scaled_dot_product_attention(query, keys, values, visible, scale=scale, enable_gqa=True)
        return mixed.transpose(1, 2)
    grouped = query.unflatten(1, (keys.shape[1], -1))  # [rows, kv_heads, group, queries, head_dim]
    scores = (grouped.float() @ keys[:, :, None].float().mT) * scale
    scores = (softcap * torch.tanh(scores / softcap)).masked_fill(~visible[:, :, None], -torch.inf)
    return (scores.softmax(-1).to(values.dtype) @ values[:, :, None]).flatten(1, 2).transpose(1, 2)
