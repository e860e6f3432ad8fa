"""Checkpoints saved by bitsandbytes: int8 with a scale for each row, or nf4 or fp4 in blocks."""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from runner.checkpoint.formats.coded import Source, gather
from runner.checkpoint.formats.fields import unpack
from runner.kernels.weights import GROUP_STEP, Weights

_STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")  # JSON, as bytes
_NESTED_SCALES, _NESTED_LEVELS = ".nested_absmax", ".nested_quant_map"


def obstacle(settings: Mapping[str, Any]) -> str | None:
    return None


def read(tensors: dict[str, Source], settings: Mapping[str, Any]) -> None:
    gather(tensors, (".weight", ".SCB"), _decode_int8)
    suffixes = ("", ".absmax", ".quant_map", _NESTED_SCALES, _NESTED_LEVELS, *_STATES)
    gather(tensors, suffixes, _decode_4bit, into="")


def _decode_int8(parts: Mapping[str, Tensor], inputs: int) -> Weights:
    return Weights(parts[".weight"].view(torch.uint8) ^ 128, scales=parts[".SCB"].float()[:, None] / 127)


def _decode_4bit(parts: Mapping[str, Tensor], inputs: int) -> Weights:
    pairs = parts[""].flatten().view(torch.uint8)
    codes = unpack(pairs >> 4 | pairs << 4, 4)  # Here a byte's first code is in its high bits.
    codes = codes[: len(codes) - len(codes) % inputs].view(-1, inputs)
    levels = parts[".quant_map"].float()
    state = _state(parts)
    block_scales = _block_scales(parts, state)

    # Blocks run on from one row into the next, and the last may be short. Their size is a power of two.
    block = 2 ** math.ceil(math.log2(codes.numel() / len(block_scales)))
    if block > state.get("blocksize", block):
        raise ValueError(
            f"{len(block_scales)} scales for {codes.numel()} weights in blocks of {state['blocksize']}"
        )
    group = math.gcd(block, inputs)
    scales = block_scales.repeat_interleave(block // group)[: codes.numel() // group].view(len(codes), -1)
    if group % GROUP_STEP:
        return Weights(levels[codes.long()] * scales.repeat_interleave(group, dim=1))
    return Weights(codes, scales=scales, bits=4, group=group, levels=levels)


def _state(parts: Mapping[str, Tensor]) -> dict[str, Any]:
    """Empty if it has not been read."""
    for suffix in _STATES:
        if suffix in parts and not parts[suffix].is_meta:
            return dict(json.loads(parts[suffix].cpu().numpy().tobytes()))
    return {}


def _block_scales(parts: Mapping[str, Tensor], state: Mapping[str, Any]) -> Tensor:
    scales = parts[".absmax"]
    if scales.dtype != torch.uint8:
        return scales.float()
    # Double quantisation: the scales are codes too.
    levels, nested_scales = parts[_NESTED_LEVELS], parts[_NESTED_SCALES]
    if scales.is_meta:
        return scales.float()
    factors = nested_scales.repeat_interleave(state["nested_blocksize"])[: len(scales)]
    dequantised: Tensor = levels[scales.long()] * factors + state["nested_offset"]
    return dequantised.float()
