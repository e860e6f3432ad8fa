"""Weights packed into panels for the native kernels. Plain ones take the smallest type that holds them."""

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
_MOST_SPAN = 64  # A span is a run of inputs that are rounded to bytes with one scale.
_ALIGNMENT = 64  # bytes
_CHUNK_BYTES = 32 * 2**20


class Format(IntEnum):
    """As native/matrix.h numbers them."""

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


PLAIN_TYPES = {Format.BFLOAT16: torch.bfloat16, Format.FLOAT16: torch.float16, Format.FLOAT32: torch.float32}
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
    group: int = 0  # for codes: inputs that share a scale, in whole spans
    span: int = 0

    @staticmethod
    def of(library: abi.Library, stack: Sequence[Weights]) -> "PanelLayout":
        weights = stack[0]
        form = _format(stack)
        group = span = 0
        if form in PLAIN_TYPES:
            row_bytes = weights.inputs * PLAIN_TYPES[form].itemsize
        else:
            span = _span(weights)
            group = _round_up(weights.group, span)
            depth = _round_up(weights.inputs, span)
            header_bytes = 2 if weights.offsets is None else 4  # a scale, and perhaps an offset, in float16
            row_bytes = math.ceil(depth / group) * header_bytes + depth * _CODE_BITS[form] // 8

        panel_rows = 2 * library.lanes
        strip_rows = _round_up(weights.outputs, 2 * panel_rows)  # Results are computed two panels at a time.
        sizes = {"panels": _round_up(weights.outputs, panel_rows) * row_bytes}
        if weights.bias is not None:
            sizes["bias"] = 4 * strip_rows
        if form not in PLAIN_TYPES:
            sizes["factors"] = 4 * strip_rows
        if weights.order is not None:
            sizes["order"] = 4 * weights.inputs
        if form is Format.TABLE4:
            sizes |= {"levels": 4 * 16, "table": 16}

        parts, end = {}, 0
        for name, size in sizes.items():
            parts[name] = slice(end, end + size)
            end += _round_up(size, _ALIGNMENT)
        return PanelLayout(form, panel_rows * row_bytes, parts, end, group, span)


class PackedMatrix:
    """Takes and gives float32. With codes, it rounds each row of inputs to bytes and multiplies integers."""

    def __init__(self, library: abi.Library, stack: Sequence[Weights], arena: Arena) -> None:
        self.library = library
        self.count = len(stack)
        self.outputs, self.inputs = stack[0].values.shape
        self.outline = stack[0].to("meta")
        self.layout = layout = PanelLayout.of(library, stack)
        self.format = layout.format
        self.memory = arena.take(self.count * layout.size)
        self.stack = (abi.MatrixStruct * self.count)()
        for expert, memory in enumerate(self.memory.split(layout.size)):
            self.stack[expert] = _pack(library, stack[expert], memory, layout)
        self.native: abi.MatrixStruct = self.stack[0]

    def multiply(self, x: Tensor) -> Tensor:
        x = self._checked(x)
        out = x.new_empty((*x.shape[:-1], self.outputs))
        rows = x.numel() // self.inputs
        self.library.run_linear(self.native, abi.address(x), rows, out.data_ptr(), torch.get_num_threads())
        return out

    def multiply_routed(self, x: Tensor, routes: Routes) -> Tensor:
        x = self._checked(x)
        choices = routes.choices.long().contiguous()
        if x.ndim != 2 or len(x) not in (len(choices), choices.numel()):
            raise ValueError(f"rows of shape {tuple(x.shape)} for choices of shape {tuple(choices.shape)}")
        out = x.new_empty((choices.numel(), self.outputs))
        arguments = (abi.address(x), len(x), abi.address(choices, torch.int64), len(out), out.data_ptr())
        self.library.run_routed(self.stack, self.count, *arguments, torch.get_num_threads())
        return out

    def rows(self, ids: Tensor) -> Tensor:
        ids = ids.long().contiguous()
        row_count = self.count * self.outputs
        for row in ids.view(-1).tolist():
            if not 0 <= row < row_count:
                raise IndexError(f"row {row} is outside a matrix of {row_count} rows")
        out = torch.empty((*ids.shape, self.inputs), dtype=torch.float32)
        self.library.read_rows(self.stack, abi.address(ids, torch.int64), ids.numel(), out.data_ptr())
        return out

    def _checked(self, x: Tensor) -> Tensor:
        if x.shape[-1] != self.inputs:
            raise ValueError(f"the matrix takes rows of {self.inputs} values, not {x.shape[-1]}")
        return x.contiguous()


@contextmanager
def exact_products(library: abi.Library) -> Iterator[None]:
    """On this thread, dequantise the codes and leave the inputs unrounded.

    It is slow, and for checks: rounding turns the last bit of an input into a percent of the result.
    """
    before = library.set_exact(True)
    try:
        yield
    finally:
        library.set_exact(before)


def chunk_bytes(count: int, matrix_bytes: int) -> int:
    """How much of a stack of `count` experts is copied to a card at a time: one or more whole matrices."""
    return min(count, max(1, _CHUNK_BYTES // matrix_bytes)) * matrix_bytes


def _format(stack: Sequence[Weights]) -> Format:
    first = stack[0]
    if first.levels is not None:
        return Format.TABLE4
    if first.scales is not None:
        return next(form for form, bits in _CODE_BITS.items() if first.bits <= bits)
    return next(form for form, dtype in PLAIN_TYPES.items() if all(_fits(it.values, dtype) for it in stack))


def _fits(values: Tensor, dtype: torch.dtype) -> bool:
    """Whether `dtype` holds each of the values exactly."""
    if dtype in (values.dtype, torch.float32):
        return True
    if values.is_meta or values.itemsize == 2:
        return False
    return all(part.to(dtype).to(part.dtype).equal(part) for part in values.split(_SLICE_ROWS))


def _span(weights: Weights) -> int:
    """It must divide a group. With codes of 6 bits it is shorter, so that its sums still fit 16 bits."""
    span = _MOST_SPAN // 2 if weights.bits == 6 else _MOST_SPAN
    return math.gcd(span, weights.group) if weights.group < weights.inputs else span


def _round_up(size: int, step: int) -> int:
    return size + -size % step


def _pack(library: abi.Library, weights: Weights, memory: Tensor, layout: PanelLayout) -> abi.MatrixStruct:
    """Write one matrix into `memory`, and return the struct that describes it to native code."""
    matrix = abi.MatrixStruct(
        outputs=weights.outputs,
        inputs=weights.inputs,
        panel_bytes=layout.panel_bytes,
        format=layout.format,
        group=layout.group,
        span=layout.span,
        **{name: memory[part].data_ptr() for name, part in layout.parts.items()},
    )

    def write(part: str, vector: Tensor) -> None:
        memory[layout.parts[part]].view(vector.dtype)[: len(vector)] = vector

    if weights.bias is not None:
        write("bias", weights.bias.detach().float())
    if layout.format in PLAIN_TYPES:
        _write_panels(library, matrix, weights.values.to(PLAIN_TYPES[layout.format]))
        return matrix

    matrix.centre = 2 ** (weights.bits - 1)
    matrix.has_offsets = weights.offsets is not None
    unit = 1.0
    if weights.levels is not None:  # The kernels multiply bytes, so the table is held in a unit of its own.
        unit = _best_unit(tuple(weights.levels.tolist()))
        levels = weights.levels.float() / unit
        matrix.centre = 128
        write("levels", levels)
        write("table", (levels.round() + matrix.centre).to(torch.uint8))
        if weights.offsets is not None:
            weights = replace(weights, offsets=weights.offsets / unit)
    if weights.order is not None:
        write("order", weights.order.int())
    factors, weights = narrow_scales(weights)
    write("factors", factors * unit)
    codes = weights.values if weights.values.stride(1) == 1 else weights.values.contiguous()
    by_group = [tensor.contiguous() for tensor in (weights.scales, weights.offsets) if tensor is not None]
    _write_panels(library, matrix, codes, *by_group)
    return matrix


def _write_panels(library: abi.Library, matrix: abi.MatrixStruct, values: Tensor, *by_group: Tensor) -> None:
    """`by_group` is the codes' scales, and then any offsets."""
    source = abi.Source(values.data_ptr(), *values.stride(), *(tensor.data_ptr() for tensor in by_group))
    library.pack_matrix(matrix, source, torch.get_num_threads())


@functools.cache
def _best_unit(levels: tuple[float, ...]) -> float:
    """The unit in which signed bytes come closest to the levels. MXFP4's come out exact."""
    exact = torch.tensor(levels, dtype=torch.float64)
    peak_bytes = torch.arange(64, 127.25, 0.125, dtype=torch.float64)  # what the largest level might become
    units = exact.abs().max().clamp(min=1e-30) / peak_bytes[:, None]
    errors = ((exact / units).round() * units - exact).norm(dim=1)
    return float(units[errors.argmin()])
