"""Checkpoints saved by bitsandbytes: int8 with a scale for each row, or nf4 or fp4 in blocks."""

import json
import math
from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from runner.checkpoint.formats.coded import Source, fold, unpack
from runner.kernels.weights import GROUP_STEP, Weights

_STATES = (".quant_state.bitsandbytes__nf4", ".quant_state.bitsandbytes__fp4")
_NESTED = (".nested_absmax", ".nested_quant_map")


def obstacle(settings: Mapping[str, Any]) -> str | None:
    return None


def read(tensors: dict[str, Source], settings: Mapping[str, Any]) -> None:
    fold(tensors, (".weight", ".SCB"), _decode_int8)
    fold(tensors, ("", ".absmax", ".quant_map", *_NESTED, *_STATES), _decode_4bit, becomes="")


def _decode_int8(parts: Mapping[str, Tensor], inputs: int) -> Weights:
    return Weights(parts[".weight"].view(torch.uint8) ^ 128, scales=parts[".SCB"].float()[:, None] / 127)


def _decode_4bit(parts: Mapping[str, Tensor], inputs: int) -> Weights:
    pairs, peaks = parts[""].flatten().view(torch.uint8), parts[".absmax"]
    codes = unpack(pairs >> 4 | pairs << 4, 4)  # Here the first code is the higher.
    if _NESTED[0] in parts and not peaks.is_meta:  # Double quantisation: the peaks are codes too.
        state = json.loads(next(parts[name] for name in _STATES if name in parts).cpu().numpy().tobytes())
        factors = parts[_NESTED[0]].repeat_interleave(state["nested_blocksize"])[: len(peaks)]
        peaks = parts[_NESTED[1]][peaks.long()] * factors + state["nested_offset"]

    # Blocks run on from one row into the next.
    block = 2 ** round(math.log2(len(codes) / len(peaks)))
    group, levels = math.gcd(block, inputs), parts[".quant_map"].float()
    scales = peaks.float().repeat_interleave(block // group)[: len(codes) // group].view(-1, inputs // group)
    codes = codes.view(-1, inputs)
    if group % GROUP_STEP:
        return Weights(levels[codes.long()] * scales.repeat_interleave(group, dim=1))
    return Weights(codes, scales=scales, bits=4, group=group, levels=levels)
