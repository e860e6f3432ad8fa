"""Does for packed modules what accelerate does for the rest of a device map."""

from collections import defaultdict
from collections.abc import Collection, Mapping
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from torch import nn

from runner.kernels.matrix import Matrix
from runner.kernels.weights import Weights
from runner.model.layers.experts import packed_experts
from runner.model.layers.host_experts import PinnedRows, host_experts
from runner.model.layers.packed import PackedEmbedding, PackedLinear
from runner.model.layers.packer import Packer
from runner.model.weights.packing import Packing

DeviceMap = Mapping[str, int | str]

_CPU = torch.device("cpu")


class Places:
    """Where each packed matrix is held, and where its module runs.

    A matrix that is held on the CPU while the model runs on GPUs is offloaded: each call copies it over.
    But `host_experts`, which the map puts with their layers, are packed for the CPU's kernels.
    """

    def __init__(self, packing: Packing, device_map: DeviceMap, host_experts: Collection[str] = ()) -> None:
        self._packing = packing
        self._host_experts = host_experts
        self._host_matrices = {name for path in host_experts for name in packing.modules[path]}
        self._devices = {name: _device(place) for name, place in device_map.items()}
        gpus = [device for device in self._devices.values() if device != _CPU]
        self._main = min(gpus, key=str, default=_CPU)
        self._resident = Packer(packing.target.arithmetic, native=packing.target.native)
        self._offloaded = Packer(packing.target.arithmetic, native=False)
        self._for_cpu_kernels = Packer(torch.float32, native=True)
        self._pinned_rows: dict[torch.device, PinnedRows] = defaultdict(PinnedRows)
        self.homes = self._find_homes() | dict.fromkeys(self._host_matrices, _CPU)

    def runs_on(self, module: str) -> torch.device:
        device = self._mapped_device(f"{module}.weight")
        return self._main if device == _CPU else device

    def pack(self, name: str, stack: list[Weights], quantization: str) -> Matrix:
        if name in self._host_matrices:
            return self._for_cpu_kernels.pack([weights.to(_CPU) for weights in stack], _CPU, quantization)
        packer = self._offloaded if self._is_offloaded(name) else self._resident
        return packer.pack(stack, self.homes[name], quantization)

    def install(self, model: Any, skeleton: Any, matrices: Mapping[str, Matrix]) -> None:
        """Put packed modules in the place of the stubs that the loader has left."""
        hooks = []
        for path, names in self._packing.modules.items():
            stub, original = model.get_submodule(path), skeleton.get_submodule(path)
            own = [matrices[name] for name in names]
            remove_hook_from_module(stub)
            vars(stub).pop("forward", None)  # which accelerate leaves bound to `stub`
            if path in self._host_experts:
                model.set_submodule(path, self._in_host_memory(path, stub, own, model.config))
                continue
            packed = self._packed_module(stub, original, own)
            model.set_submodule(path, packed)
            hook = self._hook(path, packed, names[0])
            if hook:
                hooks.append((packed, hook))
        for packed, hook in hooks:  # Afterwards, since a hook takes away weights that may be shared.
            add_hook_to_module(packed, hook)

    def _find_homes(self) -> dict[str, torch.device]:
        """The device that holds each matrix. A tied one stays on a GPU if any of its modules does."""
        homes: dict[str, torch.device] = {}
        for path, names in self._packing.modules.items():
            for name in names:
                if homes.get(name, _CPU) == _CPU:
                    attribute = name.rpartition(".")[2]
                    homes[name] = self._mapped_device(f"{path}.{attribute}")
        return homes

    def _in_host_memory(self, path: str, stub: Any, matrices: list[Matrix], config: Any) -> nn.Module:
        up, down = matrices
        card = self.runs_on(path)
        return host_experts(stub, up, down, config.get_text_config(), card, self._pinned_rows[card])

    def _packed_module(self, stub: Any, original: nn.Module, matrices: list[Matrix]) -> nn.Module:
        if len(matrices) == 2:
            return packed_experts(stub, *matrices)
        if not isinstance(stub, nn.Embedding):
            return PackedLinear(matrices[0], stub.bias)
        scale = getattr(original, "embed_scale", None)
        if isinstance(scale, torch.Tensor):
            scale = scale.to(self._packing.target.arithmetic)  # as Gemma rounds it
        return PackedEmbedding(matrices[0], None if scale is None else float(scale))

    def _hook(self, path: str, packed: nn.Module, matrix_name: str) -> Any:
        """What brings the module's weights or its inputs to the device that it runs on, if anything must."""
        if self._is_offloaded(matrix_name):
            weights = packed.state_dict()
            return AlignDevicesHook(
                self._main, offload=True, weights_map=weights, offload_buffers=True, place_submodules=True
            )
        is_split = len(set(self._devices.values())) > 1
        if is_split and path in self._devices:
            return AlignDevicesHook(self.homes[matrix_name])
        return None

    def _is_offloaded(self, name: str) -> bool:
        return self.homes[name] == _CPU and self._main != _CPU

    def _mapped_device(self, parameter: str) -> torch.device:
        """That of the innermost entry of the device map that holds `parameter`."""
        owners = [key for key in self._devices if not key or f"{parameter}.".startswith(f"{key}.")]
        return self._devices[max(owners, key=len)] if owners else _CPU


def _device(place: int | str) -> torch.device:
    if isinstance(place, int):
        return torch.device("cuda", place)
    return _CPU if place == "disk" else torch.device(place)
