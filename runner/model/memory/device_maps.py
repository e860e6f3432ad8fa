"""Reads and describes a device map, which has accelerate's form: the innermost entry for a module holds."""

from collections import defaultdict
from collections.abc import Mapping, Sequence

import torch

from runner.model.memory.budgets import Device, device_name
from runner.model.memory.footprint import Footprint

DeviceMap = Mapping[str, Device]


def device_of(device_map: DeviceMap, module: str) -> Device:
    """Where a module is held. One that is spread over devices counts as being on the first of them."""
    enclosing = module
    while enclosing and enclosing not in device_map:
        enclosing = enclosing.rpartition(".")[0]
    if enclosing in device_map:
        return device_map[enclosing]
    inner = (key for key in device_map if key.startswith(f"{module}."))
    return device_map[next(inner, next(iter(device_map)))]


def gpu_of(device: Device) -> int | None:
    """None for host memory and the disk."""
    if isinstance(device, int):
        return device
    if not device.startswith("cuda"):
        return None
    return torch.device(device).index or 0


def describe_map(device_map: DeviceMap, footprint: Footprint) -> dict[str, str]:
    """Each device's share, such as "embed_tokens, layers 0-15"."""
    shares: dict[str, list[str]] = defaultdict(list)

    def add_parts(parts: Mapping[str, int]) -> None:
        for name, size in parts.items():
            if size:
                shares[device_name(device_of(device_map, name))].append(name.rpartition(".")[2])

    layers: dict[str, list[int]] = defaultdict(list)
    experts: dict[str, list[int]] = defaultdict(list)  # of layers that are elsewhere
    for index, layer in enumerate(footprint.layers):
        device = device_of(device_map, layer.name)
        layers[device_name(device)].append(index)
        for other in {device_of(device_map, name) for name in layer.experts} - {device}:
            experts[device_name(other)].append(index)

    add_parts(footprint.first)
    for name, indices in layers.items():
        shares[name].append(_describe_layers(indices))
    for name, indices in experts.items():
        shares[name].append(f"the experts of {_describe_layers(indices)}")
    add_parts(footprint.last)
    return {device: ", ".join(names) for device, names in shares.items()}


def _describe_layers(indices: Sequence[int]) -> str:
    """Such as "layer 3" or "layers 0-7, 9"."""
    starts = [index for index in indices if index - 1 not in indices]
    ends = [index for index in indices if index + 1 not in indices]
    runs = [str(start) if start == end else f"{start}-{end}" for start, end in zip(starts, ends, strict=True)]
    noun = "layer" if len(indices) == 1 else "layers"
    return f"{noun} {', '.join(runs)}"
