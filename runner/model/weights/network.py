"""Makes the model in memory: weights on their devices, packed modules in place, an adapter applied."""

import shutil
import tempfile
import weakref
from collections.abc import Collection
from contextlib import ExitStack
from typing import Any

import torch

from runner.checkpoint.completeness import mismatch
from runner.checkpoint.contents import Checkpoint
from runner.checkpoint.pretrained import reading
from runner.errors import ModelLoadError
from runner.kernels.cpu.memory import release_freed
from runner.model.layers.optional_packages import keep_out_optional_packages
from runner.model.weights.lora import apply_adapter
from runner.model.weights.packing import Packing
from runner.model.weights.places import DeviceMap, Places
from runner.model.weights.streaming import WeightStream
from runner.model.weights.transformers_loader import from_pretrained, has_loaded_adapter


def load_network(
    checkpoint: Checkpoint, packing: Packing, device_map: DeviceMap, host_experts: Collection[str] = ()
) -> Any:
    """`host_experts` are held in host memory, wherever the map puts their layers. Raises ModelLoadError."""
    skeleton = checkpoint.skeleton
    places = Places(packing, device_map, host_experts)
    with reading("weights", skeleton.config.name_or_path), ExitStack() as cleanup:
        settings = _loader_settings(skeleton, packing.target.arithmetic, device_map, cleanup)
        stream = WeightStream(skeleton, packing, places.homes, places.pack)
        if checkpoint.scheme.is_foreign:
            model, faulty = from_pretrained(skeleton, skeleton.config.name_or_path, **settings)
        else:
            model, faulty = stream.load(**settings)
        if faulty:
            raise mismatch(skeleton, faulty)
        places.install(model, skeleton, stream.matrices)
        if packing.adapter and not has_loaded_adapter(model):
            can_merge = not checkpoint.scheme.is_foreign
            apply_adapter(packing.adapter, model, packing.target.arithmetic, places.runs_on, merge=can_merge)
        weakref.finalize(model, cleanup.pop_all().close)  # Offloaded files last as long as the model.

    for file in checkpoint.files:
        if not file.is_in_place():
            raise ModelLoadError(f"{file.path} changed while it was being read; load the model again")
    keep_out_optional_packages(model)
    release_freed()
    return model.eval().requires_grad_(False)


def resident_bytes(model: Any) -> int:
    """The size of the weights as they are now held: packed, quantised, or tied."""
    sizes = {}  # by address, so that shared memory counts once
    for module in model.modules():
        attributes = [value for value in vars(module).values() if type(value) is torch.Tensor]
        for tensor in (*module.parameters(recurse=False), *module.buffers(recurse=False), *attributes):
            sizes[tensor.data_ptr() or id(tensor)] = tensor.nbytes
    return sum(sizes.values())


def _loader_settings(
    skeleton: Any, dtype: torch.dtype, device_map: DeviceMap, cleanup: ExitStack
) -> dict[str, Any]:
    settings: dict[str, Any] = {"dtype": dtype, "device_map": dict(device_map)}
    if getattr(skeleton.config.get_text_config(), "attn_logit_softcapping", None):
        settings["attn_implementation"] = "eager"  # the default one leaves the cap out
    if "disk" in device_map.values():
        settings["offload_folder"] = tempfile.mkdtemp(prefix="llm-runner-offload-")
        cleanup.callback(shutil.rmtree, settings["offload_folder"], ignore_errors=True)
    return settings
