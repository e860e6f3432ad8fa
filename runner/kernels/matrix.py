"""What a packed matrix can do, and the form of one that torch alone can multiply on any device."""

import copy
import functools
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Protocol, Self

import torch
from torch import Tensor, nn

from runner.kernels.codes import pack, unpack
from runner.kernels.quantise import quantise
from runner.kernels.weights import Weights, same

_SLICE_WEIGHTS = 2**22  # Work on this many at a time, so that temporary copies stay small.
_SLICE_ROWS = 128  # A slice has a multiple of this many, or cuBLAS takes a far slower, unaligned kernel.
_BY_OUTPUT = ("values", "high", "bias", "factors", "scales", "offsets")  # buffers with a row for each output


@dataclass(frozen=True)
class Routes:
    """The experts that each token chose, in a mixture of experts (MoE). A pair is a token and one choice."""

    choices: Tensor  # [tokens, top_k]. `experts` itself stands for no expert.
    experts: int
    needs_zeros: bool = True  # If not, the product of a pair with no expert may be left unwritten.
    # A card's sorted pairs, by the rows in a block, kept for the layer's next product.
    blocks: dict[int, tuple[Tensor, ...]] = field(default_factory=dict, compare=False)

    @functools.cached_property
    def by_expert(self) -> tuple[Tensor, Tensor]:
        """The pairs' numbers sorted by expert, and where each expert's start: [pairs] and [experts + 1]."""
        chosen, pairs = self.choices.flatten().sort(stable=True)
        experts = torch.arange(self.experts + 1, device=chosen.device)
        return pairs, torch.searchsorted(chosen, experts)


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
        """`weights[ids]`. Each expert's rows are numbered on from the last expert's."""


class RowMatrix(nn.Module):
    """A row of bytes for each output, in buffers, so that accelerate can move or offload them."""

    values: Tensor  # [count * outputs, ...]: plain weights, or the low plane of their codes
    high: Tensor | None  # the high plane, for codes of 3, 5 or 6 bits
    bias: Tensor | None
    factors: Tensor | None  # for each output; see `narrow_scales`
    scales: Tensor | None
    offsets: Tensor | None
    levels: Tensor | None
    order: Tensor | None  # [count, inputs]: GPTQ's act-order

    def __init__(
        self, stack: Sequence[Weights], device: torch.device, dtype: torch.dtype, quantization: str = "none"
    ) -> None:
        super().__init__()
        self.count = len(stack)
        self.outputs, self.inputs = stack[0].values.shape
        self.dtype = dtype
        for expert, whole in enumerate(stack):
            self._store(expert, whole, device, quantization)

    def _store(self, expert: int, whole: Weights, device: torch.device, quantization: str) -> None:
        at_once = whole.values.numel() if whole.values.is_meta else _SLICE_WEIGHTS
        for rows in self._slices(0, at_once):
            weights = quantise(whole.take_outputs(rows).to(device), quantization)
            parts = _row_parts(weights, self.dtype)
            start = expert * self.outputs + rows.start
            if start == 0:
                self._allocate(weights, parts)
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
        if not all(map(self._can_merge_with, parts)):
            return None
        heights = [part.outputs for part in parts]
        whole = copy.copy(self)
        whole._buffers = dict(self._buffers)
        whole.outputs = sum(heights)
        for name in _BY_OUTPUT:
            if getattr(self, name) is None:
                continue
            joined = torch.cat([part.get_buffer(name) for part in parts])
            setattr(whole, name, joined)
            for part, view in zip(parts, joined.split(heights), strict=True):
                setattr(part, name, view)
        return whole

    def _can_merge_with(self, other: "RowMatrix") -> bool:
        if other.count != 1 or other.kind != self.kind or other.values.device != self.values.device:
            return False
        return same(other.order, self.order) and same(other.levels, self.levels)

    def multiply(self, x: Tensor) -> Tensor:
        return self._multiply(x, 0, self._dequantise)

    def multiply_routed(self, x: Tensor, routes: Routes) -> Tensor:
        pairs, starts = routes.by_expert
        out = x.new_zeros((len(pairs), self.outputs))
        *by_expert, _unrouted = pairs.tensor_split(starts[1:].tolist())
        for expert, own in enumerate(by_expert):
            if len(own):
                pairs_per_row = len(pairs) // len(x)
                out[own] = self._multiply(x[own // pairs_per_row], expert, self._dequantise)
        return out

    def rows(self, ids: Tensor) -> Tensor:
        rows = self._dequantise(ids.flatten())
        if self.order is not None:
            experts = ids.flatten() // self.outputs
            rows = rows.scatter(1, self.order[experts].long(), rows)
        return rows.view(*ids.shape, self.inputs)

    def _multiply(
        self, x: Tensor, expert: int, dequantise: Callable[[slice], Tensor], at_once: int = _SLICE_WEIGHTS
    ) -> Tensor:
        """By one expert, of which `at_once` weights are dequantised at a time."""
        if self.order is not None:
            x = x.index_select(-1, self.order[expert])
        if self.scales is None:
            at_once = self.values.numel()
        parts = []
        for rows in self._slices(expert, at_once):
            parts.append(nn.functional.linear(x, dequantise(rows), _take(self.bias, rows)))
        return parts[0] if len(parts) == 1 else torch.cat(parts, dim=-1)

    def _slices(self, expert: int, weights: int) -> Iterator[slice]:
        """One expert's rows, in runs of up to so many weights."""
        step = max(1, weights // self.inputs)
        if _SLICE_ROWS < step < self.outputs:
            step -= step % _SLICE_ROWS
        end = (expert + 1) * self.outputs
        for start in range(expert * self.outputs, end, step):
            yield slice(start, min(start + step, end))

    def _dequantise(self, rows: slice | Tensor) -> Tensor:
        """In the order of the stored columns."""
        if self.scales is None or self.factors is None:
            return self.values[rows]
        codes = unpack(self.values[rows], _take(self.high, rows), self.bits, self.inputs, is_fp8=self.is_fp8)
        factors = self.factors[rows, None]
        scales = self.scales[rows] * factors
        offsets = None if self.offsets is None else self.offsets[rows] * factors
        weights = Weights(codes, None, scales, offsets, self.bits, self.group, self.levels)
        return weights.dense().to(self.dtype)


def narrow_scales(weights: Weights) -> tuple[Tensor, Weights]:
    """A float32 factor for each output, and `weights` with what is left of its scales and offsets in float16.

    A power of two leaves 16-bit scales exact, and a row's only scale is exact as its factor.
    """
    assert weights.scales is not None
    scales = weights.scales.float()
    offsets = None if weights.offsets is None else weights.offsets.float()
    sizes = scales.abs()
    if offsets is not None:
        sizes = sizes.maximum(offsets.abs() / 256)
    peaks = sizes.amax(dim=1).clamp(min=2.0**-100)
    has_one_scale = scales.shape[1] == 1 and offsets is None
    factors = peaks if has_one_scale else peaks.log2().ceil().exp2()
    scales = (scales / factors[:, None]).half()
    if offsets is not None:
        offsets = (offsets / factors[:, None]).half()
    return factors, replace(weights, scales=scales, offsets=offsets)


def _row_parts(weights: Weights, dtype: torch.dtype) -> dict[str, Tensor]:
    """What `weights` put in each of a `RowMatrix`'s buffers."""
    parts: dict[str, Tensor | None] = {}
    if weights.bias is not None:
        parts["bias"] = weights.bias.detach().to(dtype)
    if weights.scales is None:
        parts["values"] = weights.values.detach().to(dtype)
    else:
        parts["factors"], narrowed = narrow_scales(weights)
        parts["scales"], parts["offsets"] = narrowed.scales, narrowed.offsets
        parts["values"], parts["high"] = pack(weights.values.view(torch.uint8), weights.bits)
    return {name: part for name, part in parts.items() if part is not None}


def _take(buffer: Tensor | None, rows: slice | Tensor) -> Tensor | None:
    return None if buffer is None else buffer[rows]
