"""Modules that compute from a packed matrix, in place of a model's own."""

import functools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.utils._pytree import tree_map_only

from runner.kernels.cpu.matrix import PackedMatrix
from runner.kernels.matrix import Matrix


class _Unpacked(Tensor):
    """A lazy tensor: its dtype, device and shape cost nothing, and any other use unpacks the matrix."""

    unpack: Callable[[], Tensor]
    _FREE = tuple(getattr(Tensor, name).__get__ for name in ("dtype", "device", "shape"))

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in cls._FREE:
            args, kwargs = tree_map_only(cls, lambda it: it.unpack(), (args, kwargs))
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


class PackedEmbedding(PackedModule):
    def __init__(self, matrix: Matrix, scale: float | None = None) -> None:
        super().__init__(matrix)
        self.num_embeddings, self.embedding_dim = matrix.outputs, matrix.inputs
        self.embed_scale = scale

    def forward(self, ids: Tensor) -> Tensor:
        rows = self.matrix.rows(ids)
        return rows if self.embed_scale is None else rows.mul_(self.embed_scale)
