"""Puts off a recurrent layer's small operations, so that a fused kernel can do them or do without them."""

from collections.abc import Callable
from typing import Any, NamedTuple, TypeGuard

import torch
from torch import Tensor
from torch.nn.functional import softplus

from runner.model.layers.lazy_tensor import LazyTensor, map_tensors, plain

_SHAPE_QUERIES = (Tensor.shape.__get__, Tensor.size)  # type: ignore[attr-defined]
_VIEWS = (Tensor.view, Tensor.split, torch.split)
# Each operation that is put off, by the functions that stand for it.
_UNARY: dict[Any, Callable[..., Tensor]] = {
    Tensor.float: Tensor.float,
    Tensor.exp: torch.exp,
    torch.exp: torch.exp,
    Tensor.neg: torch.neg,
    Tensor.sigmoid: torch.sigmoid,
    torch.sigmoid: torch.sigmoid,
    softplus: softplus,
}
_BINARY: dict[Any, Callable[..., Tensor]] = {Tensor.add: torch.add, Tensor.mul: torch.mul}


class Operation(NamedTuple):
    function: Callable[..., Tensor]
    operands: tuple[Tensor, ...] = ()  # each has one value for each entry of the last dimension


class Lazy(LazyTensor):
    """Stands for `source`, reshaped to this tensor's shape, after its elementwise `operations`."""

    source: Tensor
    operations: tuple[Operation, ...]
    shaped: Tensor  # has the shape, and perhaps no data
    results: dict[tuple[Operation, ...], Tensor] | None  # of a constant source's operations so far

    @classmethod
    def of(
        cls, source: Tensor, operations: tuple[Operation, ...] = (), shaped: Tensor | None = None
    ) -> "Lazy":
        shaped = source if shaped is None else shaped
        lazy: Lazy = shaped.as_subclass(cls)
        lazy.source, lazy.operations, lazy.shaped, lazy.results = source, operations, shaped, None
        return lazy

    @classmethod
    def constant(cls, source: Tensor) -> "Lazy":
        """What is computed from this alone is launched once, in the first step, and then kept."""
        lazy = cls.of(source)
        lazy.results = {}
        return lazy

    def then(self, operation: Operation) -> "Lazy":
        lazy = Lazy.of(self.source, (*self.operations, operation), self.shaped)
        lazy.results = None if operation.operands else self.results
        return lazy

    def computed(self) -> Tensor:
        results = {} if self.results is None else self.results
        if self.operations not in results:
            result = self.source.reshape(self.shaped.shape)
            for function, operands in self.operations:
                result = function(result, *map(plain, operands))
            results[self.operations] = result
        self.source = results[self.operations]
        if self.operations:
            self.operations, self.results = (), None
        return self.source

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        result = _put_off(func, args, kwargs or {})
        if result is not None:
            return result
        result = super().__torch_function__(func, types, args, kwargs)
        return map_tensors(Tensor, cls.of, result) if func in _VIEWS else result


def is_lazy(tensor: Tensor, *functions: Callable[..., Tensor]) -> TypeGuard[Lazy]:
    """Whether exactly these operations are still to be done to it."""
    return isinstance(tensor, Lazy) and tuple(each.function for each in tensor.operations) == functions


def _put_off(func: Any, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Any:
    """The call's result, if it needs no launch yet; otherwise None."""
    if func is torch.cat and args and len(args[0]) == 1 and "out" not in kwargs:
        return plain(args[0][0])
    if not args or not isinstance(args[0], Lazy):
        return None
    x, *others = args
    if func in _SHAPE_QUERIES:
        return func(x.shaped, *others, **kwargs)
    if func is torch.tensor_split and kwargs == {"dim": 1} and others == [[x.shape[1]]]:  # at its very end
        nothing = x.shaped[:, :0]
        return x, Lazy.of(nothing, x.operations)
    if kwargs:
        return None
    if func is Tensor.reshape and not x.operations:
        without_data = x.source.as_strided(x.shape, [0] * len(x.shape))
        return Lazy.of(x.source, shaped=without_data.reshape(*others))
    if func in _UNARY and not others:
        return x.then(Operation(_UNARY[func]))
    if func in _BINARY and len(others) == 1 and isinstance(others[0], Tensor):
        for wide, row in ((x, others[0]), (others[0], x)):
            if isinstance(wide, Lazy) and row.shape == wide.shape[-1:]:
                return wide.then(Operation(_BINARY[func], (row,)))
    return None
