"""Works out which of a checkpoint's tensors make each of a model's parameters."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from runner.checkpoint.completeness import require_complete
from runner.checkpoint.experts import fuse, fused_names, has_known_order, turn_as_needed
from runner.checkpoint.formats.coded import Coded, Source
from runner.checkpoint.formats.renaming import Destination, Rules, in_natural_order, only_stacks_and_joins
from runner.checkpoint.storage.tensors import Stored
from runner.errors import ModelLoadError

_COMPARED_VALUES = 2**22  # at a time


@dataclass(frozen=True, eq=False)
class Converted:
    """Plain tensors that transformers' loader will merge, split or transpose."""

    tensors: Mapping[str, Stored]


Supply = Source | Converted  # what one parameter is made from


def match_tensors(
    skeleton: Any, tensors: Mapping[str, Source], replacements: Mapping[str, Stored]
) -> dict[str, Supply]:
    """By parameter; tied ones go under the first of their names. `replacements` are an adapter's own.

    Parameters of `skeleton` are untied where the files hold different values for them.
    Raises ModelLoadError unless the tensors make the whole model.
    """
    supplies, unmatched = _match_by_rules(skeleton, tensors)
    experts, unused = _match_experts(skeleton, unmatched)
    supplies = experts | supplies
    fused = {name: it for name, it in supplies.items() if isinstance(it, Coded) and it.transposed}
    supplies |= turn_as_needed(skeleton, fused)

    for names in _tied_names(skeleton):
        _settle_tie(skeleton, names, supplies, replacements)
    aliases = {name for names in _tied_names(skeleton) for name in names[1:]}
    supplies |= {name: tensor for name, tensor in replacements.items() if name not in aliases}
    require_complete(skeleton, supplies, unused)
    return supplies


def _match_by_rules(
    skeleton: Any, tensors: Mapping[str, Source]
) -> tuple[dict[str, Supply], dict[str, Source]]:
    """What transformers' own rules can place, and the tensors that they cannot."""
    rules, expected = Rules.of(skeleton), skeleton.state_dict()
    supplies: dict[str, Supply] = {}
    unmatched: dict[str, Source] = {}
    to_convert: dict[str, list[tuple[Destination, Source]]] = defaultdict(list)
    for key in in_natural_order(tensors):
        destination = rules.destination(key)
        if destination.name not in expected:
            unmatched[destination.key] = tensors[key]
        elif destination.converter:
            to_convert[destination.name].append((destination, tensors[key]))
        else:
            supplies[destination.name] = tensors[key]
    for name, parts in to_convert.items():
        supplies |= _convert(skeleton, name, parts)
    return supplies, unmatched


def _convert(skeleton: Any, name: str, parts: Sequence[tuple[Destination, Source]]) -> dict[str, Supply]:
    """Plain tensors are left to the converter. For quantised ones, we do what it would."""
    converter = parts[0][0].converter
    plain = {destination.key: source for destination, source in parts if isinstance(source, Stored)}
    if len(plain) == len(parts):
        results = converter.target_patterns  # several, if it splits a tensor
        names = [name.replace(results[0], result) for result in results]
        return dict.fromkeys(names, Converted(plain))
    if not only_stacks_and_joins(converter):
        raise ModelLoadError(
            f"quantised weights cannot be rearranged into {name}; choose an unquantised copy"
        )
    projections = [
        [source for destination, source in parts if destination.pattern == pattern]
        for pattern in converter.source_patterns
    ]
    return {name: fuse(skeleton, name, projections)}


def _match_experts(skeleton: Any, tensors: Mapping[str, Source]) -> tuple[dict[str, Supply], list[str]]:
    """The experts among `tensors`, fused, and the names of the other tensors."""
    rules, expected = Rules([], skeleton), skeleton.state_dict()
    found: dict[str, dict[str, list[Source]]] = defaultdict(lambda: defaultdict(list))
    others = []
    for key, source in tensors.items():
        candidates, projection = fused_names(key)
        names = [rules.destination(candidate).name for candidate in candidates]
        name = next((name for name in names if name in expected), None)
        if name and has_known_order(skeleton, name, key):
            found[name][projection].append(source)
        else:
            others.append(key)
    supplies: dict[str, Supply] = {}
    for name, projections in found.items():
        gate_first = [projections[projection] for projection in sorted(projections)]
        supplies[name] = fuse(skeleton, name, gate_first)
    return supplies, others


def _tied_names(model: Any) -> list[list[str]]:
    """The names of each parameter that has several."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    return [group for group in names.values() if len(group) > 1]


def _settle_tie(
    skeleton: Any, names: Sequence[str], supplies: dict[str, Supply], replacements: Mapping[str, Stored]
) -> None:
    """Leave one supply for a parameter with several `names`, and untie any name whose values differ."""
    shared = next((supplies[name] for name in names if name in supplies), None)
    if shared is None:
        return
    own = {name: replacements.get(name) or supplies.get(name, shared) for name in names}
    first, *others = names
    supplies[first] = own[first]
    for name in others:
        if _equal(own[name], own[first]):
            supplies.pop(name, None)
        else:
            supplies[name] = own[name]
            _untie(skeleton, name)


def _untie(skeleton: Any, name: str) -> None:
    owner, _, attribute = name.rpartition(".")
    setattr(skeleton.get_submodule(owner), attribute, nn.Parameter(skeleton.get_parameter(name).data))


def _equal(one: Supply, other: Supply) -> bool:
    if one is other:
        return True
    if not (isinstance(one, Stored) and isinstance(other, Stored)) or one.shape != other.shape:
        return False
    these, those = (stored.read().flatten().split(_COMPARED_VALUES) for stored in (one, other))
    return all(torch.equal(this.float(), that.float()) for this, that in zip(these, those, strict=True))
