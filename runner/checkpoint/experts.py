"""Experts that a file lays out otherwise than the model does.

A model holds each projection of a layer's experts fused, as [experts, ...]. Quantising tools store each
expert apart, or keep them fused under another name or the other way round.
"""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from runner.checkpoint.completeness import mismatch
from runner.checkpoint.formats.coded import DECODING_ERRORS, Coded, Source, as_coded
from runner.checkpoint.formats.joining import join, stack
from runner.checkpoint.storage.tensors import Stored

_EXPERTS = r"(?P<owner>(?P<layer>.+?)(\.moe)?(\.experts)+)"
_PROJECTION = r"(?P<projection>(gate_up|gate|up|down)_proj)"
_KIND = r"(?P<kind>weight|bias)"
_LAYOUTS = (
    re.compile(rf"{_EXPERTS}\.\d+\.{_PROJECTION}\.{_KIND}"),  # apart
    re.compile(rf"{_EXPERTS}\.{_PROJECTION}s\.\d+\.{_KIND}"),  # apart, in a list for each projection
    re.compile(rf"{_EXPERTS}\.{_PROJECTION}\.{_KIND}"),  # fused, as if each projection were a layer
)


def fused_names(key: str) -> tuple[list[str], str]:
    """The names of the fused parameters that the tensor `key` may be part of, and its own projection."""
    for layout in _LAYOUTS:
        match = layout.fullmatch(key)
        if match:
            projection = match["projection"]
            wholes = ["gate_up_proj", projection] if projection in ("gate_proj", "up_proj") else [projection]
            owners = [f"{match['layer']}.experts", match["owner"]]
            suffix = "_bias" if match["kind"] == "bias" else ""
            return [f"{owner}.{whole}{suffix}" for owner in owners for whole in wholes], projection
    return [], ""


def has_known_order(skeleton: Any, name: str, key: str) -> bool:
    """Whether the rows of the tensor `key` can be placed in the parameter `name`.

    llmcompressor fuses a gate and an up projection end to end, even for a model that interleaves them.
    """
    return not (key.endswith(".experts.gate_up_proj.weight") and _is_interleaved(_owner(skeleton, name)))


def fuse(skeleton: Any, name: str, projections: Sequence[Sequence[Source]]) -> Source:
    """The parameter `name`, from the experts of its one projection, or of a gate and an up projection."""
    if len({len(experts) for experts in projections}) > 1:
        raise mismatch(skeleton, [name], "some of its parts are missing")
    interleaved = _is_interleaved(_owner(skeleton, name))
    if name.endswith("_bias"):
        return _fused_biases(skeleton, name, projections, interleaved)
    stacks = [stack([as_coded(expert) for expert in experts]) for experts in projections]
    return join(stacks, interleaved=interleaved)


def turn_as_needed(skeleton: Any, fused: Mapping[str, Coded]) -> dict[str, Coded]:
    """Of experts that can be read either way round, the way in which they have the model's shapes.

    One projection may be square, so all those of a layer decide together.
    """
    layers: dict[Any, dict[str, Coded]] = defaultdict(dict)
    for name, coded in fused.items():
        layers[_owner(skeleton, name)][name] = coded

    chosen: dict[str, Coded] = {}
    for module, as_stored in layers.items():
        turned = {name: coded.transposed or coded for name, coded in as_stored.items()}
        ways = [turned, as_stored] if _is_transposed(module) else [as_stored, turned]
        fitting = (way for way in ways if all(_fits(skeleton, *item) for item in way.items()))
        chosen |= next(fitting, as_stored)
    return chosen


def _fits(skeleton: Any, name: str, coded: Coded) -> bool:
    outputs, inputs = skeleton.get_parameter(name).shape[-2:]
    if _is_transposed(_owner(skeleton, name)):
        outputs, inputs = inputs, outputs
    try:
        return bool(coded.outline(inputs)[0].values.shape == (outputs, inputs))
    except DECODING_ERRORS:
        return False


def _fused_biases(
    skeleton: Any, name: str, projections: Sequence[Sequence[Source]], interleaved: bool
) -> Stored:
    biases = [[bias for bias in experts if isinstance(bias, Stored)] for experts in projections]
    shapes = {bias.shape for experts in biases for bias in experts}
    if len(shapes) != 1:
        raise mismatch(skeleton, [name])
    first = biases[0][0]
    if len(first.shape) != 1:  # They are fused already.
        return first

    def read() -> Tensor:
        halves = [torch.stack([bias.read() for bias in experts]) for experts in biases]  # [experts, outputs]
        return torch.stack(halves, dim=2 if interleaved else 1).flatten(1)

    return Stored((len(biases[0]), len(biases) * first.shape[0]), first.dtype, read)


def _owner(skeleton: Any, name: str) -> Any:
    return skeleton.get_submodule(name.rpartition(".")[0])


def _is_interleaved(module: Any) -> bool:
    """Whether the outputs of its gate and its up projection alternate, as gpt-oss's do."""
    return not getattr(module, "is_concatenated", True)


def _is_transposed(module: Any) -> bool:
    """Whether it holds [experts, inputs, outputs]. Llama 4's do, without saying so."""
    return bool(getattr(module, "is_transposed", True))
