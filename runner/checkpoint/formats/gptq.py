"""GPTQ: codes packed along the inputs, perhaps in activation order. AutoRound's own format is one too."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from runner.checkpoint.formats.coded import (
    Source,
    fold,
    group_size,
    is_usable_group,
    unpack,
    with_group_index,
    with_zero_points,
)
from runner.kernels.weights import Weights


def obstacle(settings: Mapping[str, Any]) -> str | None:
    layers = [*(settings.get("dynamic") or {}).values(), *(settings.get("extra_config") or {}).values()]
    for layer in (settings, *layers):
        if (bits := layer.get("bits", 4)) not in (4, 8, 16):
            return f"{bits} bits"
        if not is_usable_group(layer.get("group_size")):
            return f"groups of {layer['group_size']}"
    if (layout := _layout(settings)) not in ("gptq", "gptq_v2"):
        return f"the {layout} layout"
    if (kind := settings.get("data_type", "int")) != "int":
        return f"{kind} codes"
    return next((name for name in ("rotation", "adapter") if settings.get(name)), None)


def read(tensors: dict[str, Source], settings: Mapping[str, Any]) -> None:
    fold(tensors, (".qweight", ".scales", ".qzeros", ".g_idx"), partial(_decode, settings))


def _layout(settings: Mapping[str, Any]) -> str:
    if settings.get("packing_format") in ("auto_round", "auto_round:gptqmodel"):
        return "gptq_v2"
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()


def _decode(settings: Mapping[str, Any], parts: Mapping[str, Tensor], inputs: int) -> Weights:
    # qweight: [inputs * bits / 32, outputs]. qzeros: [groups, outputs * bits / 32]. scales: [groups, outputs]
    words, zeros, scales = parts[".qweight"], parts[".qzeros"], parts[".scales"].mT
    bits = round(8 * words.itemsize * len(words) / inputs)  # A layer may differ from the rest.
    group = group_size(inputs, scales.shape[1], [settings.get("group_size") or 0])
    weights = Weights(unpack(words.mT, bits), scales=scales, bits=bits, group=group)

    if _layout(settings) == "gptq":  # The first layout takes 1 from every zero point, a word at a time.
        zeros = zeros + sum(1 << shift for shift in range(0, 8 * zeros.itemsize, bits))
    zeros = unpack(zeros, bits).mT
    if not settings.get("sym", True) or not (zeros.is_meta or (zeros == 2 ** (bits - 1)).all()):
        weights = with_zero_points(weights, zeros)

    index = parts.get(".g_idx")
    if index is not None and (settings.get("desc_act") or not (index.is_meta or (index.diff() >= 0).all())):
        weights = with_group_index(weights, index)
    return weights
