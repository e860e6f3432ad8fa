"""Moves small arrays to a device and back without waiting for the work that is queued on it."""

import time
from collections.abc import Iterable
from typing import Any

import torch
from torch import Tensor


def upload(values: Any, device: torch.device) -> Tensor:
    """A tensor, array or list on `device`. The caller may change `values` as soon as this returns."""
    tensor = torch.as_tensor(values)
    if device.type == "cuda" and tensor.is_cpu:
        # A copy from pageable memory may wait for the stream. torch reuses the pinned block only after it.
        return tensor.pin_memory().to(device, non_blocking=True)
    return tensor.to(device)


def overwrite(targets: Iterable[Tensor], values: Any) -> None:
    """`upload` into tensors that exist already, such as those that a graph reads."""
    source = torch.as_tensor(values)
    for target in targets:
        source = source.pin_memory() if target.is_cuda else source
        target.copy_(source, non_blocking=True)


def download(tensor: Tensor) -> Tensor:
    """A copy on the CPU that may be read once a `Mark` made after this call has been reached."""
    if not tensor.is_cuda:
        return tensor.cpu()
    return torch.empty(tensor.shape, dtype=tensor.dtype, pin_memory=True).copy_(tensor, non_blocking=True)


class Mark:
    """A point in a device's queue of work. The CPU has no queue, so there it is the present moment."""

    def __init__(self, device: torch.device) -> None:
        self._time = time.monotonic()
        self._event = None
        if device.type == "cuda":
            # Blocking, or the wait would spin on a core that the requests' threads could use.
            self._event = torch.cuda.Event(enable_timing=True, blocking=True)
            self._event.record(torch.cuda.current_stream(device))

    def wait(self) -> None:
        if self._event is not None:
            self._event.synchronize()

    def seconds_since(self, earlier: "Mark") -> float:
        """By the device's own clock. Both are on one device, and have been reached."""
        if self._event is None or earlier._event is None:
            return self._time - earlier._time
        return float(earlier._event.elapsed_time(self._event)) / 1000
