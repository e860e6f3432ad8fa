"""Works out which of a checkpoint's tensors make each of a model's parameters, by transformers' own rules."""

import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn
from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    dot_natural_key,
    rename_source_key,
)

from runner.checkpoint.formats.coded import Coded, Source, as_coded, join, stack
from runner.checkpoint.storage.tensors import Stored
from runner.errors import ModelLoadError

# Quantising tools store each expert apart, also for models whose own checkpoints do not.
_EXPERTS = (("gate_up_proj", ("gate_proj", "up_proj")), ("down_proj", ("down_proj",)))


@dataclass(frozen=True, eq=False)
class Converted:
    """Plain tensors that transformers' loader will merge, split or transpose."""

    tensors: Mapping[str, Stored]


Supply = Source | Converted


def match_tensors(
    skeleton: Any, tensors: Mapping[str, Source], replacements: Mapping[str, Stored]
) -> dict[str, Supply]:
    """By parameter; tied ones go under the first of their names.

    Parameters of `skeleton` are untied where the files hold different values for them.
    """
    supplies = _supplies(skeleton, tensors)
    for names in tied_names(skeleton):
        if shared := next((supplies[name] for name in names if name in supplies), None):
            own = {name: replacements.get(name) or supplies.get(name, shared) for name in names}
            for name in names[1:]:
                supplies.pop(name, None)
                if not _equal(own[name], own[names[0]]):
                    supplies[name] = own[name]
                    owner, _, attribute = name.rpartition(".")
                    setattr(
                        skeleton.get_submodule(owner),
                        attribute,
                        nn.Parameter(skeleton.get_parameter(name).data),
                    )
            supplies[names[0]] = own[names[0]]
    later = {name for names in tied_names(skeleton) for name in names[1:]}
    return supplies | {name: tensor for name, tensor in replacements.items() if name not in later}


def require_whole(skeleton: Any, supplies: Mapping[str, Supply]) -> None:
    """transformers would fill what is missing with random numbers."""
    optional = skeleton._keys_to_ignore_on_load_missing or ()
    faulty = []
    for name, parameter in skeleton.named_parameters():
        supply = supplies.get(name)
        is_missing = supply is None and not any(re.search(pattern, name) for pattern in optional)
        if is_missing or (isinstance(supply, Stored) and not _fits(supply, parameter)):
            faulty.append(name)
    if faulty:
        raise mismatch(skeleton, faulty)


def mismatch(model: Any, names: Sequence[str], reason: str = "") -> ModelLoadError:
    what = (
        f"{names[0]}: {reason}"
        if reason
        else f"{len(names)} are missing or of another shape, such as {names[0]}"
    )
    source = model.config.name_or_path
    stated = "config.json" if not source.lower().endswith(".gguf") else "its header"
    return ModelLoadError(f"the weights in {source} do not match {stated}: {what}; download the model again")


def tied_names(model: Any) -> list[list[str]]:
    """The names of each parameter that has several."""
    names = defaultdict(list)
    for name, parameter in model.named_parameters(remove_duplicate=False):
        names[id(parameter)].append(name)
    return [group for group in names.values() if len(group) > 1]


def _supplies(skeleton: Any, tensors: Mapping[str, Source]) -> dict[str, Supply]:
    transforms = get_model_conversion_mapping(skeleton)
    renamings = [it for it in transforms if not isinstance(it, WeightConverter)]
    own = [it for it in transforms if isinstance(it, WeightConverter)]
    converters = own + [
        WeightConverter(
            [f"experts.*.{part}.weight" for part in parts], f"experts.{whole}", [MergeModulelist()]
        )
        for whole, parts in _EXPERTS
    ]
    by_pattern = {pattern: it for it in reversed(converters) for pattern in it.source_patterns}
    expected, prefix = skeleton.state_dict(), skeleton.base_model_prefix

    supplies: dict[str, Supply] = {}
    groups: dict[str, dict[str, dict[str, Source]]] = defaultdict(lambda: defaultdict(dict))
    for key in sorted(tensors, key=dot_natural_key):
        renamed, _ = rename_source_key(key, renamings, [])
        name, pattern = rename_source_key(renamed, [], converters, prefix, expected)
        if name not in expected:
            name, pattern = (renamed if renamed in expected else key), None
        if name in expected and pattern:
            groups[name][pattern][renamed] = tensors[key]
        elif name in expected:
            supplies[name] = tensors[key]

    for name, parts in groups.items():
        converter = by_pattern[next(iter(parts))]
        sources = {key: source for part in parts.values() for key, source in part.items()}
        plain = {key: source for key, source in sources.items() if isinstance(source, Stored)}
        if len(plain) == len(sources) and any(converter is it for it in own):
            targets = converter.target_patterns
            supplies |= dict.fromkeys((name.replace(targets[0], it) for it in targets), Converted(plain))
        else:
            supplies[name] = _assembled(skeleton, name, converter, parts)
    return supplies


def _assembled(skeleton: Any, name: str, converter: Any, parts: Mapping[str, Mapping[str, Source]]) -> Coded:
    """Do to quantised matrices what `converter` does to plain ones: stack experts, and join outputs."""
    for operation in converter.operations:
        if not (
            isinstance(operation, MergeModulelist | Concatenate) or getattr(operation, "check_dims", False)
        ):
            raise ModelLoadError(
                f"quantised weights cannot be rearranged into {name}; choose an unquantised copy"
            )
    if len({len(parts.get(pattern, ())) for pattern in converter.source_patterns}) > 1:
        raise mismatch(skeleton, [name], "some of its parts are missing")
    stacks = [
        stack([as_coded(it) for it in parts[pattern].values()]) for pattern in converter.source_patterns
    ]
    interleaved = not getattr(skeleton.get_submodule(name.rpartition(".")[0]), "is_concatenated", True)
    return stacks[0] if len(stacks) == 1 else join(stacks, interleaved=interleaved)


def _fits(stored: Stored, parameter: nn.Parameter) -> bool:
    is_code = stored.dtype.itemsize == 1 and parameter.is_floating_point()  # whose scales are missing
    return stored.shape == parameter.shape and not is_code


def _equal(one: Supply, other: Supply) -> bool:
    if one is other:
        return True
    if not (isinstance(one, Stored) and isinstance(other, Stored)) or one.shape != other.shape:
        return False
    pairs = zip(*(it.read().flatten().split(2**22) for it in (one, other)), strict=True)
    return all(torch.equal(first.float(), second.float()) for first, second in pairs)
