"""Watches one forward pass, to learn which module's output reaches which other's input."""

from collections import Counter
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from torch.overrides import TorchFunctionMode

ADDITIONS = (torch.add, Tensor.add, Tensor.__add__)
MULTIPLICATIONS = (torch.mul, Tensor.mul, Tensor.__mul__)


class Call(NamedTuple):
    module: nn.Module
    args: tuple[Any, ...]
    kwargs: dict[str, Any]
    result: Any

    @property
    def input(self) -> Any:
        """The module's only argument, if it has just one."""
        return self.args[0] if len(self.args) == 1 and not self.kwargs else None

    @property
    def output(self) -> Any:
        """Its first result."""
        return self.result[0] if type(self.result) is tuple and self.result else self.result


class Sum(NamedTuple):
    terms: tuple[Tensor, Tensor]
    total: Tensor


@dataclass(frozen=True)
class Dataflow:
    """Tensors are told apart by identity. Modules that ran more than once are left out."""

    calls: list[Call]  # in the order in which they returned
    sums: list[Sum]
    products: list[tuple[Tensor, Tensor]]  # the factors of each elementwise one


class _Arithmetic(TorchFunctionMode):
    def __init__(self) -> None:
        self.sums: list[Sum] = []
        self.products: list[tuple[Tensor, Tensor]] = []

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = func(*args, **(kwargs or {}))
        is_of_tensors = not kwargs and all(isinstance(term, Tensor) for term in args)
        if func in ADDITIONS and is_of_tensors:
            self.sums.append(Sum(args, result))
        if func in MULTIPLICATIONS and is_of_tensors:
            self.products.append(args)
        return result


def watch(model: nn.Module, step: Callable[[], object]) -> Dataflow:
    calls: list[Call] = []

    def record(module: nn.Module, args: tuple[Any, ...], kwargs: dict[str, Any], result: Any) -> None:
        calls.append(Call(module, args, kwargs, result))

    with ExitStack() as hooks, _Arithmetic() as arithmetic:
        for module in model.modules():
            hooks.enter_context(module.register_forward_hook(record, with_kwargs=True))
        step()
    counts = Counter(call.module for call in calls)
    single_calls = [call for call in calls if counts[call.module] == 1]
    return Dataflow(single_calls, arithmetic.sums, arithmetic.products)
