"""transformers' rules for turning a checkpoint's tensors into a model's parameters.

A rule is a renaming, or a converter that merges, splits or transposes tensors. They are not part of
transformers' public interface, so only this module imports them.
"""

from collections.abc import Iterable, Sequence
from dataclasses import dataclass
from typing import Any

from transformers.conversion_mapping import get_model_conversion_mapping
from transformers.core_model_loading import (
    Concatenate,
    MergeModulelist,
    WeightConverter,
    dot_natural_key,
    rename_source_key,
)


@dataclass(frozen=True)
class Destination:
    """Where a stored tensor goes."""

    name: str  # of the parameter
    key: str  # the tensor's name after the renamings, as the converters know it
    converter: Any = None
    pattern: str = ""  # which of the converter's sources it is


class Rules:
    """Given a `model`, names also gain or lose the prefix of its base model, as it needs."""

    def __init__(self, rules: Sequence[Any], model: Any = None) -> None:
        self._renamings = [rule for rule in rules if not is_converter(rule)]
        self._converters = [rule for rule in rules if is_converter(rule)]
        self._prefix = None if model is None else model.base_model_prefix
        self._names = None if model is None else model.state_dict()

    @classmethod
    def of(cls, model: Any) -> "Rules":
        return cls(get_model_conversion_mapping(model), model)

    def destination(self, key: str) -> Destination:
        """Its name may be one that the model does not have."""
        renamed, _ = rename_source_key(key, self._renamings, [])
        name, pattern = rename_source_key(renamed, [], self._converters, self._prefix, self._names)
        if self._names is not None and name not in self._names:  # Perhaps a rule should not have applied.
            keeps_name = key in self._names and renamed not in self._names
            return Destination(key if keeps_name else renamed, renamed)
        if pattern is None:
            return Destination(name, renamed)
        converter = next(it for it in self._converters if pattern in it.source_patterns)
        return Destination(name, renamed, converter, pattern)


def is_converter(rule: Any) -> bool:
    return isinstance(rule, WeightConverter)


def converts(converter: Any, key: str) -> bool:
    return converter.rename_source_key(key)[1] is not None


def only_stacks_and_joins(converter: Any) -> bool:
    """A transposition that depends on the stored shape counts as nothing, since readers try both ways."""
    return all(
        isinstance(operation, MergeModulelist | Concatenate) or getattr(operation, "check_dims", False)
        for operation in converter.operations
    )


def in_natural_order(keys: Iterable[str]) -> list[str]:
    """So that expert 2 comes before expert 10."""
    return sorted(keys, key=dot_natural_key)
