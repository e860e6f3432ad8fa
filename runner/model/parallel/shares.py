"""Cuts a checkpoint down to one rank's share, by the model's own plan in transformers."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal

import torch
from torch import Tensor, nn

from runner.checkpoint.adapters import Adapter, Update
from runner.checkpoint.contents import Checkpoint
from runner.checkpoint.formats.coded import Coded, Source
from runner.checkpoint.matching import Converted, Supply, match_tensors
from runner.checkpoint.storage.tensors import Stored
from runner.errors import ModelLoadError
from runner.kernels.weights import Weights
from runner.model.layers.experts import expert_projections
from runner.model.weights.packing import MatrixShape

Style = Literal["colwise", "colwise_gather_output", "rowwise", "rowwise_split_input", "embedding", "experts"]

_STYLES: dict[str, Style | None] = {
    "colwise": "colwise",
    "colwise_gather_output": "colwise_gather_output",
    "rowwise": "rowwise",
    "rowwise_split_input": "rowwise_split_input",
    "replicated_with_grad_allreduce": None,
    "mla_kv_a_proj": None,
}
_FEWEST_GATHERED = 256  # outputs; computing fewer on every rank is quicker than gathering them


@dataclass(frozen=True)
class Share:
    """What one rank loads. Its skeleton and tensors have the shapes of the share."""

    checkpoint: Checkpoint
    styles: Mapping[str, Style]  # of the modules that are split

    @property
    def splits_cache(self) -> bool:
        """Whether a rank caches only some of the heads. Latents and recurrent states are always whole."""
        return any(style == "colwise" and path.endswith(".k_proj") for path, style in self.styles.items())


@dataclass(frozen=True)
class _Cut:
    """One rank's part of a matrix's outputs or inputs."""

    rank: int
    size: int
    of_inputs: bool
    runs: int = 1  # equal runs of outputs that are each cut, such as gates and then up projections

    def ranges(self, length: int) -> list[slice]:
        run, share = length // self.runs, length // self.runs // self.size
        if share * self.runs * self.size != length:
            raise ValueError(f"its {length} {'inputs' if self.of_inputs else 'outputs'} do not divide evenly")
        return [slice(at, at + share) for at in range(self.rank * share, length, run)]

    def tensor(self, whole: Tensor, axis: int) -> Tensor:
        parts = [whole.narrow(axis, it.start, it.stop - it.start) for it in self.ranges(whole.shape[axis])]
        return parts[0] if len(parts) == 1 else torch.cat(parts, axis)

    def stored(self, whole: Stored, axis: int) -> Stored:
        shape = list(whole.shape)
        shape[axis] = sum(it.stop - it.start for it in self.ranges(shape[axis]))
        return Stored(tuple(shape), whole.dtype, lambda: self.tensor(whole.read(), axis))

    def coded(self, whole: Coded, inputs: int) -> Coded:
        stack = whole.outline(inputs)
        outline = [self._weights(stack[0])] * len(stack)
        return Coded(
            lambda _, device: map(self._weights, whole.read(inputs, device)),
            lambda _: outline,
            whole.nbytes // self.size,
        )

    def _weights(self, whole: Weights) -> Weights:
        if not self.of_inputs:
            return Weights.join([whole.take_outputs(rows) for rows in self.ranges(whole.outputs)])
        if whole.order is not None:
            raise ValueError("it is quantised in activation order")
        (run,) = self.ranges(whole.inputs)
        return _regrouped(whole, run.stop - run.start).take_inputs(run.start, run.stop)


def take_share(whole: Checkpoint, rank: int, size: int) -> Share:
    """It shrinks `whole`'s skeleton. Raises ModelLoadError if the model cannot be split so."""
    if whole.scheme.is_foreign or whole.tensors is None:
        raise ModelLoadError(f"its format, {whole.scheme.name}, is read by another package")
    skeleton = whole.skeleton
    adapter = whole.adapter and whole.adapter.fitted_to(skeleton)
    supplies = match_tensors(skeleton, whole.tensors, adapter.replacements if adapter else {})
    styles, updates = _styles(skeleton, size), dict(adapter.updates if adapter else {})
    shapes: dict[str, tuple[int, ...]] = {}
    for path, style in styles.items():
        cut = _Cut(rank, size, of_inputs=style.startswith("rowwise"))
        try:
            _check_heads(skeleton, path, style, size)
            for name, own in _cuts(skeleton, path, cut).items():
                shapes |= _cut_matrix(skeleton, supplies, name, own)
            if path in updates:
                updates[path] = _cut_update(
                    updates[path], replace(cut, of_inputs=cut.of_inputs or style == "embedding")
                )
        except ValueError as error:
            raise ModelLoadError(f"{path} cannot be split {size} ways: {error}") from error
    for name, shape in shapes.items():
        skeleton.get_parameter(name).data = torch.empty(shape, device="meta")
    tensors: dict[str, Source] = {}
    for name, supply in supplies.items():
        tensors |= supply.tensors if isinstance(supply, Converted) else {name: supply}
    return Share(replace(whole, tensors=tensors, adapter=adapter and Adapter(updates, {})), styles)


def _styles(skeleton: Any, size: int) -> dict[str, Style]:
    """Experts are each split, where a plan deals them out whole: one stream's few would fall unevenly."""
    plan, styles = skeleton.tp_plan or {}, dict[str, Style]()
    table, head = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    for path, module in skeleton.named_modules():
        stated = plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", path))
        if expert_projections(module) and not getattr(module, "has_post_expert_norm", False):
            styles[path] = "experts"
        elif stated and module not in (table, head) and not isinstance(module, nn.Embedding):
            if stated not in _STYLES or (_STYLES[stated] and type(module) is not nn.Linear):
                raise ModelLoadError(f"its plan splits {path} in a way that is not supported ({stated})")
            if (style := _STYLES[stated]) == "colwise_gather_output":
                style = None if module.out_features < _FEWEST_GATHERED else style
            styles |= {path: style} if style else {}
    if not styles:
        raise ModelLoadError(f"transformers has no plan for splitting {skeleton.config.model_type}")
    if type(head) is nn.Linear and isinstance(table, nn.Embedding):
        paths = {module: path for path, module in skeleton.named_modules()}
        if not (head.out_features % size or table.num_embeddings % size):
            styles |= {paths[table]: "embedding", paths[head]: "colwise_gather_output"}
    return styles


def _check_heads(skeleton: Any, path: str, style: Style, size: int) -> None:
    if style == "colwise" and path.endswith((".q_proj", ".k_proj")):
        head_dim = getattr(skeleton.get_submodule(path.rpartition(".")[0]), "head_dim", 1)
        heads, rest = divmod(skeleton.get_submodule(path).out_features, head_dim)
        if heads % size and not rest:
            raise ValueError(f"its number of heads is {heads}")


def _cuts(skeleton: Any, path: str, cut: _Cut) -> dict[str, _Cut]:
    """For each of the module's matrices."""
    module = skeleton.get_submodule(path)
    if not (projections := expert_projections(module)):
        return {f"{path}.weight": cut}
    up, down = projections
    runs = 2 if up.startswith("gate") and getattr(module, "is_concatenated", True) else 1
    return {f"{path}.{up}": replace(cut, runs=runs), f"{path}.{down}": replace(cut, of_inputs=True)}


def _cut_matrix(
    skeleton: Any, supplies: dict[str, Supply], name: str, cut: _Cut
) -> dict[str, tuple[int, ...]]:
    """Change the supplies of a matrix and its bias, and return their new shapes."""
    shape = MatrixShape.of(skeleton, name)
    axis = -1 if cut.of_inputs != shape.is_transposed else -2
    shapes = {name: tuple(cut.tensor(skeleton.get_parameter(name).data, axis).shape)}
    match supplies.get(name):  # A tied matrix has a supply only under its first name.
        case Stored() as whole:
            supplies[name] = cut.stored(whole, axis)
        case Coded() as whole:
            supplies[name] = cut.coded(whole, shape.inputs)
        case Converted(parts):
            if shape.count == 1 or any(len(part.shape) != 2 for part in parts.values()):
                raise ValueError("its stored weights are rearranged as they are read")
            each = replace(cut, runs=cut.runs * shape.count // len(parts))  # Experts are stored one by one.
            supplies[name] = Converted(
                {key: each.stored(it, int(cut.of_inputs)) for key, it in parts.items()}
            )

    name = f"{name.removesuffix('weight')}bias" if name.endswith(".weight") else f"{name}_bias"
    if (bias := supplies.get(name)) is None:
        return shapes
    if not isinstance(bias, Stored):
        raise ValueError("its stored bias is rearranged as it is read")
    if not cut.of_inputs:
        bias = cut.stored(bias, -1)
    elif cut.rank:  # The ranks' results are added up.
        bias = replace(bias, read=partial(torch.zeros, bias.shape, dtype=bias.dtype))
    supplies[name] = bias
    return shapes | {name: bias.shape}


def _cut_update(update: Update, cut: _Cut) -> Update:
    if not cut.of_inputs:
        magnitudes = update.magnitudes and cut.stored(update.magnitudes, 0)
        return replace(update, up=cut.stored(update.up, 0), magnitudes=magnitudes)
    if update.magnitudes:
        raise ValueError("DoRA needs all of its inputs")
    return replace(update, down=cut.stored(update.down, 1))


def _regrouped(weights: Weights, share: int) -> Weights:
    """The same weights, in groups small enough that no cut falls inside one."""
    group = math.gcd(weights.group, share)
    if weights.group in (group, weights.inputs):
        return weights
    scales, offsets = (
        None if it is None else it.repeat_interleave(weights.group // group, 1)[:, : weights.inputs // group]
        for it in (weights.scales, weights.offsets)
    )
    return replace(weights, scales=scales, offsets=offsets, group=group)
