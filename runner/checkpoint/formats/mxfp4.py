"""MXFP4, as gpt-oss stores its experts: four-bit floats, with a power of two for every 32."""

from collections.abc import Mapping
from typing import Any

import torch
from torch import Tensor

from runner.checkpoint.formats.coded import Source, fold, unpack
from runner.kernels.weights import Weights

FP4 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])


def obstacle(settings: Mapping[str, Any]) -> str | None:
    return None


def read(tensors: dict[str, Source], settings: Mapping[str, Any]) -> None:
    fold(tensors, ("_blocks", "_scales"), _decode, becomes="")


def powers_of_two(exponents: Tensor) -> Tensor:
    return (exponents.float() - 127).exp2()


def _decode(parts: Mapping[str, Tensor], inputs: int) -> Weights:
    # blocks: [outputs, groups, 16]. scales: [outputs, groups]
    codes = unpack(parts["_blocks"], 4).flatten(1)
    return Weights(codes, scales=powers_of_two(parts["_scales"]), bits=4, group=32, levels=FP4)
