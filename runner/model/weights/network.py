"""Makes the model in memory: weights on their devices, packed modules in place, an adapter applied."""

import shutil
import tempfile
import weakref
from collections.abc import Mapping
from contextlib import ExitStack
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, add_hook_to_module, remove_hook_from_module
from torch import nn

from runner.checkpoint.completeness import mismatch
from runner.checkpoint.contents import Checkpoint
from runner.checkpoint.pretrained import reading
from runner.errors import ModelLoadError
from runner.kernels.cpu.memory import release_freed
from runner.kernels.matrix import Matrix
from runner.kernels.weights import Weights
from runner.model.layers.experts import packed_experts
from runner.model.layers.optional_packages import keep_out_optional_packages
from runner.model.layers.packed import PackedEmbedding, PackedLinear
from runner.model.layers.packer import Packer
from runner.model.weights.lora import apply_adapter
from runner.model.weights.packing import Packing
from runner.model.weights.streaming import WeightStream
from runner.model.weights.transformers_loader import from_pretrained

DeviceMap = Mapping[str, int | str]

_CPU = torch.device("cpu")


def load_network(checkpoint: Checkpoint, packing: Packing, device_map: DeviceMap) -> Any:
    """Raises ModelLoadError."""
    skeleton, dtype = checkpoint.skeleton, packing.target.arithmetic
    settings: dict[str, Any] = {
        "dtype": dtype,
        "device_map": dict(device_map),
        "use_kernels": False,  # which would be fetched from the hub
        "ignore_mismatched_sizes": True,  # reported below, with the missing ones
    }
    if getattr(skeleton.config.get_text_config(), "attn_logit_softcapping", None):
        settings["attn_implementation"] = "eager"  # the default one leaves the cap out

    places = _Places(packing, device_map)
    with reading("weights", skeleton.config.name_or_path), ExitStack() as cleanup:
        if "disk" in device_map.values():
            settings["offload_folder"] = tempfile.mkdtemp(prefix="llm-runner-offload-")
            cleanup.callback(shutil.rmtree, settings["offload_folder"], ignore_errors=True)
        stream = WeightStream(skeleton, packing, places.homes, places.pack)
        if checkpoint.scheme.is_foreign:
            model, report = from_pretrained(skeleton, skeleton.config.name_or_path, **settings)
        else:
            model, report = stream.load(**settings)
        if absent := sorted({*report["missing_keys"], *(entry[0] for entry in report["mismatched_keys"])}):
            raise mismatch(skeleton, absent)
        places.install(model, skeleton, stream.matrices)
        if packing.adapter and not getattr(model, "_hf_peft_config_loaded", False):
            apply_adapter(
                packing.adapter, model, dtype, places.runs_on, merge=not checkpoint.scheme.is_foreign
            )
        weakref.finalize(model, cleanup.pop_all().close)

    if changed := [file.path for file in checkpoint.files if not file.is_in_place()]:
        raise ModelLoadError(f"{changed[0]} changed while it was being read; load the model again")
    keep_out_optional_packages(model)
    release_freed()
    return model.eval().requires_grad_(False)


def resident_bytes(model: Any) -> int:
    """The size of the weights as they are now held: packed, quantised, or tied."""
    sizes = {}
    for module in model.modules():
        others = [value for value in vars(module).values() if type(value) is torch.Tensor]
        for value in (*module.parameters(False), *module.buffers(False), *others):
            sizes[value.data_ptr() or id(value)] = value.nbytes
    return sum(sizes.values())


class _Places:
    """Does for packed modules what accelerate does for the rest of a device map."""

    def __init__(self, packing: Packing, device_map: DeviceMap) -> None:
        self._packing = packing
        self._map = {name: _device(place) for name, place in device_map.items()}
        self._main = min((it for it in self._map.values() if it != _CPU), key=str, default=_CPU)
        self._resident = Packer(packing.target.arithmetic, native=packing.target.native)
        self._offloaded = Packer(packing.target.arithmetic, native=False)
        self.homes: dict[str, torch.device] = {}  # A tied matrix stays on a GPU if any of its modules does.
        for path, names in packing.modules.items():
            for name in names:
                if self.homes.get(name, _CPU) == _CPU:
                    self.homes[name] = self._held_on(f"{path}.{name.rpartition('.')[2]}")

    def runs_on(self, module: str) -> torch.device:
        device = self._held_on(f"{module}.weight")
        return self._main if device == _CPU else device

    def pack(self, name: str, stack: list[Weights], quantization: str) -> Matrix:
        packer = self._offloaded if self._is_offloaded(name) else self._resident
        return packer.pack(stack, self.homes[name], quantization)

    def install(self, model: Any, skeleton: Any, matrices: Mapping[str, Matrix]) -> None:
        hooks = []
        for path, names in self._packing.modules.items():
            packed = self._packed(
                model.get_submodule(path), skeleton.get_submodule(path), [matrices[it] for it in names]
            )
            model.set_submodule(path, packed)
            if self._is_offloaded(names[0]):
                held = packed.state_dict()
                hook = AlignDevicesHook(
                    self._main, offload=True, weights_map=held, offload_buffers=True, place_submodules=True
                )
                hooks.append((packed, hook))
            elif path in self._map and len(set(self._map.values())) > 1:
                hooks.append((packed, AlignDevicesHook(self.homes[names[0]])))
        for packed, hook in hooks:  # Afterwards, since a hook takes away weights that may be shared.
            add_hook_to_module(packed, hook)

    def _packed(self, stub: Any, outline: nn.Module, matrices: list[Matrix]) -> nn.Module:
        vars(remove_hook_from_module(stub)).pop("forward", None)  # which accelerate leaves bound to `stub`
        if len(matrices) == 2:
            return packed_experts(stub, *matrices)
        if not isinstance(stub, nn.Embedding):
            return PackedLinear(matrices[0], stub.bias)
        scale = getattr(outline, "embed_scale", None)
        if isinstance(scale, torch.Tensor):
            scale = scale.to(self._packing.target.arithmetic)  # as Gemma rounds it
        return PackedEmbedding(matrices[0], None if scale is None else float(scale))

    def _is_offloaded(self, name: str) -> bool:
        return self.homes[name] == _CPU != self._main

    def _held_on(self, parameter: str) -> torch.device:
        owners = [key for key in self._map if not key or f"{parameter}.".startswith(f"{key}.")]
        return self._map[max(owners, key=len)] if owners else _CPU


def _device(place: int | str) -> torch.device:
    if isinstance(place, int):
        return torch.device("cuda", place)
    return _CPU if place == "disk" else torch.device(place)
