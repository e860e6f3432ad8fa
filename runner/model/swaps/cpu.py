"""The swaps for a model on the CPU."""

from functools import partial
from typing import Any

from runner.kernels.cpu.build import native_library
from runner.kernels.cpu.memory import release_freed
from runner.model.layers.packed import PackedModule
from runner.model.paged.cache import KVCache
from runner.model.swaps.decoder import fuse_layers
from runner.model.swaps.tuner import Tuner

PACKED, FUSED = "packed linear layers", "fused decoder layers"


def tune_for_cpu(model: Any, tuner: Tuner, cache: KVCache | None = None) -> None:
    """Given a `cache` for trials, it fuses the layers. Later steps must then run on the native kernels."""
    library = native_library()
    if library and any(isinstance(module, PackedModule) for module in model.modules()):
        tuner.kept.append(PACKED)  # as they were read
        if cache:
            tuner.attempt(FUSED, partial(fuse_layers, model, library, cache=cache))
        release_freed()
