"""Plain torch for what only a card can run: Triton's programs, and operators with no kernel for the CPU.

A program needs no stand-in, but the interpreter takes about a millisecond for each cell of its grid, and
its `tl.dot` is wrong in bfloat16. The programs themselves are tested in tests/runner/kernels/cuda.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

STAND_INS: dict[str, Callable[..., Any]] = {}


def stands_in(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run `function`, on CPU tensors, in place of the Triton program or aten operator of the same name.

    For a program it is given every argument by name, and writes to the outputs among them.
    """
    STAND_INS[function.__name__] = function
    return function


@stands_in
def store(
    key: Tensor, value: Tensor, key_cache: Tensor, value_cache: Tensor, slots: Tensor, **_: Any
) -> None:
    blocks, offsets = slots // key_cache.shape[2], slots % key_cache.shape[2]
    key_cache[blocks, :, offsets], value_cache[blocks, :, offsets] = key, value


@stands_in
def attend(
    query: Tensor,
    key_cache: Tensor,
    value_cache: Tensor,
    output: Tensor,
    query_starts: Tensor,
    context_lens: Tensor,
    block_tables: Tensor,
    window: int,
    scale: float,
    softcap: float,
    sinks: Tensor | None = None,
    **fixed: Any,
) -> None:
    """Writes the whole result, however the launch is split, which leaves `combine` nothing to do."""
    size, widths = key_cache.shape[2], query_starts.diff()
    for width in widths.unique().tolist():
        rows = (widths == width).nonzero()[:, 0]
        lengths = context_lens[rows, None].long()
        columns, own = torch.arange(int(lengths.max())), lengths - width + torch.arange(width)
        first = own - own % window if fixed.get("CHUNKED") else own + 1 - window
        written = columns.minimum(lengths - 1).maximum(first[:, :1])  # other slots may hold NaN
        slots = block_tables[rows].gather(1, written // size), slice(None), written % size
        tokens = query_starts[rows, None] + torch.arange(width)
        queries = query[tokens].float().unflatten(2, (key_cache.shape[1], -1))
        scores = torch.einsum("rqhgd,rphd->rhgqp", queries, key_cache[slots].float()) * scale
        if softcap:
            scores = softcap * torch.tanh(scores / softcap)
        unseen = (columns < first[..., None]) | (columns > own[..., None])
        scores = scores.masked_fill(unseen[:, None, None], -torch.inf)
        weights = scores.softmax(-1)
        if sinks is not None and fixed["SINKS"]:
            weights *= (scores.logsumexp(-1, keepdim=True) - sinks.view(*scores.shape[1:3], 1, 1)).sigmoid()
        mixed = torch.einsum("rhgqp,rphd->rqhgd", weights, value_cache[slots].float())
        output[tokens] = mixed.flatten(2, 3).to(output.dtype)


@stands_in
def combine(**_: Any) -> None:
    pass


@stands_in
def _rms_norm(
    x: Tensor, weight: Tensor, output: Tensor, epsilon: float, offset: float, **others: Any
) -> None:
    x = x.reshape(output.shape)
    if others.get("addend") is not None:
        x = torch.add(x, others["addend"], out=others["total"])
    output.copy_(torch.rms_norm(x.float(), weight.shape, weight.float() + offset, epsilon))


@stands_in
def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, output: Tensor, **_: Any) -> None:
    heads = torch.cat([query, key], dim=1).transpose(1, 2).float()
    first, second = heads[..., : cos.shape[-1]].chunk(2, dim=-1)
    turned = (
        torch.cat([first, second], -1) * cos[:, :, None] + torch.cat([-second, first], -1) * sin[:, :, None]
    )
    output.copy_(torch.cat([turned, heads[..., cos.shape[-1] :]], dim=-1))
