"""NVIDIA ModelOpt's FP8 and FP4. Its scales for activations and the KV cache are not used."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.checkpoint.formats.coded import Source, gather
from runner.checkpoint.formats.fields import (
    WHOLE_MATRIX,
    WHOLE_ROW,
    Block,
    fp4_weights,
    is_usable_group,
    with_scales,
)
from runner.kernels.weights import Weights

# By `quant_algo`, the weights that share a scale unless a `group_size` is stated.
_FP8_BLOCKS = {
    "FP8": WHOLE_MATRIX,
    "FP8_PER_CHANNEL_PER_TOKEN": WHOLE_ROW,
    "FP8_PB_WO": (128, 128),
    "MXFP8": (1, 32),
}
_FP4_BLOCKS = {
    "NVFP4": (1, 16),
    "W4A16_NVFP4": (1, 16),
    "MXFP4": (1, 32),
    "W4A16_MXFP4": (1, 32),
    "W4A8_MXFP4_FP8": (1, 32),
}


def obstacle(settings: Mapping[str, Any]) -> str | None:
    for algorithm, group in _algorithms(settings):
        if algorithm not in _FP8_BLOCKS | _FP4_BLOCKS:
            return algorithm
        if not is_usable_group(group):
            return f"groups of {group}"
    return None


def read(tensors: dict[str, Source], settings: Mapping[str, Any]) -> None:
    decode = partial(_decode, _blocks(settings, _FP8_BLOCKS), _blocks(settings, _FP4_BLOCKS))
    for scales in ("_weight_scale", "_scale"):  # after the name of fused experts, or after "weight"
        gather(tensors, ("", scales, f"{scales}_2"), decode, into="")


def _algorithms(settings: Mapping[str, Any]) -> set[tuple[str, int | None]]:
    """Each `quant_algo` that some layer has, and its size of group."""
    layers = [settings]
    if settings.get("quant_algo") == "MIXED_PRECISION":
        layers = list(settings["quantized_layers"].values())
    return {(str(layer.get("quant_algo")).upper(), layer.get("group_size")) for layer in layers}


def _blocks(settings: Mapping[str, Any], usual: Mapping[str, Block]) -> list[Block]:
    blocks = []
    for algorithm, group in _algorithms(settings):
        if algorithm in usual:
            outputs, inputs = (group if group and side > 1 else side for side in usual[algorithm])
            blocks.append((outputs, inputs))
    return blocks


def _decode(
    fp8_blocks: Sequence[Block], fp4_blocks: Sequence[Block], parts: Mapping[str, Tensor], inputs: int
) -> Weights:
    codes, scales, *global_scale = parts.values()
    is_fp4 = codes.dtype == torch.uint8
    if not (fp4_blocks if is_fp4 else fp8_blocks):
        raise ValueError(f"its codes are {codes.dtype}, which its quant_algo does not make")
    if is_fp4:
        return fp4_weights(codes, scales, fp4_blocks, global_scale[0] if global_scale else None)
    if scales.ndim == 4:  # [blocks of outputs, 1, blocks of inputs, 1]
        scales = scales[:, 0, :, 0]
    return with_scales(codes, scales, fp8_blocks)
