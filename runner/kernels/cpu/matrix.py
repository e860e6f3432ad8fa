"""Weights packed into panels for the native kernels, plain ones as narrowly as loses nothing."""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from enum import IntEnum

import torch
from torch import Tensor

from runner.kernels.cpu import abi
from runner.kernels.cpu.memory import Arena
from runner.kernels.matrix import Routes, narrow_scales
from runner.kernels.weights import Weights

_SLICE_ROWS = 1024  # Compare this many at a time, so that temporary copies stay small.
_SPAN = 64  # the most inputs that are rounded together


class Format(IntEnum):
    FLOAT32 = 0
    BFLOAT16 = 1
    FLOAT16 = 2
    CODES2 = 3
    CODES3 = 4
    CODES4 = 5
    CODES5 = 6
    CODES6 = 7
    CODES8 = 8
    TABLE4 = 9


_PLAIN = {Format.BFLOAT16: torch.bfloat16, Format.FLOAT16: torch.float16, Format.FLOAT32: torch.float32}
_CODE_BITS = {
    Format.CODES2: 2,
    Format.CODES3: 3,
    Format.CODES4: 4,
    Format.CODES5: 5,
    Format.CODES6: 6,
    Format.CODES8: 8,
    Format.TABLE4: 4,
}


@dataclass(frozen=True)
class PanelLayout:
    """Where the parts of one matrix lie. It needs only the weights' shapes."""

    format: Format
    panel_bytes: int
    parts: dict[str, slice]  # of its bytes, by their names in `abi.MatrixStruct`
    size: int
    group: int = 0
    span: int = 0

    @staticmethod
    def of(library: abi.Library, stack: Sequence[Weights]) -> "PanelLayout":
        weights, panel = stack[0], 2 * library.lanes
        form, group, span = _format(stack), 0, 0
        if form in _PLAIN:
            panel_bytes = panel * weights.inputs * _PLAIN[form].itemsize
        else:
            span = _SPAN // 2 if weights.bits == 6 else _SPAN  # whose sums must fit 16 bits
            span = math.gcd(span, weights.group) if weights.group < weights.inputs else span
            depth, group = (size + -size % span for size in (weights.inputs, weights.group))
            header = (1 + (weights.offsets is not None)) * torch.float16.itemsize
            panel_bytes = panel * (-(-depth // group) * header + depth * _CODE_BITS[form] // 8)
        rows = weights.outputs + -weights.outputs % (2 * panel)  # whole strips
        sizes = {
            "panels": -(-weights.outputs // panel) * panel_bytes,
            "bias": 4 * rows * (weights.bias is not None),
            "factors": 4 * rows * (form not in _PLAIN),
            "order": 4 * weights.inputs * (weights.order is not None),
            "levels": 4 * 16 * (form is Format.TABLE4),
            "table": 16 * (form is Format.TABLE4),
        }
        parts, end = {}, 0
        for name, size in sizes.items():
            if size:
                parts[name], end = slice(end, end + size), end + size + -size % 64
        return PanelLayout(form, panel_bytes, parts, end, group, span)


class PackedMatrix:
    """Takes and gives float32. With codes, it rounds each row of inputs to bytes and multiplies integers."""

    def __init__(self, library: abi.Library, stack: Sequence[Weights], arena: Arena) -> None:
        self.library, self.count = library, len(stack)
        self.outputs, self.inputs = stack[0].values.shape
        layout = PanelLayout.of(library, stack)
        self.format = layout.format
        self.memory = arena.take(self.count * layout.size)
        places = zip(stack, self.memory.split(layout.size), strict=True)
        self.stack = (abi.MatrixStruct * self.count)(*(_pack(library, *place, layout) for place in places))
        self.native: abi.MatrixStruct = self.stack[0]

    def multiply(self, x: Tensor) -> Tensor:
        x = self._checked(x)
        out = x.new_empty((*x.shape[:-1], self.outputs))
        rows = x.numel() // self.inputs
        self.library.run_linear(self.native, abi.address(x), rows, out.data_ptr(), torch.get_num_threads())
        return out

    def multiply_routed(self, x: Tensor, routes: Routes) -> Tensor:
        x, choices = self._checked(x), routes.choices.long().contiguous()
        if x.ndim != 2 or len(x) not in (len(choices), choices.numel()):
            raise ValueError(f"rows of shape {tuple(x.shape)} for choices of shape {tuple(choices.shape)}")
        out = x.new_empty((choices.numel(), self.outputs))
        arguments = (abi.address(x), len(x), abi.address(choices, torch.int64), len(out), out.data_ptr())
        self.library.run_routed(self.stack, self.count, *arguments, torch.get_num_threads())
        return out

    def rows(self, ids: Tensor) -> Tensor:
        ids, count = ids.long().contiguous(), self.count * self.outputs
        if outside := [row for row in ids.view(-1).tolist() if not 0 <= row < count]:
            raise IndexError(f"row {outside[0]} is outside a matrix of {count} rows")
        out = torch.empty((*ids.shape, self.inputs), dtype=torch.float32)
        self.library.read_rows(self.stack, abi.address(ids, torch.int64), ids.numel(), out.data_ptr())
        return out

    def _checked(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.inputs:
            raise ValueError(f"the matrix takes rows of {self.inputs} values, not {x.shape[-1]}")
        return x.contiguous()


@contextmanager
def exact_products(library: abi.Library) -> Iterator[None]:
    """On this thread, widen the codes and leave the inputs unrounded.

    It is slow, and for checks: rounding turns the last bit of an input into a percent of the result.
    """
    before = library.set_exact(True)
    try:
        yield
    finally:
        library.set_exact(before)


def _format(stack: Sequence[Weights]) -> Format:
    first = stack[0]
    if first.levels is not None:
        return Format.TABLE4
    if first.scales is not None:
        return next(form for form, bits in _CODE_BITS.items() if first.bits <= bits)
    return next(form for form, dtype in _PLAIN.items() if all(_fits(it.values, dtype) for it in stack))


def _fits(values: Tensor, dtype: torch.dtype) -> bool:
    if dtype in (values.dtype, torch.float32):
        return True
    if values.is_meta or values.itemsize == 2:
        return False
    return all(part.to(dtype).to(part.dtype).equal(part) for part in values.split(_SLICE_ROWS))


def _pack(library: abi.Library, weights: Weights, memory: Tensor, layout: PanelLayout) -> abi.MatrixStruct:
    addresses = {name: memory[part].data_ptr() for name, part in layout.parts.items()}
    matrix = abi.MatrixStruct(outputs=weights.outputs, inputs=weights.inputs, **addresses)
    matrix.panel_bytes, matrix.format = layout.panel_bytes, layout.format
    extras = {"bias": None if weights.bias is None else weights.bias.detach().float()}
    values, halves = weights.values, []
    if layout.format in _PLAIN:
        values = values.to(_PLAIN[layout.format])
    else:
        values = values if values.stride(1) == 1 else values.contiguous()
        matrix.group, matrix.span, matrix.centre = layout.group, layout.span, 2 ** (weights.bits - 1)
        unit = 1.0
        if weights.levels is not None:
            unit, matrix.centre = _best_unit(tuple(weights.levels.tolist())), 128
            levels = weights.levels.float() / unit
            extras |= {"levels": levels, "table": (levels.round() + 128).to(torch.uint8)}
            weights = replace(weights, offsets=None if weights.offsets is None else weights.offsets / unit)
        factors, weights = narrow_scales(weights)
        extras |= {"factors": factors * unit, "order": None if weights.order is None else weights.order.int()}
        halves = [it.contiguous() for it in (weights.scales, weights.offsets) if it is not None]
        matrix.has_offsets = weights.offsets is not None
    for name, extra in extras.items():
        if extra is not None:
            memory[layout.parts[name]].view(extra.dtype)[: len(extra)] = extra
    source = abi.Source(values.data_ptr(), *values.stride(), *(it.data_ptr() for it in halves))
    library.pack_matrix(matrix, source, torch.get_num_threads())
    return matrix


@functools.cache
def _best_unit(levels: tuple[float, ...]) -> float:
    """The unit in which signed bytes come closest to the levels. MXFP4's come out exact."""
    exact = torch.tensor(levels, dtype=torch.float64)
    units = exact.abs().max().clamp(min=1e-30) / torch.arange(64, 127.25, 0.125, dtype=torch.float64)[:, None]
    return float(units[((exact / units).round() * units - exact).norm(dim=1).argmin()])
