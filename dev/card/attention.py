"""Stand-ins for the programs of paged attention, and for torch's flash and cuDNN kernels."""

from typing import Any

import torch
from torch import Tensor

from dev.card.stand_ins import stands_in
from runner.kernels.layer_cache import read_positions, write_slots
from runner.kernels.paged import LayerCache, RmsNorm, Rotation


@stands_in
def store(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slot_mapping: Tensor, **others: Any
) -> None:
    if others["cos"] is not None:
        rotation = Rotation(others["cos"], others["sin"], _norm("q", others), _norm("k", others))
        query, key = rotation.apply(others["query"], key)
        others["rotated_query"].copy_(query)
    cache = LayerCache(key_cache, value_cache, others["LATENT"], others["scales"])
    write_slots(cache, slot_mapping, key, value)
    others["schedule"][0] = others["skip_from"]  # all that the stand-in for `attend` needs of a schedule


def _norm(name: str, arguments: dict[str, Any]) -> RmsNorm | None:
    if arguments[f"{name}_weight"] is None:
        return None
    return RmsNorm(*(arguments[f"{name}_{part}"] for part in RmsNorm._fields))


@stands_in
def attend(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    sinks: Tensor,
    output: Tensor,
    schedule: Tensor,
    query_starts: Tensor,
    context_lens: Tensor,
    block_tables: Tensor,
    last_seen: Tensor | None,
    window: int,
    scale: float,
    softcap: float,
    **fixed: Any,
) -> None:
    """Writes the whole result, however the launch is split, which leaves `combine` nothing to do."""
    cache = LayerCache(key_cache, value_cache, fixed["LATENT"], fixed["scales"])
    widths = query_starts.diff()
    for width in widths.unique().tolist():
        if not 0 < width < schedule[0]:
            continue
        rows = (widths == width).nonzero()[:, 0]
        lengths = context_lens[rows, None].long()
        columns, own = torch.arange(int(lengths.max())), lengths - width + torch.arange(width)
        first = own - own % window if fixed["CHUNKED"] else own + 1 - window
        written = columns.minimum(lengths - 1).maximum(first[:, :1])  # other slots may hold NaN
        keys, values = read_positions(cache, block_tables[rows], written, torch.float32)
        tokens = query_starts[rows, None] + torch.arange(width)
        queries = query[tokens].float().unflatten(2, (key_cache.shape[1], -1))
        scores = torch.einsum("rqhgd,rphd->rhgqp", queries, keys) * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        last = own if last_seen is None else last_seen[tokens]
        unseen = (columns < first[..., None]) | (columns > last[..., None])
        scores = scores.masked_fill(unseen[:, None, None], -torch.inf)
        weights = scores.softmax(-1)
        if fixed["SINKS"]:
            weights *= (scores.logsumexp(-1, keepdim=True) - sinks.view(*scores.shape[1:3], 1, 1)).sigmoid()
        mixed = torch.einsum("rhgqp,rphd->rqhgd", weights, values)
        output[tokens] = mixed.flatten(2, 3).to(output.dtype)


@stands_in
def combine(**_: Any) -> None:
    pass


@stands_in
def gather_cache(
    key_cache: Tensor, value_cache: Tensor, block_table: Tensor, keys: Tensor, values: Tensor, **sizes: Any
) -> None:
    positions = (sizes["start"] + torch.arange(sizes["length"])).clamp(max=sizes["last_position"])
    cache = LayerCache(key_cache, value_cache, scales=sizes["scales"])
    cached_keys, cached_values = read_positions(cache, block_table[None], positions[None], keys.dtype)
    keys.copy_(cached_keys[0])
    values.copy_(cached_values[0])


@stands_in
def _scaled_dot_product_flash_attention(
    query: Tensor, key: Tensor, value: Tensor, dropout_p: float = 0, is_causal: bool = False, **options: Any
) -> Any:
    operator = torch.ops.aten._scaled_dot_product_flash_attention
    outline = operator(query.to("meta"), key.to("meta"), value.to("meta"))
    return _fused_attention(outline, query, key, value, is_causal, options["scale"])


@stands_in
def _scaled_dot_product_cudnn_attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    attn_bias: Tensor | None,
    compute_log_sumexp: bool,
    dropout_p: float = 0,
    is_causal: bool = False,
    **options: Any,
) -> Any:
    operator = torch.ops.aten._scaled_dot_product_cudnn_attention
    outline = operator(query.to("meta"), key.to("meta"), value.to("meta"), attn_bias, compute_log_sumexp)
    return _fused_attention(outline, query, key, value, is_causal, options["scale"])


def _fused_attention(
    outline: Any, query: Tensor, key: Tensor, value: Tensor, is_causal: bool, scale: float
) -> Any:
    """Results of the shapes that torch declares in `outline`, for inputs that both kernels take."""
    dim = query.shape[3]
    if query.dtype not in (torch.float16, torch.bfloat16) or not query.dtype == key.dtype == value.dtype:
        raise RuntimeError("fused attention takes only float16 and bfloat16")
    if dim % 8 or dim > 256 or key.shape != value.shape or query.shape[1] % key.shape[1]:
        raise RuntimeError("fused attention does not take these heads")
    if any(each.stride(3) != 1 or each.storage_offset() % 8 for each in (query, key, value)):
        raise RuntimeError("fused attention needs contiguous, aligned heads")
    if is_causal and query.shape[2] != key.shape[2]:
        raise RuntimeError("the two kernels align the causal mask differently unless it is square")

    group = query.shape[1] // key.shape[1]
    scores = query.float() @ key.float().repeat_interleave(group, dim=1).mT * scale
    if is_causal:
        scores.masked_fill_(torch.ones(scores.shape[2:], dtype=torch.bool).triu(1), -torch.inf)
    output, log_sum, *rest = (
        torch.empty_like(it, device="cpu") if isinstance(it, Tensor) else it for it in outline
    )
    output.copy_(scores.softmax(-1) @ value.float().repeat_interleave(group, dim=1))
    log_sum.copy_(scores.logsumexp(-1).view(log_sum.shape))
    return output, log_sum, *(torch.empty(0) if each is None else each for each in rest)
