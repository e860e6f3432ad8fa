"""Cuts a checkpoint down to one rank's shard, by the model's tensor-parallel plan in transformers."""

import math
import re
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any, Literal, cast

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

# As transformers' plans name them.
_LINEAR_STYLES = ("colwise", "colwise_gather_output", "rowwise", "rowwise_split_input")
_REPLICATED = ("replicated_with_grad_allreduce", "mla_kv_a_proj")
_FEWEST_GATHERED = 256  # outputs; computing fewer on every rank is quicker than gathering them


@dataclass(frozen=True)
class Shard:
    """What one rank loads. Its skeleton and tensors have the shapes of the shard."""

    checkpoint: Checkpoint
    styles: Mapping[str, Style]  # of the modules that are split

    @property
    def splits_cache(self) -> bool:
        """Whether a rank caches only some of the heads. Latents and recurrent states are always whole."""
        return any(style == "colwise" and path.endswith(".k_proj") for path, style in self.styles.items())


@dataclass(frozen=True)
class _Split:
    """One rank's part of a matrix's outputs or inputs."""

    rank: int
    size: int
    of_inputs: bool
    runs: int = 1  # equal runs of outputs that are each split, such as gates and then up projections

    def ranges(self, length: int) -> list[slice]:
        run = length // self.runs
        shard = run // self.size
        if shard * self.runs * self.size != length:
            raise ValueError(f"its {length} {'inputs' if self.of_inputs else 'outputs'} do not divide evenly")
        return [slice(start, start + shard) for start in range(self.rank * shard, length, run)]

    def tensor(self, whole: Tensor, axis: int) -> Tensor:
        ranges = self.ranges(whole.shape[axis])
        parts = [whole.narrow(axis, part.start, part.stop - part.start) for part in ranges]
        return parts[0] if len(parts) == 1 else torch.cat(parts, axis)

    def stored(self, whole: Stored, axis: int) -> Stored:
        shape = list(whole.shape)
        shape[axis] = sum(part.stop - part.start for part in self.ranges(shape[axis]))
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


def take_shard(whole: Checkpoint, rank: int, size: int) -> Shard:
    """It shrinks `whole`'s skeleton. Raises ModelLoadError if the model cannot be split so."""
    if whole.scheme.is_foreign or whole.tensors is None:
        raise ModelLoadError(f"its format, {whole.scheme.name}, is read by another package")
    if whole.is_encoder:
        raise ModelLoadError("it is an encoder; run a worker on each GPU instead")
    skeleton = whole.skeleton
    adapter = whole.adapter.fitted_to(skeleton) if whole.adapter else None
    supplies = match_tensors(skeleton, whole.tensors, adapter.replacements if adapter else {})
    styles = _styles(skeleton, size)
    updates = dict(adapter.updates) if adapter else {}
    shapes: dict[str, tuple[int, ...]] = {}
    for path, style in styles.items():
        split = _Split(rank, size, of_inputs=style.startswith("rowwise"))
        try:
            _check_heads(skeleton, path, style, size)
            for name, matrix_split in _splits(skeleton, path, split).items():
                shapes[name] = _shard_matrix(skeleton, supplies, name, matrix_split)
                shapes |= _shard_bias(supplies, name, matrix_split)
            if path in updates:
                of_inputs = split.of_inputs or style == "embedding"  # An embedding's inputs are its rows.
                updates[path] = _shard_update(updates[path], replace(split, of_inputs=of_inputs))
        except ValueError as error:
            raise ModelLoadError(f"{path} cannot be split {size} ways: {error}") from error
    for name, shape in shapes.items():
        skeleton.get_parameter(name).data = torch.empty(shape, device="meta")
    tensors: dict[str, Source] = {}
    for name, supply in supplies.items():
        tensors |= supply.tensors if isinstance(supply, Converted) else {name: supply}
    own_adapter = Adapter(updates, {}) if adapter else None
    return Shard(replace(whole, tensors=tensors, adapter=own_adapter), styles)


def _styles(skeleton: Any, size: int) -> dict[str, Style]:
    """Every expert is split. Dealt out whole, as plans have them, one stream's few would fall unevenly."""
    plan = skeleton.tp_plan or {}
    head = skeleton.get_output_embeddings()
    table = skeleton.get_input_embeddings()
    styles: dict[str, Style] = {}
    for path, module in skeleton.named_modules():
        stated = plan.get(re.sub(r"\.\d+(?=\.|$)", ".*", path))  # A plan has * for a layer's number.
        if expert_projections(module) and not getattr(module, "has_post_expert_norm", False):
            styles[path] = "experts"
        elif stated and module not in (table, head) and not isinstance(module, nn.Embedding):
            style = _linear_style(path, module, stated)
            if style:
                styles[path] = style
    if not styles:
        raise ModelLoadError(f"transformers has no plan for splitting {skeleton.config.model_type}")
    return styles | _vocabulary_styles(skeleton, size)


def _linear_style(path: str, module: nn.Module, stated: str) -> Style | None:
    """None leaves the module whole on every rank."""
    if stated in _REPLICATED:
        return None
    if stated not in _LINEAR_STYLES or type(module) is not nn.Linear:
        raise ModelLoadError(f"its plan splits {path} in a way that is not supported ({stated})")
    if stated == "colwise_gather_output" and module.out_features < _FEWEST_GATHERED:
        return None
    return cast(Style, stated)


def _vocabulary_styles(skeleton: Any, size: int) -> dict[str, Style]:
    """The embeddings and the output layer may be tied, so both are split or neither is."""
    table, head = skeleton.get_input_embeddings(), skeleton.get_output_embeddings()
    if type(head) is not nn.Linear or not isinstance(table, nn.Embedding):
        return {}
    if head.out_features % size or table.num_embeddings % size:
        return {}
    paths = {module: path for path, module in skeleton.named_modules()}
    return {paths[table]: "embedding", paths[head]: "colwise_gather_output"}


def _check_heads(skeleton: Any, path: str, style: Style, size: int) -> None:
    if style != "colwise" or not path.endswith((".q_proj", ".k_proj")):
        return
    attention = skeleton.get_submodule(path.rpartition(".")[0])
    heads, rest = divmod(skeleton.get_submodule(path).out_features, getattr(attention, "head_dim", 1))
    if heads % size and not rest:
        raise ValueError(f"its number of heads is {heads}")


def _splits(skeleton: Any, path: str, split: _Split) -> dict[str, _Split]:
    """For each of the module's matrices."""
    module = skeleton.get_submodule(path)
    projections = expert_projections(module)
    if not projections:
        return {f"{path}.weight": split}
    up, down = projections
    runs = 2 if up.startswith("gate") and getattr(module, "is_concatenated", True) else 1
    return {f"{path}.{up}": replace(split, runs=runs), f"{path}.{down}": replace(split, of_inputs=True)}


def _shard_matrix(skeleton: Any, supplies: dict[str, Supply], name: str, split: _Split) -> tuple[int, ...]:
    """Change a matrix's supply, and return its new shape."""
    shape = MatrixShape.of(skeleton, name)
    axis = -1 if split.of_inputs != shape.is_transposed else -2
    own = split.tensor(skeleton.get_parameter(name).data, axis)
    match supplies.get(name):  # A tied matrix has a supply only under its first name.
        case Stored() as whole:
            supplies[name] = split.stored(whole, axis)
        case Coded() as whole:
            supplies[name] = split.coded(whole, shape.inputs)
        case Converted(parts):
            if shape.count == 1 or any(len(part.shape) != 2 for part in parts.values()):
                raise ValueError("its stored weights are rearranged as they are read")
            # Experts are stored one by one, as [outputs, inputs].
            part_split = replace(split, runs=split.runs * shape.count // len(parts))
            part_axis = 1 if split.of_inputs else 0
            supplies[name] = Converted(
                {key: part_split.stored(part, part_axis) for key, part in parts.items()}
            )
    return tuple(own.shape)


def _shard_bias(supplies: dict[str, Supply], matrix: str, split: _Split) -> dict[str, tuple[int, ...]]:
    """Change the supply of a matrix's bias, if it has one, and return its new shape under its name."""
    name = f"{matrix.removesuffix('weight')}bias" if matrix.endswith(".weight") else f"{matrix}_bias"
    bias = supplies.get(name)
    if bias is None:
        return {}
    if not isinstance(bias, Stored):
        raise ValueError("its stored bias is rearranged as it is read")
    if not split.of_inputs:
        bias = split.stored(bias, -1)
    elif split.rank != 0:  # The ranks' results are added up, so only one adds the bias.
        bias = replace(bias, read=partial(torch.zeros, bias.shape, dtype=bias.dtype))
    supplies[name] = bias
    return {name: bias.shape}


def _shard_update(update: Update, split: _Split) -> Update:
    if not split.of_inputs:
        magnitudes = split.stored(update.magnitudes, 0) if update.magnitudes else None
        return replace(update, up=split.stored(update.up, 0), magnitudes=magnitudes)
    if update.magnitudes:
        raise ValueError("DoRA needs all of its inputs")
    return replace(update, down=split.stored(update.down, 1))


def _regrouped(weights: Weights, shard: int) -> Weights:
    """The same weights, in groups small enough that no split falls inside one."""
    if weights.group == weights.inputs:
        return weights
    return weights.regrouped(math.gcd(weights.group, shard))
