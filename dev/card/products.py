"""Stand-ins for the products of packed matrices."""

from typing import Any

import torch
from torch import Tensor

from dev.card.experts import experts_of_pairs
from dev.card.stand_ins import stands_in
from runner.kernels.codes import unpack
from runner.kernels.weights import Weights


@stands_in
def dequantise_rows(out: Tensor, ids: Tensor | None, first: int, count: int, **matrix: Any) -> None:
    out.copy_(_dense(slice(first, first + count) if ids is None else ids, matrix))


@stands_in
def multiply_rows(x: Tensor, out: Tensor, count: int, outputs: int, experts: int, **rest: Any) -> None:
    choices = torch.zeros(count) if rest["choices"] is None else rest["choices"].flatten()
    if rest["pairs"] is not None:
        blocks = rest["pairs"], rest["block_experts"], rest["padded_count"]
        choices = experts_of_pairs(*blocks, rest["ROWS"], count)
    x = x.view(-1, rest["inputs"]).repeat_interleave(rest["repeats"], 0)
    out = out.view(count, -1)
    out[choices == experts] = 0
    for expert in range(experts):
        rows = slice(expert * outputs, (expert + 1) * outputs)
        bias = 0 if rest["bias"] is None else rest["bias"][rows]
        out[choices == expert] = (x[choices == expert].float() @ _dense(rows, rest).T + bias).to(out.dtype)


def _dense(rows: slice | Tensor, matrix: dict[str, Any]) -> Tensor:
    names = ("values", "high", "factors", "scales", "offsets")
    values, high, factors, scales, offsets = (_take(matrix[name], rows) for name in names)
    if scales is not None:
        values = unpack(values, high, matrix["BITS"], matrix["inputs"], is_fp8=matrix["IS_FP8"])
    dense = Weights(values, None, scales, offsets, matrix["BITS"], matrix["group"], matrix["levels"]).dense()
    return dense if factors is None else dense * factors[:, None]


def _take(buffer: Tensor | None, rows: slice | Tensor) -> Any:
    return None if buffer is None else buffer[rows]


@stands_in
def _grouped_mm(x: Tensor, weights: Tensor, ends: Tensor, *_: Any, **__: Any) -> Tensor:
    """Rows after the last end are left unwritten."""
    *parts, rest = x.tensor_split(ends.tolist())
    unwritten = x.new_full((len(rest), weights.shape[2]), torch.nan)
    return torch.cat([*(part @ matrix for part, matrix in zip(parts, weights, strict=True)), unwritten])
