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

# Of a GPU's free memory. The second is taken only where the first would send layers to the CPU.
USUAL_SHARE, TIGHT_SHARE = 0.85, 0.97
_CPU_SHARE = 0.9


def memory_budgets(
    options: LoadOptions, share: float = USUAL_SHARE, reserved: Budgets | None = None
) -> dict[Device, int]:
    """For each GPU that may be used, and the CPU. `share` applies where the operator has set nothing."""
    gpus = list(range(torch.cuda.device_count())) if torch.cuda.is_available() else []
    limits = options.max_memory or {}
    if isinstance(limits, int):
        limits = dict.fromkeys(gpus, limits) if gpus else {"cpu": limits}
    if absent := [device for device in limits if device != "cpu" and device not in gpus]:
        logger.warning("MAX_MEMORY names devices that are not here: %s", ", ".join(map(str, absent)))
    if options.device_map:
        named = {str(device).removeprefix("cuda:") for device in options.device_map.values()}
        gpus = [gpu for gpu in gpus if str(gpu) in named or (gpu == 0 and "cuda" in named)]
    elif limits:
        gpus = [gpu for gpu in gpus if limits.get(gpu)]

    budgets: dict[Device, int] = {}
    for gpu in gpus:
        free = torch.cuda.mem_get_info(gpu)[0]
        budgets[gpu] = min(limits.get(gpu, int(free * (options.gpu_memory_utilization or share))), free)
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
