"""Makes one product of linear layers that read the same input: Q, K and V, or gate and up."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.kernels.matrix import RowMatrix
from runner.model.layers.packed import PackedLinear
from runner.model.layers.rebind import replace_forward
from runner.model.swaps.dataflow import Dataflow

Product = Callable[[Tensor], Tensor]

_ALIGNMENT = 8  # outputs; cuBLAS's fast kernels want rows that start at multiples of 16 bytes


class _Merged:
    """The first layer to be called multiplies for all, and the others pick up their columns."""

    def __init__(self, product: Product, widths: list[int]) -> None:
        self._product = product
        self._widths = widths
        self._waiting: dict[int, tuple[Tensor, Tensor]] = {}  # each layer's input and result

    def forward(self, place: int, x: Tensor) -> Tensor:
        if place not in self._waiting or self._waiting[place][0] is not x:
            parts = self._product(x).split_with_sizes(self._widths, dim=-1)
            self._waiting = {each: (x, part) for each, part in enumerate(parts)}
        return self._waiting.pop(place)[1]


def merge_linears(model: nn.Module, flow: Dataflow, undo: ExitStack) -> bool:
    """Each layer's own weights become views of the merged ones, so nothing is held twice or copied back."""
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    groups: dict[tuple[object, ...], list[Any]] = defaultdict(list)
    for module, x, _ in flow.calls:
        if type(module) in _JOINERS and x is not None and _can_merge(module):
            groups[parents[module], type(module), id(x)].append(module)
    merged_any = False
    for group in groups.values():
        if len(group) > 1 and (product := _JOINERS[type(group[0])](group)):
            merged, merged_any = _Merged(product, [layer.out_features for layer in group]), True
            for place, layer in enumerate(group):
                replace_forward(layer, partial(merged.forward, place), undo)
    return merged_any


def _can_merge(layer: Any) -> bool:
    is_resident = all(tensor.is_cuda for tensor in (*layer.parameters(), *layer.buffers()))
    return is_resident and not layer.out_features % _ALIGNMENT


def _join_plain(layers: Sequence[nn.Linear]) -> Product | None:
    if len({(layer.weight.dtype, type(layer.weight), layer.bias is None) for layer in layers}) > 1:
        return None
    weight = _share([layer.weight for layer in layers])
    bias = None if layers[0].bias is None else _share([layer.bias for layer in layers])
    return partial(nn.functional.linear, weight=weight, bias=bias)


def _share(parameters: list[Tensor]) -> Tensor:
    whole = torch.cat([parameter.data for parameter in parameters])
    for parameter, rows in zip(parameters, whole.split([len(each) for each in parameters]), strict=True):
        parameter.data = rows
    return whole


def _join_packed(layers: Sequence[Any]) -> Product | None:
    first, *others = matrices = [layer.matrix for layer in layers]
    whole = first.merge(others) if all(isinstance(each, RowMatrix) for each in matrices) else None
    return None if whole is None else whole.multiply


_JOINERS: dict[type, Callable[[Any], Product | None]] = {nn.Linear: _join_plain, PackedLinear: _join_packed}
