"""What the CPU build refuses before any operator is reached: a bare index as a device, and pinning."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partialmethod, wraps
from typing import Any
from unittest.mock import patch

import torch
import torch.utils._device
from torch import Tensor

from dev.card.copies import Copies, is_pinned, pinned
from dev.card.machine import Machine
from dev.card.memory import block_of

_FACTORIES = (
    "arange", "as_tensor", "empty", "empty_like", "empty_strided", "eye", "full", "full_like", "linspace",
    "ones", "ones_like", "rand", "randint", "randn", "randperm", "tensor", "zeros", "zeros_like",
)  # fmt: skip
_TorchDevice = torch.device
_BARE_CUDA = ("cuda", torch.device("cuda"))


class _DeviceClass(type):
    """Stands for `torch.device`, which cannot be subclassed."""

    def __call__(cls, *args: Any, **kwargs: Any) -> torch.device:
        return _TorchDevice(*map(_named, args[:1]), *args[1:], **kwargs)

    def __instancecheck__(cls, value: object) -> bool:
        return isinstance(value, _TorchDevice)


@contextmanager
def cuda_arguments(machine: Machine, copies: Copies) -> Iterator[None]:
    def indexed(device: Any) -> Any:
        is_bare = type(device) in (str, _TorchDevice) and device in _BARE_CUDA
        return _named(machine.current.index if is_bare else device)

    def reading(method: Callable[[Tensor], Any]) -> Callable[[Tensor], Any]:
        def read(tensor: Tensor) -> Any:
            copies.check_readable(tensor)
            return method(tensor)

        return read

    methods: dict[str, Any] = {
        "to": _taking_indices(Tensor.to, indexed, place=1),
        "cuda": lambda tensor, device="cuda", **options: tensor.to(device, **options),
        "pin_memory": lambda tensor: tensor if is_pinned(tensor) else pinned(tensor.clone()),
        "is_pinned": is_pinned,
        "record_stream": lambda tensor, stream: setattr(block_of(tensor), "shared", True),
        "__deepcopy__": partialmethod(_deep_copy, Tensor.__deepcopy__),
        "tolist": reading(Tensor.tolist),
        "item": reading(Tensor.item),
    }
    functions: dict[str, Any] = {
        name: _pinning(_taking_indices(getattr(torch, name), indexed)) for name in _FACTORIES
    }
    torch.utils._device._device_constructors()  # It keeps the functions that it first finds.
    with (
        patch.multiple(torch, device=_DeviceClass("device", (), {"__module__": "torch"}), **functions),
        patch.multiple(Tensor, **methods),
        patch.object(torch._C._nn, "_parse_to", _taking_indices(torch._C._nn._parse_to, _named, place=0)),
    ):
        yield


def _deep_copy(tensor: Tensor, own: Callable[..., Tensor], memo: dict[int, Any]) -> Tensor:
    """torch's own would make a CUDA storage."""
    return tensor.clone() if tensor.is_cuda else own(tensor, memo)


def _named(device: Any) -> Any:
    return f"cuda:{device}" if type(device) is int else device


def _taking_indices(
    function: Callable[..., Any], name: Callable[[Any], Any], place: int | None = None
) -> Callable[..., Any]:
    @wraps(function)
    def call(*args: Any, **kwargs: Any) -> Any:
        if "device" in kwargs:
            kwargs["device"] = name(kwargs["device"])
        if place is not None and place < len(args):
            args = (*args[:place], name(args[place]), *args[place + 1 :])
        return function(*args, **kwargs)

    return call


def _pinning(factory: Callable[..., Tensor]) -> Callable[..., Tensor]:
    @wraps(factory)
    def make(*args: Any, pin_memory: bool = False, **kwargs: Any) -> Tensor:
        tensor = factory(*args, **kwargs)
        if pin_memory and not tensor.is_cpu:
            raise RuntimeError("Only dense CPU tensors can be pinned")
        return pinned(tensor) if pin_memory else tensor

    return make
