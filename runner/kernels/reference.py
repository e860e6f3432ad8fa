"""Paged attention in plain torch: what the fast kernels are checked against, and what runs without them."""

import torch
from torch import Tensor
from torch.nn.functional import scaled_dot_product_attention

from runner.kernels.layer_cache import read_positions, write_slots
from runner.kernels.paged import AttentionBatch, ChunkChoice, HeadShape, LayerCache, Rotation, Scoring

# The most positions gathered for one group of decoding sequences; it bounds the temporary copy.
_GROUP_POSITIONS = 32_768
# The most (query, position) pairs of one sequence scored at once; it bounds the matrix of scores.
_CHUNK_SCORES = 2**20


class ReferenceAttention:
    """Gathers each sequence's blocks and attends over the copy, on any device."""

    name = "reference"
    chunk_choice: ChunkChoice | None = None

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
        scoring: Scoring,
        rotation: Rotation | None = None,
    ) -> Tensor:
        if rotation is not None:
            query, key = rotation.apply(query, key)
        write_slots(cache, batch.slot_mapping, key, value)

        output = query.new_empty((*query.shape[:2], value.shape[2]))
        oldest = _first_seen(batch.context_lens - batch.query_starts.diff(), scoring)
        starts, lengths = batch.query_starts.tolist(), (batch.context_lens - oldest).tolist()
        for rows in _group(starts, lengths):
            picked = torch.tensor(rows, device=query.device)
            width = starts[rows[0] + 1] - starts[rows[0]]
            tokens = batch.query_starts[picked, None] + torch.arange(width, device=query.device)
            tables, ends = batch.block_tables[picked], batch.context_lens[picked, None]
            last_seen = None if batch.last_seen is None else batch.last_seen[tokens]
            most_seen = lengths[rows[0]]
            output[tokens] = _attend_cached(query[tokens], cache, tables, ends, most_seen, scoring, last_seen)
        return output


class ReferenceChunks:
    """The same for one chunk. Before Ampere it beats Triton, since only torch uses those tensor cores."""

    name = "torch"

    def __call__(
        self, query: Tensor, cache: LayerCache, table: Tensor, start: int, scoring: Scoring
    ) -> Tensor:
        end = start + len(query)
        seen = end - int(_first_seen(torch.tensor(start), scoring))
        return _attend_cached(query[None], cache, table[None], table.new_full((1, 1), end), seen, scoring)[0]


def _first_seen(positions: Tensor, scoring: Scoring) -> Tensor:
    if scoring.window is None:
        return torch.zeros_like(positions)
    if scoring.chunked:
        return positions - positions % scoring.window
    return (positions + 1 - scoring.window).clamp(min=0)


def _attend_cached(
    query: Tensor,  # [rows, queries, heads, head_dim]: each sequence's last tokens
    cache: LayerCache,
    tables: Tensor,  # [rows, blocks]
    ends: Tensor,  # [rows, 1]: the sequences' lengths
    most_seen: int,  # positions, by any one sequence
    scoring: Scoring,
    last_seen: Tensor | None = None,  # [rows, queries]
) -> Tensor:
    width = query.shape[1]
    own = ends - width + torch.arange(width, device=query.device)  # [rows, queries]
    seen = _first_seen(own[:, :1], scoring) + torch.arange(most_seen, device=query.device)
    # Past its end a sequence repeats its last slot: the next may hold NaN, which no mask hides.
    keys, values = read_positions(cache, tables, seen.minimum(ends - 1), query.dtype)
    keys, values = keys.transpose(1, 2), values.transpose(1, 2)
    outputs, at_once = [], -(-_CHUNK_SCORES // most_seen)
    parts = (each.split(at_once, dim=1) for each in (query, own, own if last_seen is None else last_seen))
    for queries, positions, last in zip(*parts, strict=True):
        querying, other = positions[:, None, :, None], seen[:, None, None]
        visible = (_first_seen(querying, scoring) <= other) & (other <= last[:, None, :, None])
        outputs.append(_attend(queries, keys, values, visible, scoring))
    return torch.cat(outputs, dim=1)


def _group(starts: list[int], lengths: list[int]) -> list[list[int]]:
    """Sequences to attend together, the longest first: one-token ones in batches, the others alone."""
    groups: list[list[int]] = []
    decoding: list[int] = []
    for row in sorted(range(len(lengths)), key=lambda row: -lengths[row]):
        width = starts[row + 1] - starts[row]
        if not width:
            continue
        if width > 1:
            groups.append([row])
        elif decoding and _can_share(len(decoding) + 1, lengths[decoding[0]], lengths[row]):
            decoding.append(row)
        else:
            decoding = [row]
            groups.append(decoding)
    return groups


def _can_share(rows: int, longest: int, shortest: int) -> bool:
    return rows * longest <= _GROUP_POSITIONS and longest <= 2 * shortest + 128


def _attend(
    query: Tensor,  # [rows, queries, heads, head_dim], and so is the result
    keys: Tensor,  # [rows, kv_heads, positions, head_dim]
    values: Tensor,
    visible: Tensor,  # [rows, 1, queries, positions]
    scoring: Scoring,
) -> Tensor:
    scale, softcap, sinks = scoring.scale, scoring.softcap, scoring.sinks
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
