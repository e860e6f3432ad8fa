"""Tensors whose work is put off, so that a fused kernel further on can do it."""

from collections.abc import Callable
from typing import Any

from torch import Tensor
from torch.utils._pytree import tree_map_only


class LazyTensor(Tensor):
    """A model's own forward takes it for the finished tensor.

    Any use that a subclass does not note launches the work there and then. So the result is the same
    whatever a model does with it.
    """

    def computed(self) -> Tensor:
        """Launch the work now. The result may then be changed in place, so nothing stays put off."""
        raise NotImplementedError

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        args, kwargs = map_tensors(LazyTensor, plain, (args, kwargs or {}))
        return func(*args, **kwargs)


def plain(tensor: Tensor) -> Tensor:
    return tensor.computed() if isinstance(tensor, LazyTensor) else tensor


def map_tensors(kind: type[Tensor], function: Callable[[Any], Tensor], nested: Any) -> Any:
    """Apply `function` to each tensor of that kind, however deep in tuples, lists and dicts."""
    return tree_map_only(kind, function, nested)
