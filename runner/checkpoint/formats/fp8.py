"""Eight-bit floats, with a scale for each block, each row or the whole matrix."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from runner.checkpoint.formats.coded import Source, gather
from runner.checkpoint.formats.fields import WHOLE_MATRIX, WHOLE_ROW, Block, is_usable_group, with_scales
from runner.kernels.weights import Weights


def obstacle(settings: Mapping[str, Any]) -> str | None:
    kind = settings.get("fmt") or "e4m3"
    if kind != "e4m3":
        return f"{kind} codes"
    block = _block(settings)
    return None if is_usable_group(block[1]) else f"blocks of {list(block)}"


def read(tensors: dict[str, Source], settings: Mapping[str, Any]) -> None:
    decode = partial(_decode, _block(settings))
    for scales in ("_scale_inv", "_scale"):  # Despite the name, both multiply the codes.
        gather(tensors, ("", scales), decode, into="")


def _block(settings: Mapping[str, Any]) -> Block:
    if settings.get("quant_method") == "fbgemm_fp8":
        return WHOLE_ROW
    outputs, inputs = settings.get("weight_block_size") or WHOLE_MATRIX
    return outputs, inputs


def _decode(block: Block, parts: Mapping[str, Tensor], inputs: int) -> Weights:
    codes, scales = parts.values()
    return with_scales(codes, scales, [block])
