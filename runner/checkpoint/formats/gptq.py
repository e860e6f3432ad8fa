"""GPTQ: codes packed along the inputs, perhaps in activation order. AutoRound's own format is one too."""

from collections.abc import Mapping
from functools import partial
from typing import Any

from torch import Tensor

from runner.checkpoint.formats.coded import Source, gather
from runner.checkpoint.formats.fields import (
    group_size,
    is_usable_group,
    packed_bits,
    unpack,
    with_group_index,
    with_zero_points,
)
from runner.kernels.weights import Weights


def obstacle(settings: Mapping[str, Any]) -> str | None:
    for layer in (settings, *_overrides(settings)):
        bits = layer.get("bits", 4)
        if bits not in (4, 8, 16):
            return f"{bits} bits"
        if not is_usable_group(layer.get("group_size")):
            return f"groups of {layer['group_size']}"
    layout = _layout(settings)
    if layout not in ("gptq", "gptq_v2"):
        return f"the {layout} layout"
    data_type = settings.get("data_type", "int")
    if data_type != "int":
        return f"{data_type} codes"
    return next((name for name in ("rotation", "adapter") if settings.get(name)), None)


def read(tensors: dict[str, Source], settings: Mapping[str, Any]) -> None:
    gather(tensors, (".qweight", ".scales", ".qzeros", ".g_idx"), partial(_decode, settings))


def stated_groups(settings: Mapping[str, Any]) -> list[int]:
    """The sizes of group that any layer may have."""
    others = {layer["group_size"] for layer in _overrides(settings) if layer.get("group_size")}
    return [settings.get("group_size") or 0, *sorted(others)]


def _overrides(settings: Mapping[str, Any]) -> list[Mapping[str, Any]]:
    """The settings of layers that differ from the rest: GPTQModel's, then AutoRound's."""
    return [*(settings.get("dynamic") or {}).values(), *(settings.get("extra_config") or {}).values()]


def _layout(settings: Mapping[str, Any]) -> str:
    if settings.get("packing_format") in ("auto_round", "auto_round:gptqmodel"):
        return "gptq_v2"
    return str(settings.get("checkpoint_format") or settings.get("format") or "gptq").lower()


def _decode(settings: Mapping[str, Any], parts: Mapping[str, Tensor], inputs: int) -> Weights:
    words = parts[".qweight"].mT  # stored as [inputs * bits / 32, outputs]
    scales = parts[".scales"].mT  # stored as [groups, outputs]
    zero_words = parts[".qzeros"]  # [groups, outputs * bits / 32]
    groups = scales.shape[1]

    allowed = stated_groups(settings)
    if ".g_idx" in parts and len(zero_words) == groups:
        allowed.append(0)  # The configuration may misstate the size. The group index is checked instead.
    bits = packed_bits(words, inputs)
    codes = unpack(words, bits)[:, :inputs]
    weights = Weights(codes, scales=scales, bits=bits, group=group_size(inputs, groups, allowed))
    weights = _with_zeros(weights, zero_words, settings)
    return _in_activation_order(weights, parts.get(".g_idx"), settings)


def _with_zeros(weights: Weights, words: Tensor, settings: Mapping[str, Any]) -> Weights:
    bits = weights.bits
    if _layout(settings) == "gptq":  # The first layout takes 1 from every zero point, a word at a time.
        words = words + sum(1 << shift for shift in range(0, 8 * words.itemsize, bits))
    zeros = unpack(words, bits).mT[: weights.outputs]
    is_centred = zeros.is_meta or bool((zeros == 2 ** (bits - 1)).all())
    if settings.get("sym", True) and is_centred:
        return weights
    return with_zero_points(weights, zeros)


def _in_activation_order(weights: Weights, index: Tensor | None, settings: Mapping[str, Any]) -> Weights:
    assert weights.scales is not None
    groups = weights.scales.shape[1]
    if index is None:
        is_reordered = settings.get("desc_act") and not settings.get("static_groups")
        if is_reordered and groups > 1:
            raise KeyError(".g_idx")
        return weights
    is_in_order = index.is_meta or bool((index.diff() >= 0).all() and index.max() < groups)
    if is_in_order and not settings.get("desc_act"):
        return weights
    return with_group_index(weights, index)
