"""Eight-bit floats, with a scale for each block, each row or the whole matrix."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.checkpoint.formats.coded import Source, fold, group_size, is_usable_group
from runner.checkpoint.formats.mxfp4 import powers_of_two
from runner.kernels.weights import Weights


def obstacle(settings: Mapping[str, Any]) -> str | None:
    if (kind := settings.get("fmt") or "e4m3") != "e4m3":
        return f"{kind} codes"
    block = settings.get("weight_block_size") or [0, 0]
    return None if is_usable_group(block[1]) else f"blocks of {block}"


def read(tensors: dict[str, Source], settings: Mapping[str, Any]) -> None:
    decode = partial(_decode, [settings.get("weight_block_size") or (0, 0)])
    for end in ("_scale_inv", "_scale"):  # Both multiply the codes.
        fold(tensors, ("", end), decode, becomes="")


def scaled(codes: Tensor, scales: Tensor, blocks: Sequence[Sequence[int]], bits: int = 8) -> Weights:
    """`scales` covers `codes` in blocks of (outputs, inputs): one of `blocks`, or one that divides them."""
    scales = scales if scales.ndim == 2 else scales.reshape(-1, 1)
    scales = powers_of_two(scales) if scales.dtype == torch.uint8 else scales.float()
    rows, group = (
        group_size(codes.shape[side], scales.shape[side], [block[side] for block in blocks])
        for side in (0, 1)
    )
    return Weights(codes, scales=scales.repeat_interleave(rows, dim=0)[: len(codes)], bits=bits, group=group)


def _decode(blocks: Sequence[Sequence[int]], parts: Mapping[str, Tensor], inputs: int) -> Weights:
    codes, scales = parts.values()
    return scaled(codes, scales, blocks)
