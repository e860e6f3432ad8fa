"""Gives one module another forward, or its own with other functions under the global names that it calls.

Assigning to the globals themselves would change every other model of that class in the process.
"""

import inspect
from collections.abc import Mapping
from contextlib import ExitStack
from types import CellType, FunctionType
from typing import Any

from torch import nn


def shadow(owner: object, name: str, value: Any, undo: ExitStack) -> None:
    """Set an attribute of this one object until `undo` is closed."""
    own = vars(owner)
    if name in own:
        undo.callback(own.__setitem__, name, own[name])
    else:
        undo.callback(own.pop, name)
    own[name] = value


def own_forward(module: nn.Module) -> Any:
    return getattr(module, _forward_name(module))


def replace_forward(module: nn.Module, forward: Any, undo: ExitStack) -> None:
    shadow(module, _forward_name(module), forward, undo)


def _forward_name(module: nn.Module) -> str:
    """accelerate's hook takes the name, and calls the module's own by another."""
    return "_old_forward" if hasattr(module, "_old_forward") else "forward"


def names_reached(function: Any) -> set[str]:
    """The names that `function` uses, itself or through other functions of its file."""
    scope = inspect.unwrap(function).__globals__
    reached: set[str] = set()
    queue = [function]
    while queue:
        new = set(inspect.unwrap(queue.pop()).__code__.co_names) - reached
        reached |= new
        queue += filter(None, (_local_function(scope, name) for name in new))
    return reached


def functions_reached(function: Any) -> dict[str, FunctionType]:
    """The functions of its own file among `names_reached`, with their decorators."""
    scope = inspect.unwrap(function).__globals__
    found = {name: _local_function(scope, name) for name in names_reached(function)}
    return {name: local for name, local in found.items() if local is not None}


def rebound(function: Any, replacements: Mapping[str, Any]) -> Any:
    """A copy of `function` that sees `replacements`, as do the functions of its file that it calls."""
    own = inspect.unwrap(function).__globals__
    scope = dict(own)
    for name in names_reached(function):
        if name in replacements:
            scope[name] = replacements[name]
        elif called := _local_function(own, name):
            scope[name] = _copy(called, scope)
    return _copy(function, scope)


def _local_function(scope: dict[str, Any], name: str) -> Any:
    """The function of that name, if its file defines it."""
    value = scope.get(name)
    # With the `kernels` package, transformers wraps a function that may be swapped in a module.
    cells = (type(value).forward.__closure__ or ()) if isinstance(value, nn.Module) else ()
    for candidate in (value, *(cell.cell_contents for cell in cells)):
        if not isinstance(candidate, FunctionType):
            continue
        if getattr(inspect.unwrap(candidate), "__globals__", None) is scope:
            return candidate
    return None


def _copy(function: Any, scope: dict[str, Any]) -> Any:
    """With `scope` as its globals. A decorator keeps its own, and wraps the copy in place of the original."""
    closure = function.__closure__
    inner = getattr(function, "__wrapped__", None)
    inner_copy = None if inner is None else _copy(inner, scope)
    if inner is not None:
        cells = (CellType(inner_copy) if _holds(cell, inner) else cell for cell in closure or ())
        closure, scope = tuple(cells), function.__globals__
    copy = FunctionType(function.__code__, scope, function.__name__, function.__defaults__, closure)
    copy.__kwdefaults__ = function.__kwdefaults__
    if inner is not None:
        vars(copy)["__wrapped__"] = inner_copy  # so that the copy can be rebound in its turn
    return copy


def _holds(cell: CellType, value: Any) -> bool:
    try:
        return cell.cell_contents is value
    except ValueError:  # an empty cell
        return False
