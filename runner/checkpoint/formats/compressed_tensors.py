"""compressed-tensors, as llmcompressor writes it. Only its schemes for weights are used."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass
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
    packed_bits,
    unpack,
    with_group_index,
    with_scales,
    with_zero_points,
)
from runner.kernels.weights import Weights

_LAYOUTS = ("pack", "int", "float", "naive", "nvfp4-pack", "mxfp4-pack")
# Each follows "weight", or the name of fused experts such as "gate_up_proj".
_SCALES, _ZEROS, _INDEX, _DIVISOR = "_scale", "_zero_point", "_g_idx", "_global_scale"


@dataclass(frozen=True)
class _Scheme:
    """How the weights of one of the `config_groups` are quantised."""

    bits: int
    is_float: bool
    block: Block
    has_zero_points: bool
    has_group_index: bool


def obstacle(settings: Mapping[str, Any]) -> str | None:
    if settings.get("transform_config"):
        return "transforms"
    sparsity = (settings.get("sparsity_config") or {}).get("format", "dense")
    if sparsity != "dense":
        return f"the {sparsity} layout"
    for group in _quantised_groups(settings):
        layout = group.get("format") or settings.get("format")
        if str(layout).removesuffix("-quantized") not in _LAYOUTS:
            return f"the {layout} layout"
        scheme = _scheme(group["weights"])
        if scheme.bits not in (4, 8):
            return f"{scheme.bits} bits"
        if not is_usable_group(scheme.block[1]):
            return f"groups of {scheme.block[1]}"
    return None


def read(tensors: dict[str, Source], settings: Mapping[str, Any]) -> None:
    decode = partial(_decode, [_scheme(group["weights"]) for group in _quantised_groups(settings)])
    for codes in ("_packed", ""):
        gather(tensors, (codes, _SCALES, _ZEROS, _INDEX, _DIVISOR), decode, into="")


def _quantised_groups(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    return [group for group in (settings.get("config_groups") or {}).values() if group.get("weights")]


def _scheme(weights: Mapping[str, Any]) -> _Scheme:
    return _Scheme(
        bits=weights.get("num_bits", 8),
        is_float=weights.get("type") == "float",
        block=_block(weights),
        has_zero_points=weights.get("symmetric") is False,
        has_group_index=weights.get("actorder") in (True, "group", "dynamic"),
    )


def _block(weights: Mapping[str, Any]) -> Block:
    structure = weights.get("block_structure")
    if structure:
        outputs, inputs = structure.split("x") if isinstance(structure, str) else structure
        return int(outputs), int(inputs)
    if weights.get("group_size"):
        return 1, weights["group_size"]
    return WHOLE_ROW if weights.get("strategy") == "channel" else WHOLE_MATRIX


def _decode(schemes: Sequence[_Scheme], parts: Mapping[str, Tensor], inputs: int) -> Weights:
    """A layer's tensors tell which schemes it may have, so the patterns that choose one are not needed."""
    stored = next(iter(parts.values()))
    codes, bits = _codes(stored, inputs)
    is_fp4 = stored.dtype == torch.uint8
    is_float = is_fp4 or codes.is_floating_point()
    schemes = [it for it in schemes if (it.bits, it.is_float) == (bits, is_float)] or schemes
    blocks = [scheme.block for scheme in schemes] or [WHOLE_MATRIX]
    if is_fp4:
        factors = 1 / parts[_DIVISOR].float() if _DIVISOR in parts else None
        return fp4_weights(codes, parts[_SCALES], blocks, factors)
    weights = with_scales(codes, parts[_SCALES], blocks, bits)
    if is_float:
        return weights

    if _ZEROS in parts or (schemes and all(scheme.has_zero_points for scheme in schemes)):
        weights = with_zero_points(weights, _zero_points(parts[_ZEROS], weights))
    if _INDEX in parts or (schemes and all(scheme.has_group_index for scheme in schemes)):
        weights = with_group_index(weights, parts[_INDEX])
    return weights


def _codes(stored: Tensor, inputs: int) -> tuple[Tensor, int]:
    """Integers as unsigned codes, and floats as they are; and the bits of each."""
    if stored.dtype == torch.uint8:  # pairs of FP4
        return stored, 4
    if stored.is_floating_point():
        return stored, 8
    if stored.dtype == torch.int8:
        return stored.view(torch.uint8) ^ 128, 8
    bits = packed_bits(stored, inputs)
    return unpack(stored, bits)[:, :inputs], bits


def _zero_points(stored: Tensor, weights: Weights) -> Tensor:
    """As unsigned codes, with a row for each output."""
    if stored.dtype == torch.int32:  # packed along the outputs
        return unpack(stored.mT, weights.bits).mT[: weights.outputs]
    zeros: Tensor = stored.float() + 2 ** (weights.bits - 1)
    if zeros.numel() == 1:
        return zeros.reshape(1, 1).expand(weights.outputs, 1)
    return zeros.reshape(weights.outputs, -1)
