"""Plans which of a model's weights become packed matrices, and how large everything will then be."""

import math
from collections import defaultdict
from collections.abc import Collection, Iterable, Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from runner.checkpoint.adapters import Adapter
from runner.checkpoint.completeness import mismatch
from runner.checkpoint.contents import Checkpoint
from runner.checkpoint.formats.coded import DECODING_ERRORS, Coded
from runner.checkpoint.matching import Converted, Supply, match_tensors
from runner.checkpoint.storage.tensors import Stored
from runner.errors import ModelLoadError, summary
from runner.kernels.weights import Weights
from runner.model.layers.experts import expert_projections
from runner.model.layers.packer import Packer, output_quantization
from runner.model.weights.transformers_loader import modules_kept_in_float32


@dataclass(frozen=True)
class MatrixShape:
    """How a parameter holds a matrix, or one for each of `count` experts."""

    count: int
    outputs: int
    inputs: int
    is_transposed: bool

    @classmethod
    def of(cls, skeleton: nn.Module, name: str) -> "MatrixShape":
        owner, _, attribute = name.rpartition(".")
        module = skeleton.get_submodule(owner)
        parameter = getattr(module, attribute)
        is_experts = parameter.ndim == 3 and expert_projections(module) is not None
        is_transposed = isinstance(module, Conv1D) or (is_experts and getattr(module, "is_transposed", True))
        sizes: list[int] = [1, *parameter.shape]
        *experts, rows, columns = sizes
        outputs, inputs = (columns, rows) if is_transposed else (rows, columns)
        return cls(math.prod(experts), outputs, inputs, is_transposed)


@dataclass(frozen=True)
class MatrixPlan:
    shape: MatrixShape
    bias: str | None  # the parameter that is packed with it
    quantization: str  # for weights that are stored plain


@dataclass(frozen=True)
class PackingTarget:
    """What the weights are packed for."""

    arithmetic: torch.dtype
    quantization: str
    device: str  # "cpu" or "cuda"
    native: bool  # whether that device has our kernels
    on_disk: tuple[str, ...] = ()  # modules that accelerate keeps there, which must have plain weights


@dataclass(frozen=True)
class Packing:
    """Everything is keyed by the first name of a parameter."""

    target: PackingTarget
    supplies: Mapping[str, Supply] = field(default_factory=dict)
    matrices: Mapping[str, MatrixPlan] = field(default_factory=dict)
    modules: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # to replace, and their matrices
    sizes: Mapping[str, int] = field(default_factory=dict)  # in bytes, of what is not held as plain floats
    adapter: Adapter | None = None


def plan_packing(checkpoint: Checkpoint, target: PackingTarget) -> Packing:
    """Raises ModelLoadError if the files do not hold the model that they describe."""
    skeleton = checkpoint.skeleton
    adapter = checkpoint.adapter.fitted_to(skeleton) if checkpoint.adapter else None
    if checkpoint.scheme.is_foreign:
        if adapter and not adapter.is_plain_lora:
            raise ModelLoadError(
                f"only a plain LoRA can be applied over {checkpoint.scheme.name}; choose another base"
            )
        return Packing(target, sizes=_foreign_sizes(checkpoint), adapter=adapter)

    supplies: dict[str, Supply] = {}
    if checkpoint.tensors is not None:
        supplies = match_tensors(skeleton, checkpoint.tensors, adapter.replacements if adapter else {})
    outlines = {name: _outline(skeleton, name, it) for name, it in supplies.items() if isinstance(it, Coded)}
    matrices, modules = _choose_matrices(skeleton, target, quantised=set(outlines))
    for name, plan in matrices.items():
        if name not in outlines:
            outlines[name] = _plain_outline(plan.shape, supplies.get(name), checkpoint.stated_dtype)
    sizes = _packed_sizes(matrices, outlines, target)
    if adapter:
        for path, update in adapter.updates.items():
            if f"{path}.weight" in sizes:
                sizes[f"{path}.weight"] += update.values * target.arithmetic.itemsize
    return Packing(target, supplies, matrices, modules, sizes, adapter)


def _packed_sizes(
    matrices: Mapping[str, MatrixPlan], outlines: Mapping[str, list[Weights]], target: PackingTarget
) -> dict[str, int]:
    packer = Packer(target.arithmetic, native=target.native)
    by_kind: dict[object, int] = {}  # Meta tensors are slow, and most matrices are alike.
    sizes = {}
    for name, plan in matrices.items():
        kind = (outlines[name][0].kind, plan.shape, plan.quantization)
        if kind not in by_kind:
            by_kind[kind] = packer.size(outlines[name], target.device, plan.quantization)
        sizes[name] = by_kind[kind]
    return sizes


def _choose_matrices(
    skeleton: Any, target: PackingTarget, quantised: set[str]
) -> tuple[dict[str, MatrixPlan], dict[str, tuple[str, ...]]]:
    """The parameters to pack, and the modules to replace. The files hold those in `quantised` as codes."""
    first_names = {id(parameter): name for name, parameter in skeleton.named_parameters()}
    users = defaultdict(list)  # by parameter, the paths of the modules that share it
    for path, module in skeleton.named_modules(remove_duplicate=False):
        for parameter in module.parameters(recurse=False):
            users[first_names[id(parameter)]].append(path)

    plans: dict[str, dict[str, MatrixPlan]] = defaultdict(dict)  # by parameter, then by module
    replaceable: dict[str, list[str]] = defaultdict(list)  # by module, its matrices
    worth_packing = set(quantised)
    for path, module in skeleton.named_modules(remove_duplicate=False):
        if _is_within(path, target.on_disk):
            continue
        for weight, bias in _matrices_of(module):
            name = first_names[id(weight)]
            bias_name = None if bias is None else first_names[id(bias)]
            if bias_name and len(users[bias_name]) > 1:
                continue
            quantization = _quantization(skeleton, path, module, target.quantization)
            plans[name][path] = MatrixPlan(MatrixShape.of(skeleton, name), bias_name, quantization)
            replaceable[path].append(name)
            if quantization != "none" or _is_faster_packed(weight, target):
                worth_packing.add(name)

    packable = {name for name in plans if _suits_all_users(skeleton, plans[name], users[name])}
    modules = {
        path: tuple(names)
        for path, names in replaceable.items()
        if worth_packing.intersection(names) and packable.issuperset(names)
    }
    # Where an embedding is tied to the head, the head comes last and its plan decides.
    matrices = {name: list(plans[name].values())[-1] for names in modules.values() for name in names}
    return matrices, modules


def _is_within(path: str, modules: Iterable[str]) -> bool:
    return any(not module or f"{path}.".startswith(f"{module}.") for module in modules)


def _is_faster_packed(weight: nn.Parameter, target: PackingTarget) -> bool:
    """A GPU multiplies plain weights as they are, but only packed experts can be captured in a graph."""
    return target.native and (target.device == "cpu" or weight.ndim == 3)


def _suits_all_users(skeleton: Any, plans: Mapping[str, MatrixPlan], users: Collection[str]) -> bool:
    """A shared parameter is packed only if all its modules can be replaced, and they add the same bias."""
    biases = {plan.bias for path, plan in plans.items() if not _is_embedding(skeleton.get_submodule(path))}
    return len(plans) == len(users) and len(biases) <= 1


def _matrices_of(module: Any) -> Iterator[tuple[nn.Parameter, nn.Parameter | None]]:
    """Its weights and biases, if a packed module can stand in for it."""
    if type(module) in (nn.Linear, Conv1D):  # Exact types, since a subclass may compute anything.
        yield module.weight, module.bias
    elif _is_embedding(module):
        yield module.weight, None
    else:
        for name in expert_projections(module) or ():
            yield getattr(module, name), getattr(module, f"{name}_bias", None)


def _is_embedding(module: nn.Module) -> bool:
    """Whether it only looks rows up, and perhaps scales them as Gemma's does."""
    if not isinstance(module, nn.Embedding) or module.max_norm is not None:
        return False
    return type(module) is nn.Embedding or hasattr(module, "embed_scale")


def _quantization(skeleton: Any, path: str, module: nn.Module, asked: str) -> str:
    if asked == "none" or _is_embedding(module):
        return "none"
    if module is skeleton.get_output_embeddings():
        return output_quantization(asked)
    is_delicate = not modules_kept_in_float32(skeleton).isdisjoint(path.split("."))
    return "none" if is_delicate or _is_router(skeleton, path, module) else asked


def _is_router(skeleton: Any, path: str, module: nn.Module) -> bool:
    """Whether it has an output for each of the experts beside it."""
    siblings = skeleton.get_submodule(path.rpartition(".")[0]).children()
    expert_counts = [len(sibling.down_proj) for sibling in siblings if expert_projections(sibling)]
    return getattr(module, "out_features", None) in expert_counts


def _outline(skeleton: Any, name: str, coded: Coded) -> list[Weights]:
    """What `coded` will be read as, in meta tensors. Raises ModelLoadError unless that fits the parameter."""
    shape = MatrixShape.of(skeleton, name)
    try:
        stack = coded.outline(shape.inputs)
    except DECODING_ERRORS as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else summary(error)
        raise mismatch(skeleton, [name], reason) from error
    shapes = {tuple(weights.values.shape) for weights in stack}
    if len(stack) != shape.count or shapes != {(shape.outputs, shape.inputs)}:
        raise mismatch(skeleton, [name])
    return stack


def _plain_outline(shape: MatrixShape, supply: Supply | None, stated: torch.dtype | None) -> list[Weights]:
    dtype = stated or torch.float32
    if isinstance(supply, Converted):
        dtype = next(iter(supply.tensors.values())).dtype
    elif isinstance(supply, Stored):
        dtype = supply.dtype
    return [Weights(torch.empty((shape.outputs, shape.inputs), dtype=dtype, device="meta"))] * shape.count


def _foreign_sizes(checkpoint: Checkpoint) -> dict[str, int]:
    """Another package keeps each layer at its stored size, but for compressed-tensors, which expands it."""
    if checkpoint.scheme.name == "compressed-tensors":
        return {}
    parameters = dict(checkpoint.skeleton.named_parameters())
    sizes: dict[str, int] = defaultdict(int)
    quantised = set()
    for key, tensor in (checkpoint.tensors or {}).items():
        weight = _enclosing_weight(key, parameters)
        if weight:
            sizes[weight] += tensor.nbytes
            if key not in parameters:
                quantised.add(weight)
    return {name: sizes[name] for name in quantised}


def _enclosing_weight(key: str, parameters: Collection[str]) -> str | None:
    """The weight of the innermost module that has one and holds the tensor `key`."""
    module = key
    while "." in module:
        module = module.rpartition(".")[0]
        if f"{module}.weight" in parameters:
            return f"{module}.weight"
    return None
