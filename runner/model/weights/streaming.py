"""Runs transformers' loader over a checkpoint, and packs each matrix as the loader hands it over.

Only one stored tensor, or one layer's experts, is ever in memory beside the model.
"""

import logging
import time
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.checkpoint.formats.coded import Coded, Source
from runner.checkpoint.formats.renaming import converts, is_converter
from runner.checkpoint.matching import Converted
from runner.checkpoint.vision import has_tower, keep_same_parts
from runner.kernels.matrix import Matrix
from runner.kernels.weights import Weights
from runner.model.resources import size_text
from runner.model.weights.packing import MatrixShape, Packing
from runner.model.weights.transformers_loader import UnreadTensor, from_pretrained

logger = logging.getLogger(__name__)

# From a parameter's name, its weights (one for each expert) and how to quantise them.
Pack = Callable[[str, list[Weights], str], Matrix]

_PROGRESS_SECONDS = 5.0


class WeightStream:
    """One loading of a model. A packed parameter is left a stub, and its matrix is put in `matrices`.

    Its public methods, but for `load`, are the loader's `LoadingHooks`.
    """

    def __init__(
        self, skeleton: Any, packing: Packing, homes: Mapping[str, torch.device], pack: Pack
    ) -> None:
        """`homes` has the device of each matrix."""
        self.matrices: dict[str, Matrix] = {}
        self._skeleton = skeleton
        self._packing = packing
        self._homes = homes
        self._pack = pack
        self._matrix_of = {name: name for name in packing.matrices}  # for each weight, and each bias
        self._matrix_of |= {plan.bias: name for name, plan in packing.matrices.items() if plan.bias}
        self._waiting: dict[str, Tensor | Coded] = {}  # a weight for its bias, or a bias for its weight
        self._failure: Exception | None = None
        self._progress = _Progress(0)

    def load(self, **settings: Any) -> tuple[Any, list[str]]:
        """As `from_pretrained`."""
        sources: dict[str, tuple[str, Source]] = {}  # by the loader's key: a parameter, and a tensor for it
        for name, supply in self._packing.supplies.items():
            parts = supply.tensors if isinstance(supply, Converted) else {name: supply}
            sources |= {key: (name, source) for key, source in parts.items()}
        self._progress = _Progress(sum(source.nbytes for _, source in sources.values()))
        state = {
            key: UnreadTensor(partial(self._read, name, source)) for key, (name, source) in sources.items()
        }
        try:
            return from_pretrained(self._skeleton, None, self, state_dict=state, **settings)
        except Exception as error:
            raise self._failure or error from None

    def prepare(self, model: Any) -> None:
        """Make the empty model like the skeleton, whose shapes may be those of one rank's shard."""
        if has_tower(model.config):
            keep_same_parts(model, self._skeleton)
        for name, _ in list(model.named_children()):
            if getattr(self._skeleton, name) is None:
                setattr(model, name, None)
        shapes = {name: it.shape for name, it in self._skeleton.named_parameters(remove_duplicate=False)}
        for name, parameter in model.named_parameters():
            if shapes.get(name, parameter.shape) != parameter.shape:
                parameter.data = parameter.new_empty(shapes[name])

    def needs(self, rule: Any) -> bool:
        """Tensors have been renamed already, and one that needs no converter must not meet one."""
        direct = (
            name for name, supply in self._packing.supplies.items() if not isinstance(supply, Converted)
        )
        return is_converter(rule) and not any(converts(rule, name) for name in direct)

    def takes(self, name: str) -> bool:
        return name in self._matrix_of

    def convert(self, tensors: Mapping[str, Any], **_: Any) -> dict[str, Any]:
        for_model = dict(tensors)
        try:
            for name, value in tensors.items():
                if self.takes(name):
                    self._receive(name, value[0] if isinstance(value, list) else value)
                if name in self._packing.matrices:
                    for_model[name] = self._stub(name)
        except Exception as error:
            # The loader would read all the rest, and then only say that something failed.
            self._failure = error
            raise
        return for_model

    def _read(self, name: str, source: Source, device: Any, dtype: torch.dtype | None) -> Tensor | Coded:
        if self._failure:
            raise self._failure
        self._progress.advance(source.nbytes)
        if name in self._packing.matrices:
            return source if isinstance(source, Coded) else source.read()
        if isinstance(source, Coded):
            return self._dequantised(name, source, device, dtype)
        return source.read().to(device, dtype, copy=True)

    def _dequantised(self, name: str, coded: Coded, device: Any, dtype: torch.dtype | None) -> Tensor:
        """For a module that is not packed, such as one that is kept on disk."""
        shape = MatrixShape.of(self._skeleton, name)
        dense = torch.stack(
            [weights.dense().to(device, dtype) for weights in coded.read(shape.inputs, device)]
        )
        if shape.is_transposed:
            dense = dense.mT
        return dense.reshape(self._skeleton.state_dict()[name].shape)

    def _stub(self, name: str) -> Tensor:
        """Not empty: accelerate tells tied tensors by their addresses."""
        return torch.zeros((1,) * self._skeleton.get_parameter(name).ndim)

    def _receive(self, name: str, value: Tensor | Coded) -> None:
        """Pack a matrix as soon as its weight and its bias have both been read."""
        if isinstance(value, Tensor) and value.shape != self._skeleton.get_parameter(name).shape:
            raise ValueError(f"{name} is not of the shape that the configuration gives")
        self._waiting[name] = value
        matrix = self._matrix_of[name]
        plan = self._packing.matrices[matrix]
        if matrix not in self._waiting or (plan.bias and plan.bias not in self._waiting):
            return
        stack = self._as_weights(matrix, self._waiting.pop(matrix), plan.shape)
        biases = self._waiting.pop(plan.bias) if plan.bias else None
        if isinstance(biases, Tensor):
            by_expert = zip(stack, biases.view(len(stack), -1), strict=True)
            stack = [replace(weights, bias=bias) for weights, bias in by_expert]
        self.matrices[matrix] = self._pack(matrix, stack, plan.quantization)

    def _as_weights(self, name: str, stored: Tensor | Coded, shape: MatrixShape) -> list[Weights]:
        if isinstance(stored, Coded):
            return list(stored.read(shape.inputs, self._homes[name]))
        if shape.is_transposed:
            stored = stored.mT
        return [Weights(values) for values in stored.view(shape.count, shape.outputs, shape.inputs)]


class _Progress:
    """Logs every few seconds how much has been read."""

    def __init__(self, total_bytes: int) -> None:
        self._total = total_bytes
        self._done = 0
        self._logged_at = time.monotonic()

    def advance(self, size: int) -> None:
        if time.monotonic() - self._logged_at >= _PROGRESS_SECONDS:
            self._logged_at = time.monotonic()
            logger.info(
                "Reading weights: %d%% of %s", 100 * self._done // self._total, size_text(self._total)
            )
        self._done += size
