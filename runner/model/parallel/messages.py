"""Turns what one rank tells another into bytes, and back.

The ranks' ports have no authentication, so a message may hold only data: built-in values, tensors, arrays
and this library's own records. torch's object collectives would unpickle anything.
"""

import io
import pickle
import sys
from dataclasses import is_dataclass
from typing import Any

import numpy as np
import safetensors.torch
import torch
from torch import Tensor


def dumps(message: object) -> bytes:
    """Raises TypeError for anything that `loads` would refuse. Tensors arrive on the CPU."""
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(message)
    return file.getvalue()


def loads(data: bytes) -> Any:
    return _Unpickler(io.BytesIO(data)).load()


class _Pickler(pickle.Pickler):
    def reducer_override(self, value: Any) -> Any:
        """pickle asks this about everything but built-in values."""
        if isinstance(value, Tensor):
            return _read_tensor, (_tensor_bytes(value),)
        if isinstance(value, np.ndarray | np.generic):
            return _read_array, (_tensor_bytes(torch.from_numpy(np.array(value))),)
        if _may_be_called(value) or _may_be_called(type(value)):
            return NotImplemented  # pickle's own way
        raise TypeError(f"a {type(value).__name__} cannot be sent to another rank")


class _Unpickler(pickle.Unpickler):
    def find_class(self, module: str, name: str) -> Any:
        found = getattr(sys.modules.get(module), name, None)
        if not _may_be_called(found):
            raise pickle.UnpicklingError(f"a rank's message names {module}.{name}")
        return found


def _may_be_called(value: object) -> bool:
    if value is _read_tensor or value is _read_array:
        return True
    if not isinstance(value, type) or not value.__module__.startswith("runner."):
        return False
    return is_dataclass(value) or issubclass(value, tuple)


def _tensor_bytes(tensor: Tensor) -> bytes:
    return safetensors.torch.save({"": tensor.cpu().contiguous()})


def _read_tensor(data: bytes) -> Tensor:
    return safetensors.torch.load(data)[""]


def _read_array(data: bytes) -> Any:
    return _read_tensor(data).numpy()[()]  # The index turns an array of no dimensions into a number.
