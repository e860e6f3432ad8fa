"""Compares Humming's products with those of the matrix that it is to replace."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from runner.kernels.capture import GraphRecorder
from runner.kernels.cuda.humming_matrix import HummingKernels, HummingMatrix
from runner.kernels.matrix import Matrix, Routes, RowMatrix
from runner.kernels.timing import mismatch

_TOLERANCE = 0.02  # bfloat16's rounding makes a third of this
_COMPARED_OUTPUTS = 256
_FEW_ROWS = 4
_TOP_K = 2


class _Case(NamedTuple):
    x: Tensor
    choices: Tensor | None

    def product(self, matrix: Matrix) -> Tensor:
        if self.choices is None:
            return matrix.multiply(self.x)
        return matrix.multiply_routed(self.x, Routes(self.choices, matrix.count))


@torch.inference_mode()
def kernels_fault(kernels: HummingKernels, source: RowMatrix) -> str | None:
    """Replay every kernel in a graph. That also loads them onto the card, so that no later launch has to."""
    matrix = HummingMatrix(kernels, source)
    fewest_rows = [1, *(rows + 1 for rows in kernels.row_counts[:-1])]
    cases = [_case(source, rows) for rows in fewest_rows]
    replayed: list[Tensor] = []

    def multiply() -> None:
        replayed[:] = [_some_outputs(matrix, cases)]

    replay = GraphRecorder(source.values.device)(multiply)
    replay()
    expected = _some_outputs(source, cases)
    # One by one, or a wrong kernel for one row would be lost among thousands of right rows.
    heights = [len(case.x) if case.choices is None else case.choices.numel() for case in cases]
    for rows, actual, right in zip(heights, replayed[0].split(heights), expected.split(heights), strict=True):
        fault = mismatch(actual.clone, right, _TOLERANCE)
        if fault:
            return f"for {rows} rows {fault}"
    return None


@torch.inference_mode()
def weights_fault(kernels: HummingKernels, source: RowMatrix) -> str | None:
    """Whether Humming's types can hold these very weights, those of every expert."""
    case = _case(source, max(_FEW_ROWS, source.count))
    return mismatch(lambda: case.product(HummingMatrix(kernels, source)), case.product(source), _TOLERANCE)


def _case(matrix: RowMatrix, rows: int) -> _Case:
    """With experts, `rows` counts pairs, which are dealt to the experts in turn."""
    device = matrix.values.device
    tokens = rows if matrix.count == 1 else -(-rows // _TOP_K)
    # Experts' checks take tens of thousands of rows, so a few are drawn and then repeated.
    drawn = torch.randn((min(tokens, 61), matrix.inputs), generator=torch.Generator().manual_seed(0))
    x = drawn.to(device, matrix.dtype)[torch.arange(tokens, device=device) % len(drawn)]
    if matrix.count == 1:
        return _Case(x, None)
    return _Case(x, torch.arange(tokens * _TOP_K, device=device).view(tokens, _TOP_K) % matrix.count)


def _some_outputs(matrix: Matrix, cases: Sequence[_Case]) -> Tensor:
    step = max(1, matrix.outputs // _COMPARED_OUTPUTS)
    return torch.cat([case.product(matrix)[:, ::step].contiguous() for case in cases])
