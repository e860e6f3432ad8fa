"""The GPUs that this worker may use, read through NVML so that torch is not needed."""

import contextlib
import os
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import pynvml


@dataclass(frozen=True, kw_only=True)
class Gpu:
    """A card or a MIG instance at one moment. Memory is in bytes and utilisation in percent."""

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
            cards = [pynvml.nvmlDeviceGetHandleByIndex(index) for index in range(pynvml.nvmlDeviceGetCount())]
            gpus = {_read(card, card): list(_instances(card)) for card in cards}
        finally:
            pynvml.nvmlShutdown()
    except pynvml.NVMLError:
        return []
    return select_visible(gpus, os.environ.get("CUDA_VISIBLE_DEVICES"))


def select_visible(gpus: Mapping[Gpu, list[Gpu]], visible: str | None) -> list[Gpu]:
    """Apply CUDA_VISIBLE_DEVICES, which NVML ignores, to cards and their MIG instances.

    As in CUDA, the list ends at its first bad entry, and a partitioned card stands for its first instance.
    """
    devices = [instances[0] if instances else card for card, instances in gpus.items()]
    if visible is None:
        return devices
    by_index = {str(index): device for index, device in enumerate(devices)}
    by_uuid = {card.id: device for card, device in zip(gpus, devices, strict=True)}
    for instances in gpus.values():
        by_uuid |= {instance.id: instance for instance in instances}
    chosen = []
    for entry in map(str.strip, visible.split(",")):
        if entry in by_index:
            chosen.append(by_index[entry])
            continue
        matches = [device for uuid, device in by_uuid.items() if uuid.startswith(entry)]
        if not entry or len(matches) != 1:
            break
        chosen.append(matches[0])
    return chosen


def _instances(card: Any) -> Iterator[Gpu]:
    with contextlib.suppress(pynvml.NVMLError):  # Most cards have no MIG mode to report.
        mode, _pending = pynvml.nvmlDeviceGetMigMode(card)
        if mode != pynvml.NVML_DEVICE_MIG_ENABLE:
            return
        for index in range(pynvml.nvmlDeviceGetMaxMigDeviceCount(card)):
            with contextlib.suppress(pynvml.NVMLError):  # no instance there, or another container's
                yield _read(pynvml.nvmlDeviceGetMigDeviceHandleByIndex(card, index), card)


def _read(handle: Any, card: Any) -> Gpu:
    major, minor = pynvml.nvmlDeviceGetCudaComputeCapability(card)
    figures = {"major": major, "minor": minor}
    # Cards with unified memory do not report the first pair, nor partitioned ones the second.
    with contextlib.suppress(pynvml.NVMLError):
        memory = pynvml.nvmlDeviceGetMemoryInfo(handle)
        figures |= {"memory_total": memory.total, "memory_free": memory.free}
    with contextlib.suppress(pynvml.NVMLError):
        rates = pynvml.nvmlDeviceGetUtilizationRates(handle)
        figures |= {"utilization_compute": rates.gpu, "utilization_memory": rates.memory}
    return Gpu(id=pynvml.nvmlDeviceGetUUID(handle), name=pynvml.nvmlDeviceGetName(handle), **figures)
