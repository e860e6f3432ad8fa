"""Modules that compute from a packed matrix, in place of a model's own."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from runner.kernels.cpu.matrix import PackedMatrix
from runner.kernels.matrix import Matrix, Routes
from runner.model.layers.lazy_tensor import map_tensors


class _Unpacked(Tensor):
    """A lazy tensor: its dtype, device and shape cost nothing, and any other use unpacks the matrix."""

    unpack: Callable[[], Tensor]
    _FREE = tuple(getattr(Tensor, name).__get__ for name in ("dtype", "device", "shape"))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in cls._FREE:
            args, kwargs = map_tensors(cls, lambda it: it.unpack(), (args, kwargs))
        with torch._C.DisableTorchFunctionSubclass():
            return func(*args, **kwargs or {})


class PackedModule(nn.Module):
    """Holds a matrix in the model's tree of modules."""

    def __init__(self, matrix: Matrix) -> None:
        super().__init__()
        self.matrix = matrix
        if isinstance(matrix, PackedMatrix):
            # A buffer, so that the model's size counts it; bytes, so that no change of dtype touches it.
            self.panels = nn.Buffer(matrix.memory, persistent=False)

    @functools.cached_property
    def weight(self) -> Tensor:
        """For a model that looks at a layer's weights. Only computing with them makes a second copy."""
        first_row = self._first_rows(1)
        lazy = first_row.expand(self.matrix.outputs, -1).as_subclass(_Unpacked)
        lazy.unpack = lambda: self._copy
        return lazy

    @functools.cached_property
    def _copy(self) -> Tensor:
        return self.unpack()

    @property
    def is_read_as_weights(self) -> bool:
        """Whether the model has computed with `weight`, as latent attention does in place of a call."""
        return "_copy" in vars(self)

    def unpack(self) -> Tensor:
        return self._first_rows(self.matrix.outputs)

    def _first_rows(self, count: int) -> Tensor:
        device = next(self.buffers()).device
        return self.matrix.rows(torch.arange(count, device=device))

    def extra_repr(self) -> str:
        return f"{self.matrix.outputs} x {self.matrix.inputs}"


class PackedLinear(PackedModule):
    def __init__(self, matrix: Matrix, bias: Tensor | None = None) -> None:
        super().__init__(matrix)
        self.out_features, self.in_features = matrix.outputs, matrix.inputs
        self.bias = bias

    def forward(self, x: Tensor) -> Tensor:
        return self.matrix.multiply(x)


class MergedPart(nn.Module):
    """One layer's outputs within a merged product, as a `Matrix`. Only `merged` holds the weights."""

    count = 1

    def __init__(self, merged: PackedLinear, start: int, outputs: int) -> None:
        super().__init__()
        self.merged = merged
        self.start = start
        self.outputs, self.inputs = outputs, merged.in_features

    def multiply(self, x: Tensor) -> Tensor:
        return self.merged.matrix.multiply(x).narrow(-1, self.start, self.outputs)

    def multiply_routed(self, x: Tensor, routes: Routes) -> Tensor:
        return self.merged.matrix.multiply_routed(x, routes).narrow(-1, self.start, self.outputs)

    def rows(self, ids: Tensor) -> Tensor:
        return self.merged.matrix.rows(self.start + ids)


class PackedEmbedding(PackedModule):
    def __init__(self, matrix: Matrix, scale: float | None = None) -> None:
        super().__init__(matrix)
        self.num_embeddings, self.embedding_dim = matrix.outputs, matrix.inputs
        self.embed_scale = scale

    def forward(self, ids: Tensor) -> Tensor:
        rows = self.matrix.rows(ids)
        return rows if self.embed_scale is None else rows.mul_(self.embed_scale)
