"""What a packed matrix can do, and the form of one that torch alone can multiply on any device."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from typing import Protocol, Self

import torch
from torch import Tensor, nn

from runner.kernels.quantise import quantise
from runner.kernels.weights import Weights, same

_SLICE_WEIGHTS = 2**22  # Work on this many at a time, so that temporary copies stay small.
_BY_OUTPUT = ("values", "high", "bias", "factors", "scales", "offsets")


@dataclass(frozen=True)
class Routes:
    """The experts that each token chose. A pair is one token and one choice."""

    choices: Tensor  # [tokens, top_k]. `experts` itself stands for no expert.
    experts: int

    @functools.cached_property
    def by_expert(self) -> tuple[Tensor, Tensor]:
        """The pairs' numbers sorted by expert, and where each expert's start: [pairs] and [experts + 1]."""
        chosen, pairs = self.choices.flatten().sort(stable=True)
        return pairs, torch.searchsorted(chosen, torch.arange(self.experts + 1, device=chosen.device))


class Matrix(Protocol):
    """One layer's weights, or those of each of its `count` experts, as a device's kernels want them."""

    count: int
    outputs: int
    inputs: int

    def multiply(self, x: Tensor) -> Tensor:
        """`x @ weights.T + bias`, for `x` of [..., inputs]."""

    def multiply_routed(self, x: Tensor, routes: Routes) -> Tensor:
        """Each pair's product with its expert, or zeros. `x` has a row for each token, or for each pair."""

    def rows(self, ids: Tensor) -> Tensor:
        """`weights[ids]`, counting on through the experts."""


class RowMatrix(nn.Module):
    """A row of bytes for each output, in buffers, so that accelerate can move or offload them."""

    values: Tensor  # Weights, whole codes, or the low bits of several codes in a byte: [count * outputs, ...]
    high: Tensor | None  # the other bits of codes of 3, 5 or 6; see `_low_bits`
    bias: Tensor | None
    factors: Tensor | None  # for each output; see `narrow_scales`
    scales: Tensor | None
    offsets: Tensor | None
    levels: Tensor | None
    order: Tensor | None  # [count, inputs]

    def __init__(
        self, stack: Sequence[Weights], device: torch.device, dtype: torch.dtype, quantization: str = "none"
    ) -> None:
        super().__init__()
        self.count, (self.outputs, self.inputs), self.dtype = len(stack), stack[0].values.shape, dtype
        for expert, whole in enumerate(stack):
            for rows in self._slices(0, whole.values.numel() if whole.values.is_meta else _SLICE_WEIGHTS):
                weights = quantise(whole.take_outputs(rows).to(device), quantization)
                parts = _row_parts(weights, dtype)
                if not expert and not rows.start:
                    self._allocate(weights, parts)
                start = expert * self.outputs + rows.start
                for name, part in parts.items():
                    self.get_buffer(name)[start : start + len(part)] = part
            if self.order is not None and whole.order is not None:
                self.order[expert] = whole.order

    def _allocate(self, like: Weights, parts: dict[str, Tensor]) -> None:
        self.kind, self.bits, self.group = like.kind, like.bits, like.group
        self.is_fp8 = like.values.dtype == torch.float8_e4m3fn
        rows = self.count * self.outputs
        buffers = {name: part.new_empty((rows, *part.shape[1:])) for name, part in parts.items()}
        if like.levels is not None:
            buffers["levels"] = like.levels.to(torch.float32, copy=True)
        if like.order is not None:
            buffers["order"] = like.order.new_empty((self.count, self.inputs), dtype=torch.int32)
        for name in (*_BY_OUTPUT, "levels", "order"):
            self.register_buffer(name, buffers.get(name))

    def merge(self, others: Sequence["RowMatrix"]) -> Self | None:
        """One matrix with these outputs and then the others', or None if they are not stored alike.

        The parts go on working, on views of its memory.
        """
        parts: list[RowMatrix] = [self, *others]
        alike = all(
            (it.kind, it.count, it.values.device) == (self.kind, 1, self.values.device) for it in parts
        )
        if not alike or not all(same(it.order, self.order) and same(it.levels, self.levels) for it in others):
            return None
        whole = copy.copy(self)
        whole._buffers, whole.outputs = dict(self._buffers), sum(part.outputs for part in parts)
        for name in (name for name in _BY_OUTPUT if getattr(self, name) is not None):
            setattr(whole, name, joined := torch.cat([part.get_buffer(name) for part in parts]))
            for part, view in zip(parts, joined.split([part.outputs for part in parts]), strict=True):
                setattr(part, name, view)
        return whole

    def multiply(self, x: Tensor) -> Tensor:
        return self._multiply(x, 0, self._widen)

    def multiply_routed(self, x: Tensor, routes: Routes) -> Tensor:
        pairs, starts = routes.by_expert
        out = x.new_zeros((len(pairs), self.outputs))
        for expert, own in enumerate(pairs.tensor_split(starts[1:].tolist())[:-1]):
            if len(own):
                out[own] = self._multiply(x[own // (len(pairs) // len(x))], expert, self._widen)
        return out

    def rows(self, ids: Tensor) -> Tensor:
        rows = self._widen(ids.flatten())
        if self.order is not None:
            rows = rows.scatter(1, self.order[ids.flatten() // self.outputs].long(), rows)
        return rows.view(*ids.shape, self.inputs)

    def _multiply(
        self, x: Tensor, expert: int, widen: Callable[[slice], Tensor], at_once: int = _SLICE_WEIGHTS
    ) -> Tensor:
        x = x if self.order is None else x.index_select(-1, self.order[expert])
        parts = [
            nn.functional.linear(x, widen(rows), None if self.bias is None else self.bias[rows])
            for rows in self._slices(expert, self.values.numel() if self.scales is None else at_once)
        ]
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)

    def _slices(self, expert: int, weights: int) -> Iterator[slice]:
        step, end = max(1, weights // self.inputs), (expert + 1) * self.outputs
        return (slice(start, min(start + step, end)) for start in range(end - self.outputs, end, step))

    def _widen(self, rows: slice | Tensor) -> Tensor:
        """In the order of the stored columns."""
        if self.scales is None or self.factors is None:
            return self.values[rows]
        high = None if self.high is None else self.high[rows]
        codes = unpack(self.values[rows], high, self.bits, self.inputs, is_fp8=self.is_fp8)
        factors = self.factors[rows, None]
        scales, offsets = (None if it is None else it[rows] * factors for it in (self.scales, self.offsets))
        weights = Weights(codes, None, scales, offsets, self.bits, self.group, self.levels)
        return weights.dense().to(self.dtype)


def narrow_scales(weights: Weights) -> tuple[Tensor, Weights]:
    """A float32 factor for each output, and `weights` with what is left of its scales and offsets in float16.

    A power of two leaves 16-bit scales exact, and a row's only scale is exact as its factor.
    """
    assert weights.scales is not None
    scales, offsets = weights.scales.float(), None if weights.offsets is None else weights.offsets.float()
    peaks = (scales.abs() if offsets is None else scales.abs().maximum(offsets.abs() / 256)).amax(dim=1)
    peaks = peaks.clamp(min=2.0**-100)
    factors = peaks if scales.shape[1] == 1 and offsets is None else peaks.log2().ceil().exp2()
    narrow = [None if it is None else (it / factors[:, None]).half() for it in (scales, offsets)]
    return factors, replace(weights, scales=narrow[0], offsets=narrow[1])


def _row_parts(weights: Weights, dtype: torch.dtype) -> dict[str, Tensor]:
    parts = {} if weights.bias is None else {"bias": weights.bias.detach().to(dtype)}
    if weights.scales is None:
        return parts | {"values": weights.values.detach().to(dtype)}
    parts["factors"], weights = narrow_scales(weights)
    parts |= {name: it for name in ("scales", "offsets") if (it := getattr(weights, name)) is not None}
    codes = weights.values.view(torch.uint8)
    if weights.bits > 6:
        return parts | {"values": codes}
    low = _low_bits(weights.bits)
    if weights.bits > low:
        parts["high"] = _pack(codes >> low, weights.bits - low)
    return parts | {"values": _pack(codes & 2**low - 1, low)}


def _low_bits(bits: int) -> int:
    """Codes of up to 6 bits are stored as two fields, each of a width that divides a byte."""
    return 2 if bits < 4 else 4


def _pack(codes: Tensor, bits: int) -> Tensor:
    """Neighbouring codes share a byte, the first in its lowest bits."""
    each = 8 // bits
    codes = nn.functional.pad(codes, (0, -codes.shape[1] % each))
    return functools.reduce(torch.bitwise_or, (codes[:, i::each] << i * bits for i in range(each)))


def unpack(values: Tensor, high: Tensor | None, bits: int, inputs: int, *, is_fp8: bool) -> Tensor:
    """The codes in some rows of a `RowMatrix`."""
    if bits > 6:
        return values.view(torch.float8_e4m3fn) if is_fp8 else values
    low = _low_bits(bits)
    codes = _fields(values, low)[:, :inputs]
    return codes if high is None else codes | _fields(high, bits - low)[:, :inputs] << low


def _fields(packed: Tensor, bits: int) -> Tensor:
    return torch.stack([packed >> shift & 2**bits - 1 for shift in range(0, 8, bits)], dim=-1).flatten(1)
