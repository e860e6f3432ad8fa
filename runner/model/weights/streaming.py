"""Runs transformers' loader over a checkpoint, and packs each matrix as the loader hands it over.

Only one stored tensor, or one layer's experts, is ever in memory beside the model.
"""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor
from transformers.quantizers import HfQuantizer, register_quantization_config, register_quantizer
from transformers.utils.quantization_config import QuantizationConfigMixin

from runner.checkpoint.formats.coded import Coded, Source
from runner.checkpoint.formats.renaming import converts, is_converter
from runner.checkpoint.matching import Converted
from runner.checkpoint.vision import drop_towers
from runner.kernels.matrix import Matrix
from runner.kernels.weights import Weights
from runner.model.resources import size_text
from runner.model.weights.packing import MatrixShape, Packing
from runner.model.weights.transformers_loader import from_pretrained

logger = logging.getLogger(__name__)

# From a parameter's name, its weights (one for each expert) and how to quantise them.
Pack = Callable[[str, list[Weights], str], Matrix]

_METHOD = "llm_runner"
_PROGRESS_SECONDS = 5.0


class WeightStream:
    """One loading of a model. A packed parameter is left a stub, and its matrix is put in `matrices`."""

    def __init__(
        self, skeleton: Any, packing: Packing, homes: Mapping[str, torch.device], pack: Pack
    ) -> None:
        """`homes` has the device of each matrix."""
        self.matrices: dict[str, Matrix] = {}
        self._skeleton, self._packing, self._homes, self._pack = skeleton, packing, homes, pack
        # Each packed parameter, and the matrix that it goes into.
        self._owners = {
            part: name for name, plan in packing.matrices.items() for part in (name, plan.bias) if part
        }
        self._arrived: dict[str, Tensor | Coded] = {}
        self._failure: Exception | None = None
        self._total = self._done = 0
        self._reported = time.monotonic()

    def load(self, **settings: Any) -> Any:
        """`from_pretrained`'s result. `settings` are its arguments."""
        sources: dict[str, tuple[str, Source]] = {}
        for name, supply in self._packing.supplies.items():
            parts = supply.tensors if isinstance(supply, Converted) else {name: supply}
            sources |= {key: (name, source) for key, source in parts.items()}
        self._total = sum(source.nbytes for _, source in sources.values())
        state = {key: _Unread(partial(self._read, *it)) for key, it in sources.items()}
        try:
            return from_pretrained(
                self._skeleton, None, state_dict=state, quantization_config=_Settings(self), **settings
            )
        except Exception as error:
            raise self._failure or error from None

    def reshape(self, model: Any) -> None:
        """Give the empty model the skeleton's shapes, which may be those of one rank's share."""
        shapes = {name: it.shape for name, it in self._skeleton.named_parameters(remove_duplicate=False)}
        for name, parameter in model.named_parameters():
            if shapes.get(name, parameter.shape) != parameter.shape:
                parameter.data = parameter.new_empty(shapes[name])

    def takes(self, name: str) -> bool:
        return name in self._owners

    def needs(self, transform: Any) -> bool:
        """Names have been changed already, and a tensor that needs no converter must not meet one."""
        direct = (name for name, it in self._packing.supplies.items() if not isinstance(it, Converted))
        return is_converter(transform) and not any(converts(transform, name) for name in direct)

    def convert(self, tensors: Mapping[str, Any], **_: Any) -> dict[str, Any]:
        """The loader's last operation on a parameter that `takes` has claimed."""
        left = dict(tensors)
        try:
            for name in filter(self.takes, tensors):
                self._receive(name, tensors[name][0] if isinstance(tensors[name], list) else tensors[name])
                if name in self._packing.matrices:
                    # Not empty: accelerate tells tied tensors by their addresses.
                    left[name] = torch.zeros((1,) * self._skeleton.get_parameter(name).ndim)
        except Exception as error:
            self._failure = (
                error  # The loader would read all the rest, and then only say that something failed.
            )
            raise
        return left

    def _read(self, name: str, source: Source, device: Any, dtype: torch.dtype | None) -> Tensor | Coded:
        if self._failure:
            raise self._failure
        self._count(source.nbytes)
        if name in self._packing.matrices:
            return source if isinstance(source, Coded) else source.read()
        if not isinstance(source, Coded):
            return source.read().to(device, dtype, copy=True)
        shape = MatrixShape.of(self._skeleton, name)
        dense = torch.stack(
            [weights.dense().to(device, dtype) for weights in source.read(shape.inputs, device)]
        )
        return (dense.mT if shape.is_transposed else dense).reshape(self._skeleton.state_dict()[name].shape)

    def _receive(self, name: str, value: Tensor | Coded) -> None:
        """The one place where what is stored becomes a module's weights."""
        if isinstance(value, Tensor) and value.shape != self._skeleton.get_parameter(name).shape:
            raise ValueError(f"{name} is not of the shape that the configuration gives")
        self._arrived[name] = value
        name = self._owners[name]
        plan = self._packing.matrices[name]
        if name not in self._arrived or (plan.bias and plan.bias not in self._arrived):
            return
        stored, shape = self._arrived.pop(name), plan.shape
        if isinstance(stored, Coded):
            stack = list(stored.read(shape.inputs, self._homes[name]))
        else:
            stored = stored.mT if shape.is_transposed else stored
            stack = [Weights(values) for values in stored.view(shape.count, shape.outputs, shape.inputs)]
        if plan.bias and isinstance(biases := self._arrived.pop(plan.bias), Tensor):
            stack = [
                replace(it, bias=bias) for it, bias in zip(stack, biases.view(len(stack), -1), strict=True)
            ]
        self.matrices[name] = self._pack(name, stack, plan.quantization)

    def _count(self, size: int) -> None:
        if time.monotonic() - self._reported >= _PROGRESS_SECONDS:
            self._reported = time.monotonic()
            logger.info(
                "Reading weights: %d%% of %s", 100 * self._done // self._total, size_text(self._total)
            )
        self._done += size


@dataclass(frozen=True)
class _Unread:
    """The loader takes `value[...].to(device=..., dtype=...)` only when a parameter's turn has come."""

    to: Callable[..., Tensor | Coded]

    def __getitem__(self, index: object) -> "_Unread":
        return self


@register_quantization_config(_METHOD)
class _Settings(QuantizationConfigMixin):  # type: ignore[misc]
    def __init__(self, stream: WeightStream) -> None:
        self.quant_method, self.stream = _METHOD, stream


@register_quantizer(_METHOD)
class _Quantizer(HfQuantizer):  # type: ignore[misc]
    """transformers' seam for changing weights as they load. With one, it reads a tensor at a time."""

    is_trainable = False

    def __init__(self, quantization_config: _Settings, **settings: Any) -> None:
        super().__init__(quantization_config, **settings)
        self._stream = quantization_config.stream
        del quantization_config.stream  # or it would be copied with the model's configuration

    def _process_model_before_weight_loading(self, model: Any, **_: Any) -> None:
        drop_towers(model)
        self._stream.reshape(model)

    def update_weight_conversions(self, weight_conversions: list[Any], *_: Any) -> list[Any]:
        return list(filter(self._stream.needs, weight_conversions))

    def param_needs_quantization(self, model: Any, param_name: str, **_: Any) -> bool:
        return self._stream.takes(param_name)

    def get_quantize_ops(self) -> WeightStream:
        return self._stream

    def _process_model_after_weight_loading(self, model: Any, **_: Any) -> None:
        self.remove_quantization_config(model)

    def is_serializable(self) -> bool:
        return False
