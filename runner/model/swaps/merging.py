"""Makes one product of linear layers that read the same input: Q, K and V, or gate and up."""

from collections import defaultdict
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.kernels.matrix import RowMatrix
from runner.model.layers.packed import MergedPart, PackedLinear
from runner.model.layers.rebind import own_forward, replace_forward
from runner.model.swaps.dataflow import Dataflow

Product = Callable[[Tensor], Tensor]

_ALIGNMENT = 8  # outputs; cuBLAS's fast kernels want rows that start at multiples of 16 bytes


class MergedProduct:
    """The first layer to be called multiplies for all, and the others pick up their columns."""

    def __init__(self, multiply: Product, layers: list[Any]) -> None:
        self.multiply = multiply
        self.layers = layers
        self.widths: list[int] = [layer.out_features for layer in layers]
        self._input: Tensor | None = None
        self._waiting: dict[int, Tensor] = {}  # the results for that input that no layer has picked up

    def forward(self, place: int, x: Tensor) -> Tensor:
        if place not in self._waiting or self._input is not x:
            parts = self.multiply(x).split_with_sizes(self.widths, dim=-1)
            self._input = x
            self._waiting = dict(enumerate(parts))
        part = self._waiting.pop(place)
        if not self._waiting:
            self._input = None  # so that its memory is freed
        return part


def merge_linears(model: nn.Module, flow: Dataflow, undo: ExitStack) -> bool:
    """Each layer's own weights become views of the merged ones, so nothing is held twice or copied back."""
    merged_any = False
    for layers in _sharing_an_input(model, flow):
        product = _JOINERS[type(layers[0])](layers, undo)
        if product is None:
            continue
        merged = MergedProduct(product, layers)
        for place, layer in enumerate(layers):
            replace_forward(layer, partial(merged.forward, place), undo)
        merged_any = True
    return merged_any


def merged_product_of(layer: nn.Module) -> MergedProduct | None:
    """The product that `layer` takes its columns from, if it has been merged."""
    forward = own_forward(layer)
    owner = getattr(forward.func, "__self__", None) if isinstance(forward, partial) else None
    return owner if isinstance(owner, MergedProduct) else None


def _sharing_an_input(model: nn.Module, flow: Dataflow) -> list[list[Any]]:
    """Groups of sibling layers of one type that were given the same tensor."""
    parents = {child: parent for parent in model.modules() for child in parent.children()}
    groups: dict[tuple[object, ...], list[Any]] = defaultdict(list)
    for call in flow.calls:
        layer = call.module
        if type(layer) in _JOINERS and call.input is not None and _can_merge(layer):
            groups[parents[layer], type(layer), id(call.input)].append(layer)
    return [layers for layers in groups.values() if len(layers) > 1]


def _can_merge(layer: Any) -> bool:
    is_resident = all(tensor.is_cuda for tensor in (*layer.parameters(), *layer.buffers()))
    return is_resident and layer.out_features % _ALIGNMENT == 0


def _join_plain(layers: Sequence[nn.Linear], undo: ExitStack) -> Product | None:
    kinds = {(layer.weight.dtype, type(layer.weight), layer.bias is None) for layer in layers}
    if len(kinds) > 1:
        return None
    weight = _share([layer.weight for layer in layers])
    bias = None if layers[0].bias is None else _share([layer.bias for layer in layers])
    return partial(nn.functional.linear, weight=weight, bias=bias)


def _share(parameters: list[Tensor]) -> Tensor:
    """Join the parameters' rows in one tensor, and make each a view of it."""
    whole = torch.cat([parameter.data for parameter in parameters])
    heights = [len(parameter) for parameter in parameters]
    for parameter, rows in zip(parameters, whole.split(heights), strict=True):
        parameter.data = rows
    return whole


def _join_packed(layers: Sequence[Any], undo: ExitStack) -> Product | None:
    """The layers let go of their views, so that the merged matrix can later be stored in another form."""
    matrices = [layer.matrix for layer in layers]
    if not all(isinstance(matrix, RowMatrix) for matrix in matrices):
        return None
    whole = matrices[0].merge(matrices[1:])
    if whole is None:
        return None
    merged = PackedLinear(whole)
    start = 0
    for layer in layers:
        undo.callback(setattr, layer, "matrix", layer.matrix)
        layer.matrix = MergedPart(merged, start, layer.out_features)
        start += layer.out_features
    return merged.forward


_JOINERS: dict[type, Callable[[Any, ExitStack], Product | None]] = {
    nn.Linear: _join_plain,
    PackedLinear: _join_packed,
}
