"""MXFP4, as gpt-oss stores its experts: four-bit floats, with a power of two for every 32."""

from collections.abc import Mapping
from typing import Any

from torch import Tensor

from runner.checkpoint.formats.coded import Source, gather
from runner.checkpoint.formats.fields import FP4, powers_of_two, unpack
from runner.kernels.weights import Weights


def obstacle(settings: Mapping[str, Any]) -> str | None:
    return None


def read(tensors: dict[str, Source], settings: Mapping[str, Any]) -> None:
    gather(tensors, ("_blocks", "_scales"), _decode, into="")


def _decode(parts: Mapping[str, Tensor], inputs: int) -> Weights:
    codes = unpack(parts["_blocks"], 4).flatten(1)  # stored as [outputs, groups, 16]
    scales = powers_of_two(parts["_scales"])  # [outputs, groups]
    return Weights(codes, scales=scales, bits=4, group=32, levels=FP4)
