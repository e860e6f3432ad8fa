"""The bytes that weights, cache and steps may take on each device."""

import logging
from collections.abc import Mapping

import torch

from runner.errors import ModelLoadError
from runner.model.resources import free_memory, size_text
from runner.options import LoadOptions

logger = logging.getLogger(__name__)

Device = int | str  # a GPU's index, "cpu" or "disk"
Budgets = Mapping[Device, int]

USUAL_SHARE = 0.85  # of a GPU's free memory
TIGHT_SHARE = 0.97  # taken only where the usual share would cut the context or leave weights in host memory
_CPU_SHARE = 0.9


def memory_budgets(
    options: LoadOptions, share: float = USUAL_SHARE, reserved: Budgets | None = None
) -> dict[Device, int]:
    """For each GPU that may be used, and the CPU. `share` applies where the operator has set nothing."""
    visible = list(range(torch.cuda.device_count())) if torch.cuda.is_available() else []
    limits = _limits(options, visible)
    share = options.gpu_memory_utilization or share

    budgets: dict[Device, int] = {}
    for gpu in _allowed_gpus(options, visible, limits):
        free, _ = torch.cuda.mem_get_info(gpu)
        budgets[gpu] = min(limits.get(gpu, int(free * share)), free)
    free = free_memory()
    budgets["cpu"] = min(limits.get("cpu", int(free * _CPU_SHARE)), free)

    for device, size in (reserved or {}).items():
        if size >= budgets[device]:
            raise ModelLoadError(
                f"the draft model needs {size_text(size)}, and {describe_budgets({device: budgets[device]})} "
                "is all there is; use a smaller one, or lower MAX_MODEL_LEN and MAX_NUM_SEQS"
            )
        budgets[device] -= size
    return budgets


def gpus_of(budgets: Budgets) -> list[int]:
    return [device for device in budgets if isinstance(device, int)]


def describe_budgets(budgets: Budgets) -> str:
    return ", ".join(f"{size_text(size)} on {device_name(device)}" for device, size in budgets.items())


def device_name(device: Device) -> str:
    return f"cuda:{device}" if isinstance(device, int) else str(device)


def _limits(options: LoadOptions, visible: list[int]) -> Budgets:
    """MAX_MEMORY by device. A lone number holds for each GPU, or for the CPU if there is none."""
    limits = options.max_memory or {}
    if isinstance(limits, int):
        return dict.fromkeys(visible, limits) if visible else {"cpu": limits}
    absent = [str(device) for device in limits if device != "cpu" and device not in visible]
    if absent:
        logger.warning("MAX_MEMORY names devices that are not here: %s", ", ".join(absent))
    return limits


def _allowed_gpus(options: LoadOptions, visible: list[int], limits: Budgets) -> list[int]:
    if options.device_map:
        named = {device_name(device) for device in options.device_map.values()}
        if "cuda" in named:
            named.add("cuda:0")
        return [gpu for gpu in visible if device_name(gpu) in named or str(gpu) in named]
    if limits:
        return [gpu for gpu in visible if limits.get(gpu)]
    return visible
