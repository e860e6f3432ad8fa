"""The GPUs that this worker may use, read through NVML so that torch is not needed."""

import contextlib
import os
from dataclasses import dataclass
from typing import Any

import pynvml


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """One card at one moment. Memory is in bytes and utilisation in percent."""

    id: str
    name: str
    memory_total: int = 0
    memory_free: int = 0
    major: int = 0
    minor: int = 0
    utilization_compute: int = 0
    utilization_memory: int = 0


def visible_gpus() -> list[Gpu]:
    """The cards in CUDA's order; none without a driver. Blocks for some milliseconds."""
    try:
        pynvml.nvmlInit()
        try:
            handles = map(pynvml.nvmlDeviceGetHandleByIndex, range(pynvml.nvmlDeviceGetCount()))
            gpus = [_read(handle) for handle in handles]
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return []
    return select_visible(gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))


def select_visible(gpus: list[Gpu], visible: str | None) -> list[Gpu]:
    """Apply CUDA_VISIBLE_DEVICES, which NVML ignores. As in CUDA, the list ends at its first bad entry."""
    if visible is None:
        return gpus
    chosen = []
    for entry in map(str.strip, visible.split(",")):
        matches = [g for i, g in enumerate(gpus) if entry == str(i) or (entry and g.id.startswith(entry))]
        if len(matches) != 1:
            break
        chosen += matches
    return chosen


def _read(handle: Any) -> Gpu:
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(handle)
    figures = {"major": major, "minor": minor}
    # Cards with unified memory do not report the first pair, nor partitioned ones the second.
    with contextlib.suppress(pynvml.NVMLError):
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        figures |= {"memory_total": memory.total, "memory_free": memory.free}
    with contextlib.suppress(pynvml.NVMLError):
        rates = pynvml.nvmlDeviceGetUtilizationRates(handle)
        figures |= {"utilization_compute": rates.gpu, "utilization_memory": rates.memory}
    return Gpu(id=pynvml.nvmlDeviceGetUUID(handle), name=pynvml.nvmlDeviceGetName(handle), **figures)
