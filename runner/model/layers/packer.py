"""Turns weights into the matrices that a device multiplies, and says beforehand how large those will be."""

from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from importlib.util import find_spec
from typing import Any

import torch

from runner.kernels.cpu import quantise as native
from runner.kernels.cpu.abi import Library
from runner.kernels.cpu.build import native_library
from runner.kernels.cpu.matrix import PackedMatrix, PanelLayout, exact_products
from runner.kernels.cpu.memory import Arena
from runner.kernels.matrix import Matrix, Routes, RowMatrix
from runner.kernels.timing import Trial, mismatch, report
from runner.kernels.weights import Weights

Device = torch.device | str | int
_TOLERANCE = 0.05  # Rounding makes a fifth of this, and a fault about 1.
_CHECKED_OUTPUTS = 128


class Packer:
    """Packs one model's weights for arithmetic in `dtype`. Without `native`, torch alone multiplies them."""

    def __init__(self, dtype: torch.dtype, *, native: bool) -> None:
        self._dtype, self._native = dtype, native
        self._arena = Arena()
        self._trusted: dict[object, bool] = {}  # whether the CPU's kernels are right for each kind of matrix
        self._configs: dict[object, Any] = {}  # the cards' default kernel config for each shape

    def pack(self, stack: Sequence[Weights], device: Device, quantization: str = "none") -> Matrix:
        """One layer's weights, or those of each of its experts. The result keeps no reference to them."""
        device = torch.device("cuda", device) if isinstance(device, int) else torch.device(device)
        if len({(weights.kind, weights.outputs) for weights in stack}) > 1:
            raise ValueError("a layer's experts are stored in different ways")
        library = self._library(device)
        if library:
            quantised = [native.quantise(library, weights, quantization) for weights in stack]
            return self._for_cpu(library, quantised)
        suits_cublas = len(stack) == 1 and stack[0].scales is None and quantization == "none"
        if self._native and device.type == "cuda" and not suits_cublas and find_spec("triton"):
            from runner.kernels.cuda.matrix import TritonMatrix

            return TritonMatrix(stack, device, self._dtype, quantization).use_default(self._configs)
        return RowMatrix(stack, device, self._dtype, quantization)

    def size(self, stack: Sequence[Weights], device: Device, quantization: str = "none") -> int:
        """The bytes that `pack` would take, from shapes alone. The weights may be meta tensors.

        Humming holds the same codes, and mostly less for each group, so its size is near this one.
        """
        shapes = stack[0].to("meta")
        library = self._library(device)
        if library:
            layout = PanelLayout.of(library, [native.quantise(library, shapes, quantization)])
            return len(stack) * layout.size
        one = RowMatrix([shapes], torch.device("meta"), self._dtype, quantization)
        return len(stack) * sum(buffer.nbytes for buffer in one.buffers())

    def exact(self) -> AbstractContextManager[None]:
        """For a probe: on this thread, the CPU's quantised products leave their inputs unrounded."""
        library = self._library("cpu")
        return exact_products(library) if library else nullcontext()

    def _library(self, device: Device) -> Library | None:
        wanted = self._native and str(device) == "cpu" and self._dtype == torch.float32
        return native_library() if wanted else None

    def _for_cpu(self, library: Library, stack: Sequence[Weights]) -> Matrix:
        """The first matrix of each kind is checked. If it is wrong, torch multiplies all of that kind."""
        kind = (stack[0].kind, len(stack))
        if self._trusted.get(kind, True):
            matrix = PackedMatrix(library, stack, self._arena)
            if kind not in self._trusted:
                fault = _fault(matrix, stack[-1])
                name = f"native {matrix.format.name.lower()} products of {matrix.inputs} inputs"
                self._trusted[kind] = report(Trial(name, not fault, fault))
            if self._trusted[kind]:
                return matrix
        return RowMatrix(stack, torch.device("cpu"), self._dtype)


def _fault(matrix: Matrix, last: Weights) -> str | None:
    """Why its products differ from the reference; None if they agree. `last` is its last expert's weights."""
    x = torch.randn((7, matrix.inputs), generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    tail = last.take_outputs(slice(-_CHECKED_OUTPUTS, None))
    expected = x @ tail.dense().T
    if tail.bias is not None:
        expected += tail.bias.float()
    if not expected.isfinite().all():
        return None  # It is the weights that are damaged, as the probe will report.
    if matrix.count == 1:
        actual = matrix.multiply(x)
    else:
        choices = torch.full((len(x), 1), matrix.count - 1)
        actual = matrix.multiply_routed(x, Routes(choices, matrix.count))
    return mismatch(lambda: actual[:, -_CHECKED_OUTPUTS:], expected, _TOLERANCE)


def output_quantization(quantization: str) -> str:
    """How to pack the output layer, and an embedding tied to it, when the rest is quantised at load."""
    return "none" if quantization == "none" else "int8"
