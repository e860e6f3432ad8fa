"""AWQ: 4-bit codes packed along the outputs, with zero points."""

from collections.abc import Mapping
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.checkpoint.formats.coded import Source, fold, group_size, is_usable_group, with_zero_points
from runner.kernels.weights import Weights


def obstacle(settings: Mapping[str, Any]) -> str | None:
    if (bits := settings.get("bits", 4)) != 4:
        return f"{bits} bits"
    if (layout := str(settings.get("version") or settings.get("format") or "gemm").lower()) != "gemm":
        return f"the {layout} layout"
    return None if is_usable_group(settings.get("group_size")) else f"groups of {settings['group_size']}"


def read(tensors: dict[str, Source], settings: Mapping[str, Any]) -> None:
    fold(tensors, (".qweight", ".scales", ".qzeros"), partial(_decode, settings.get("group_size") or 0))


def _decode(stated_group: int, parts: Mapping[str, Tensor], inputs: int) -> Weights:
    # qweight: [inputs, outputs / 8]. qzeros: [groups, outputs / 8]. scales: [groups, outputs]
    scales = parts[".scales"].mT
    group = group_size(inputs, scales.shape[1], [stated_group])
    weights = Weights(_by_output(parts[".qweight"]), scales=scales, bits=4, group=group)
    return with_zero_points(weights, _by_output(parts[".qzeros"]))


def _by_output(words: Tensor) -> Tensor:
    """A word holds the four even outputs of its eight, and then the odd ones."""
    octets = words.mT.contiguous().view(torch.uint8).view(words.shape[1], -1, 2, 2).permute(0, 3, 2, 1)
    octets = octets.contiguous()  # [outputs / 8, which byte of its half, even or odd, inputs]
    return torch.stack([octets & 15, octets >> 4], dim=2).flatten(0, 3)
