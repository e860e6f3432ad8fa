"""A checkpoint's tensors: described by their files' headers, and read one at a time."""

import contextlib
import json
import math
import mmap
from collections.abc import Callable, Iterable
from dataclasses import dataclass
from functools import partial
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from runner.checkpoint.storage.files import damaged

_POPULATE_READ = 22  # Linux's advice to map every page now, which Python has no name for
_DTYPES = {
    "F64": torch.float64,
    "F32": torch.float32,
    "F16": torch.float16,
    "BF16": torch.bfloat16,
    "F8_E4M3": torch.float8_e4m3fn,
    "F8_E5M2": torch.float8_e5m2,
    "F8_E8M0": torch.float8_e8m0fnu,
    "I64": torch.int64,
    "I32": torch.int32,
    "I16": torch.int16,
    "I8": torch.int8,
    "BOOL": torch.bool,
}


@dataclass(frozen=True, eq=False)
class Stored:
    """A tensor that is still in its file."""

    shape: tuple[int, ...]
    dtype: torch.dtype
    read: Callable[[], Tensor]  # The result may be mapped from the file: copy whatever is to be kept.

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def open_tensors(files: Iterable[Path]) -> dict[str, Stored]:
    """Raises ModelLoadError if a file is cut short."""
    tensors: dict[str, Stored] = {}
    for path in files:
        try:
            tensors |= _open_safetensors(path) if path.suffix == ".safetensors" else _open_pickle(path)
        except Exception as error:
            raise damaged(path, error) from error
    return tensors


def stored_at(path: Path, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Stored:
    return Stored(shape, dtype, partial(_map, path, offset, shape, dtype))


def _map(path: Path, offset: int, shape: tuple[int, ...], dtype: torch.dtype) -> Tensor:
    """Each tensor is mapped alone, so that its pages stop counting as ours as soon as it is freed."""
    size = math.prod(shape) * dtype.itemsize
    if not size:
        return torch.empty(shape, dtype=dtype)
    start = offset % mmap.ALLOCATIONGRANULARITY
    with path.open("rb") as file:
        region = mmap.mmap(file.fileno(), start + size, offset=offset - start, access=mmap.ACCESS_COPY)
    with contextlib.suppress(OSError):
        region.madvise(_POPULATE_READ)
    octets = torch.frombuffer(region, dtype=torch.uint8, offset=start)
    if offset % dtype.itemsize:  # torch cannot view bytes that are not aligned
        octets = octets.clone()
    return octets.view(dtype).view(shape)


def _open_safetensors(path: Path) -> dict[str, Stored]:
    # The library checks the header against the file, but does not tell where a tensor lies.
    with safe_open(path, framework="pt", backend="pread"), path.open("rb") as file:
        header_bytes = int.from_bytes(file.read(8), "little")
        header = json.loads(file.read(header_bytes))
        data_start = file.tell()
    header.pop("__metadata__", None)
    tensors = {}
    for name, entry in header.items():
        dtype = _DTYPES.get(entry["dtype"], torch.uint8)
        tensors[name] = stored_at(path, data_start + entry["data_offsets"][0], tuple(entry["shape"]), dtype)
    return tensors


def _open_pickle(path: Path) -> dict[str, Stored]:
    with path.open("rb") as file:
        can_map = file.read(2) == b"PK"  # torch's oldest format is not a zip file
    state = torch.load(path, map_location="cpu", weights_only=True, mmap=can_map)
    return {
        name: Stored(tuple(tensor.shape), tensor.dtype, tensor.detach)
        for name, tensor in state.items()
        if isinstance(tensor, Tensor)
    }
