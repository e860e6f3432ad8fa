"""AWQ: 4-bit codes packed along the outputs, with zero points."""

from collections.abc import Mapping, Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.checkpoint.formats.coded import Source, gather
from runner.checkpoint.formats.fields import as_bytes, group_size, is_usable_group, with_zero_points
from runner.checkpoint.formats.gptq import stated_groups
from runner.kernels.weights import Weights


def obstacle(settings: Mapping[str, Any]) -> str | None:
    bits = settings.get("bits", 4)
    if bits != 4:
        return f"{bits} bits"
    layout = str(settings.get("version") or settings.get("format") or "gemm").lower()
    if layout != "gemm":
        return f"the {layout} layout"
    if not is_usable_group(settings.get("group_size")):
        return f"groups of {settings['group_size']}"
    return None


def read(tensors: dict[str, Source], settings: Mapping[str, Any]) -> None:
    gather(tensors, (".qweight", ".scales", ".qzeros"), partial(_decode, stated_groups(settings)))


def _decode(groups: Sequence[int], parts: Mapping[str, Tensor], inputs: int) -> Weights:
    codes = _by_output(parts[".qweight"])  # stored as [inputs, outputs / 8]
    zeros = _by_output(parts[".qzeros"])  # stored as [groups, outputs / 8]
    scales = parts[".scales"].mT  # stored as [groups, outputs]
    weights = Weights(codes, scales=scales, bits=4, group=group_size(inputs, scales.shape[1], groups))
    return with_zero_points(weights, zeros)


def _by_output(words: Tensor) -> Tensor:
    """A row of codes for each output. A word holds the four even outputs of its eight, then the odd ones."""
    octets = as_bytes(words.mT).unflatten(1, (-1, 2, 2))  # [outputs / 8, inputs, even or odd, byte]
    octets = octets.permute(0, 3, 2, 1).contiguous()  # [outputs / 8, byte, even or odd, inputs]
    return torch.stack([octets & 15, octets >> 4], dim=2).flatten(0, 3)
