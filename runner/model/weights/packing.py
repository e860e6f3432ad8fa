"""Plans which of a model's weights become packed matrices, and how large everything will then be."""

import math
from collections import defaultdict
from collections.abc import Iterator, Mapping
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
from runner.errors import ModelLoadError
from runner.kernels.weights import Weights
from runner.model.layers.experts import expert_projections
from runner.model.layers.packer import Packer, output_quantization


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
        *count, rows, columns = sizes
        return cls(math.prod(count), *((columns, rows) if is_transposed else (rows, columns)), is_transposed)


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
    on_disk: tuple[
        str, ...
    ] = ()  # modules that accelerate keeps there, which it can do only with plain weights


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
    adapter = checkpoint.adapter and checkpoint.adapter.fitted_to(skeleton)
    if checkpoint.scheme.is_foreign:
        if adapter and (adapter.replacements or any(it.magnitudes for it in adapter.updates.values())):
            raise ModelLoadError(
                f"only a plain LoRA can be applied over {checkpoint.scheme.name}; choose another base"
            )
        return Packing(target, sizes=_foreign_sizes(checkpoint), adapter=adapter)
    supplies: dict[str, Supply] = {}
    if checkpoint.tensors is not None:
        supplies = match_tensors(skeleton, checkpoint.tensors, adapter.replacements if adapter else {})
    outlines = {name: _outline(skeleton, name, it) for name, it in supplies.items() if isinstance(it, Coded)}
    matrices, modules = _choose(skeleton, target, set(outlines))

    packer, sizes, known = Packer(target.arithmetic, native=target.native), {}, dict[object, int]()
    for name, plan in matrices.items():
        stack = outlines.get(name) or _plain_outline(plan.shape, supplies.get(name), checkpoint.stated_dtype)
        if (kind := (stack[0].kind, plan.shape, plan.quantization)) not in known:
            known[kind] = packer.size(stack, target.device, plan.quantization)
        sizes[name] = known[kind]
    for path, update in adapter.updates.items() if adapter else ():
        if f"{path}.weight" in sizes:
            sizes[f"{path}.weight"] += update.values * target.arithmetic.itemsize
    return Packing(target, supplies, matrices, modules, sizes, adapter)


def _choose(
    skeleton: Any, target: PackingTarget, coded: set[str]
) -> tuple[dict[str, MatrixPlan], dict[str, tuple[str, ...]]]:
    """A parameter is packed only if every module that shares it can be replaced."""
    first = {id(parameter): name for name, parameter in skeleton.named_parameters()}
    users = defaultdict(list)
    for path, module in skeleton.named_modules(remove_duplicate=False):
        for parameter in module.parameters(recurse=False):
            users[first[id(parameter)]].append(path)

    offers: dict[str, dict[str, MatrixPlan]] = defaultdict(dict)  # by parameter, then by module
    modules: dict[str, tuple[str, ...]] = {}
    wanted = set(coded)
    for path, module in skeleton.named_modules(remove_duplicate=False):
        if any(not key or f"{path}.".startswith(f"{key}.") for key in target.on_disk):
            continue
        for weight, bias in _matrices_of(module):
            name, bias_name = first[id(weight)], None if bias is None else first[id(bias)]
            if bias_name is None or len(users[bias_name]) == 1:
                quantization = _quantization(skeleton, path, module, target.quantization)
                offers[name][path] = MatrixPlan(MatrixShape.of(skeleton, name), bias_name, quantization)
                modules[path] = (*modules.get(path, ()), name)
                # A GPU multiplies plain weights as they are, but packed experts can be captured in a graph.
                if quantization != "none" or (target.native and (target.device == "cpu" or weight.ndim == 3)):
                    wanted.add(name)

    def is_agreed(name: str) -> bool:
        biases = [
            plan.bias for path, plan in offers[name].items() if not _is_table(skeleton.get_submodule(path))
        ]
        return len(offers[name]) == len(users[name]) and len(set(biases)) <= 1

    modules = {
        path: own for path, own in modules.items() if wanted.intersection(own) and all(map(is_agreed, own))
    }
    # Where an embedding is tied to the head, the head comes last and decides.
    return {name: list(offers[name].values())[-1] for own in modules.values() for name in own}, modules


def _matrices_of(module: Any) -> Iterator[tuple[nn.Parameter, nn.Parameter | None]]:
    """Its weights and biases, if a packed module can stand in for it."""
    if type(module) in (nn.Linear, Conv1D):  # Exact types, since a subclass may compute anything.
        yield module.weight, module.bias
    elif _is_table(module):
        yield module.weight, None
    else:
        for name in expert_projections(module) or ():
            yield getattr(module, name), getattr(module, f"{name}_bias", None)


def _is_table(module: nn.Module) -> bool:
    """Whether it only looks rows up, and perhaps scales them as Gemma's does."""
    if not isinstance(module, nn.Embedding) or module.max_norm is not None:
        return False
    return type(module) is nn.Embedding or hasattr(module, "embed_scale")


def _quantization(skeleton: Any, path: str, module: nn.Module, asked: str) -> str:
    if asked == "none" or _is_table(module):
        return "none"
    if module is skeleton.get_output_embeddings():
        return output_quantization(asked)
    siblings = skeleton.get_submodule(path.rpartition(".")[0]).children()
    counts = [len(it.down_proj) for it in siblings if expert_projections(it)]
    is_router = getattr(module, "out_features", None) in counts
    return "none" if is_router or set(path.split(".")) & set(skeleton._keep_in_fp32_modules or ()) else asked


def _outline(skeleton: Any, name: str, coded: Coded) -> list[Weights]:
    shape = MatrixShape.of(skeleton, name)
    try:
        stack = coded.outline(shape.inputs)
    except DECODING_ERRORS as error:
        reason = f"it lacks {error}" if isinstance(error, KeyError) else str(error).splitlines()[0]
        raise mismatch(skeleton, [name], reason) from error
    if len(stack) != shape.count or any(it.values.shape != (shape.outputs, shape.inputs) for it in stack):
        raise mismatch(skeleton, [name])
    return stack


def _plain_outline(shape: MatrixShape, supply: Supply | None, stated: torch.dtype | None) -> list[Weights]:
    stored = next(iter(supply.tensors.values())) if isinstance(supply, Converted) else supply
    dtype = stored.dtype if isinstance(stored, Stored) else stated or torch.float32
    return [Weights(torch.empty((shape.outputs, shape.inputs), dtype=dtype, device="meta"))] * shape.count


def _foreign_sizes(checkpoint: Checkpoint) -> dict[str, int]:
    """Another package keeps each layer at its stored size, but for compressed-tensors, which expands it."""
    if checkpoint.scheme.name == "compressed-tensors":
        return {}
    names, sizes = dict(checkpoint.skeleton.named_parameters()), defaultdict[str, int](int)
    quantised = set()
    for key, tensor in (checkpoint.tensors or {}).items():
        words = key.split(".")
        owners = (".".join([*words[:end], "weight"]) for end in range(len(words) - 1, 0, -1))
        if owner := next((name for name in owners if name in names), None):
            sizes[owner] += tensor.nbytes
            quantised.update([] if key in names else [owner])
    return {name: sizes[name] for name in quantised}
