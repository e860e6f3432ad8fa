"""The one form of a linear layer's weights, plain or quantised. Formats read into it; devices pack it."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace

import torch
from torch import Tensor

GROUP_STEP = 16  # A group is a multiple of this many inputs, unless it is the whole row.


@dataclass(frozen=True)
class Weights:
    """Without `scales`, `values` are the weights. With them, a weight is `scale * level(code) + offset`.

    A uint8 code stands for `levels[code]`, or without a table for `code - 2 ** (bits - 1)`.
    A float8_e4m3fn code stands for itself. Meta tensors describe weights that have not been read.
    """

    values: Tensor  # [outputs, inputs]
    bias: Tensor | None = None  # [outputs]
    scales: Tensor | None = None  # [outputs, groups]
    offsets: Tensor | None = None  # [outputs, groups]
    bits: int = 8  # of a code: 2 to 8
    group: int = 0  # Inputs that share a scale; the last group may be short. 0: the whole row.
    levels: Tensor | None = None  # [16], for codes of 4 bits
    order: Tensor | None = None  # [inputs]: column j multiplies input order[j]

    def __post_init__(self) -> None:
        if self.values.ndim != 2:
            raise ValueError(f"weights must be a matrix, not of shape {tuple(self.values.shape)}")
        if not 0 < self.group < self.inputs:
            object.__setattr__(self, "group", self.inputs)
        self._check_shapes()
        if self.scales is not None:
            self._check_codes()
        elif not self.values.is_floating_point() or self.values.itemsize == 1 or self.order is not None:
            raise ValueError(f"{self.values.dtype} codes without scales")

    def _check_shapes(self) -> None:
        by_group = (self.outputs, -(-self.inputs // self.group))
        shapes = {
            "scales": by_group,
            "offsets": by_group,
            "levels": (16,),
            "bias": (self.outputs,),
            "order": (self.inputs,),
        }
        for name, shape in shapes.items():
            tensor = getattr(self, name)
            if tensor is not None and tensor.shape != shape:
                raise ValueError(f"{name} of shape {tuple(tensor.shape)} where {shape} is needed")

    def _check_codes(self) -> None:
        is_integer = self.values.dtype == torch.uint8 and 2 <= self.bits <= 8
        is_fp8 = self.values.dtype == torch.float8_e4m3fn and self.bits == 8
        if not (is_integer or is_fp8):
            raise ValueError(f"codes of {self.bits} bits in {self.values.dtype} are not supported")
        if self.levels is not None and self.bits != 4:
            raise ValueError(f"a table of levels for codes of {self.bits} bits")
        if self.group < self.inputs and self.group % GROUP_STEP:
            raise ValueError(f"groups of {self.group} inputs, which is not a multiple of {GROUP_STEP}")
        if self.order is not None:
            each_input = torch.arange(self.inputs, device=self.order.device)
            if not same(self.order.long().sort().values, each_input):
                raise ValueError("an order that does not name each input once")

    @property
    def outputs(self) -> int:
        return self.values.shape[0]

    @property
    def inputs(self) -> int:
        return self.values.shape[1]

    @property
    def kind(self) -> tuple[object, ...]:
        """Weights of one kind can be joined by outputs, or stacked as experts."""
        absent = (it is None for it in (self.bias, self.scales, self.offsets, self.levels, self.order))
        return (self.values.dtype, self.inputs, self.bits, self.group, *absent)

    def dense(self) -> Tensor:
        """The float32 matrix that these stand for: the reference for every kernel."""
        if self.scales is None:
            return self.values.float()
        if self.levels is not None:
            dense = self.levels.to(self.values.device, torch.float32)[self.values.int()]
        elif self.values.is_floating_point():
            dense = self.values.float()
        else:
            dense = self.values.float() - 2 ** (self.bits - 1)
        dense *= self._for_each_input(self.scales)
        if self.offsets is not None:
            dense += self._for_each_input(self.offsets)
        return dense if self.order is None else dense[:, self.order.argsort()]

    def _for_each_input(self, by_group: Tensor) -> Tensor:
        return by_group.float().repeat_interleave(self.group, dim=1)[:, : self.inputs]

    def to(self, device: torch.device | str) -> "Weights":
        moved = {name: it.to(device) for name, it in vars(self).items() if isinstance(it, Tensor)}
        return replace(self, **moved)  # type: ignore[arg-type]

    def take_outputs(self, rows: slice | Tensor) -> "Weights":
        """Some of the outputs, or all of them in another order."""
        return self._with_rows(lambda name: getattr(self, name)[rows])

    def take_inputs(self, start: int, stop: int) -> "Weights":
        """A run of inputs. The products of runs that cover a row add up, so only the first has the bias."""
        cuts = {start, stop} - {0, self.inputs}
        cuts_a_group = self.group < self.inputs and any(cut % self.group for cut in cuts)
        if cuts_a_group or (cuts and self.order is not None):
            raise ValueError(f"inputs {start} to {stop} are not whole groups of these weights")
        groups = slice(start // self.group, -(-stop // self.group))
        scales = None if self.scales is None else self.scales[:, groups]
        offsets = None if self.offsets is None else self.offsets[:, groups]
        bias = None if start else self.bias
        return replace(self, values=self.values[:, start:stop], bias=bias, scales=scales, offsets=offsets)

    def regrouped(self, group: int) -> "Weights":
        """The same weights in smaller groups, none of which may straddle two of the present ones."""
        if group == self.group or self.scales is None:
            return self
        starts = torch.arange(0, self.inputs, group, device=self.values.device)
        present = starts // self.group
        offsets = None if self.offsets is None else self.offsets[:, present]
        return replace(self, scales=self.scales[:, present], offsets=offsets, group=group)

    @staticmethod
    def join(parts: Sequence["Weights"]) -> "Weights":
        """The outputs of each part in turn, such as a gate's and then an up projection's."""
        first = parts[0]
        for part in parts[1:]:
            is_alike = same(part.order, first.order) and same(part.levels, first.levels)
            if part.kind != first.kind or not is_alike:
                raise ValueError("weights that are stored in different ways cannot be joined")
        return first._with_rows(lambda name: torch.cat([getattr(part, name) for part in parts]))

    def _with_rows(self, rows: Callable[[str], Tensor]) -> "Weights":
        names = [name for name in ("values", "bias", "scales", "offsets") if getattr(self, name) is not None]
        return replace(self, **{name: rows(name) for name in names})  # type: ignore[arg-type]


def same(one: Tensor | None, other: Tensor | None) -> bool:
    """Whether two orders, or two tables, agree as far as they are known."""
    return one is None or other is None or one.is_meta or one.equal(other)
