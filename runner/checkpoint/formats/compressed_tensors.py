"""compressed-tensors, as llmcompressor writes it. Its schemes for activations and the cache are not used."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.checkpoint.formats.coded import (
    Source,
    fold,
    is_usable_group,
    unpack,
    with_group_index,
    with_zero_points,
)
from runner.checkpoint.formats.fp8 import scaled
from runner.checkpoint.formats.mxfp4 import FP4
from runner.kernels.weights import Weights

_LAYOUTS = ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack")
_SCALES, _ZEROS, _INDEX, _DIVISOR = (
    f".weight_{end}" for end in ("scale", "zero_point", "g_idx", "global_scale")
)


def obstacle(settings: Mapping[str, Any]) -> str | None:
    if settings.get("transform_config"):
        return "transforms"
    if (sparsity := (settings.get("sparsity_config") or {}).get("format", "dense")) != "dense":
        return f"the {sparsity} layout"
    for group in (settings.get("config_groups") or {}).values():
        layout, scheme = group.get("format") or settings.get("format"), group.get("weights")
        if not scheme:
            continue
        if str(layout).removesuffix("-quantized") not in _LAYOUTS:
            return f"the {layout} layout"
        if (bits := scheme.get("num_bits", 8)) not in (4, 8):
            return f"{bits} bits"
        if not is_usable_group(size := _block(scheme)[1]):
            return f"groups of {size}"
    return None


def read(tensors: dict[str, Source], settings: Mapping[str, Any]) -> None:
    groups = (settings.get("config_groups") or {}).values()
    decode = partial(_decode, [_block(group["weights"]) for group in groups if group.get("weights")])
    for codes in (".weight_packed", ".weight"):
        fold(tensors, (codes, _SCALES, _ZEROS, _INDEX, _DIVISOR), decode)


def _block(scheme: Mapping[str, Any]) -> Sequence[int]:
    block = scheme.get("block_structure") or (0, scheme.get("group_size") or 0)
    return [int(side) for side in block.split("x")] if isinstance(block, str) else block


def _decode(blocks: Sequence[Sequence[int]], parts: Mapping[str, Tensor], inputs: int) -> Weights:
    """The tensors' types and shapes tell a layer's scheme, so the patterns that choose it are not needed."""
    stored, scales, zeros = next(iter(parts.values())), parts[_SCALES], parts.get(_ZEROS)
    if stored.dtype == torch.uint8:  # NVFP4 or MXFP4
        scales = scales.float() / parts[_DIVISOR].float() if _DIVISOR in parts else scales
        return replace(scaled(unpack(stored, 4), scales, blocks, bits=4), levels=FP4)
    if stored.is_floating_point():
        return scaled(stored, scales, blocks)
    if stored.dtype == torch.int8:
        weights = scaled(stored.view(torch.uint8) ^ 128, scales, blocks)
    else:
        bits = round(32 * stored.shape[1] / inputs)
        weights = scaled(unpack(stored, bits)[:, :inputs], scales, blocks, bits)

    if zeros is not None and zeros.dtype == torch.int32:  # packed along the outputs
        weights = with_zero_points(weights, unpack(zeros.mT, weights.bits).mT[: weights.outputs])
    elif zeros is not None:
        weights = with_zero_points(weights, zeros.view(scales.shape).float() + 2 ** (weights.bits - 1))
    index = parts.get(_INDEX)
    return weights if index is None else with_group_index(weights, index)
