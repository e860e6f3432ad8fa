"""How much memory each part of a model will take, worked out from a copy of it that has no weights."""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import dataclass, field, replace
from typing import Any

import torch
from torch import nn
from transformers.pytorch_utils import Conv1D

from runner.checkpoint.contents import Checkpoint
from runner.kernels.cpu.matrix import chunk_bytes
from runner.model.layers.experts import expert_projections
from runner.model.memory.dry_run import DryRun, dry_run
from runner.model.paged.layers import AttentionLayer, Layer
from runner.model.weights.packing import Packing

_RESIDUAL_COPIES = 3  # of the hidden states, that stay while a block of a layer runs
_USUAL_TOP_K = 8  # for a mixture that calls its own by another name


@dataclass(frozen=True)
class LayerFootprint:
    """A decoder layer. Only its experts can be on another device than the rest of it."""

    name: str
    size: int  # with its experts
    experts: Mapping[str, int]  # the sizes of those that are packed, by module
    caches: tuple[Layer, ...]  # what it keeps between steps, on the paged backend
    adapter_bytes: int = 0  # the room for LoRA adapters, which is never offloaded


@dataclass(frozen=True)
class Footprint:
    """Sizes in bytes, by the names that a device map uses."""

    first: dict[str, int]  # the embeddings, and whatever is tied to them
    layers: list[LayerFootprint]
    last: dict[str, int]  # the final norm and the head
    head: str | None  # the part that computes the logits; an encoder has none
    vocab_size: int
    arithmetic: torch.dtype
    activation_bytes: int  # that a step holds at its peak, for each token
    is_paged: bool
    own_cache_bytes: int  # for a token in all layers of the model's own cache, by its configuration
    tower_bytes: int = 0  # a vision tower's weights and activations, on the first device
    host_experts: Mapping[str, int] = field(default_factory=dict)  # sizes in the CPU's form, by module
    chunk_bytes: int = 0  # of those, that a card holds on their way into its own form

    @property
    def weight_bytes(self) -> int:
        layers = sum(layer.size + layer.adapter_bytes for layer in self.layers)
        return sum(self.first.values()) + layers + sum(self.last.values())

    @property
    def experts(self) -> list[str]:
        return [name for layer in self.layers for name in layer.experts]

    def with_host_experts(self, on_cpu: Packing) -> "Footprint":
        """`on_cpu` is the same model's packing for the CPU's kernels."""
        sizes, chunks = {}, []
        for name in self.experts:
            sizes[name] = sum(on_cpu.sizes[matrix] for matrix in on_cpu.modules[name])
            for matrix in on_cpu.modules[name]:
                count = on_cpu.matrices[matrix].shape.count
                chunks.append(chunk_bytes(count, on_cpu.sizes[matrix] // count))
        return replace(self, host_experts=sizes, chunk_bytes=max(chunks))

    def with_kv_heads_split(self, ranks: int) -> "Footprint":
        """For a tensor-parallel rank, which caches only its own heads."""

        def split(layer: AttentionLayer) -> AttentionLayer:
            return replace(layer, shape=replace(layer.shape, kv_heads=max(1, layer.shape.kv_heads // ranks)))

        return replace(self._with_attention(split), own_cache_bytes=self.own_cache_bytes // ranks)

    def with_quantised_cache(self) -> "Footprint":
        """In every layer. Only the weights can show that one must stay exact."""
        return self._with_attention(lambda layer: replace(layer, quantised=True))

    def _with_attention(self, change: Callable[[AttentionLayer], AttentionLayer]) -> "Footprint":
        layers = []
        for layer in self.layers:
            caches = tuple(change(it) if isinstance(it, AttentionLayer) else it for it in layer.caches)
            layers.append(replace(layer, caches=caches))
        return replace(self, layers=layers)


def measure_footprint(checkpoint: Checkpoint, packing: Packing, *, may_page: bool = True) -> Footprint:
    skeleton, arithmetic = checkpoint.skeleton, packing.target.arithmetic
    config = skeleton.config.get_text_config()
    sizes = _Sizes(skeleton, packing)
    stack = _layer_stack(skeleton)
    survey = dry_run(skeleton, stack, arithmetic) if may_page and not checkpoint.is_encoder else None
    first, last = _outer_parts(skeleton, stack, sizes)
    layers = _layer_footprints(checkpoint, stack, packing, survey or DryRun())
    widest = max(_activation_values(layer, config) for layer in skeleton.get_submodule(stack))
    own_cache_values = 0 if checkpoint.is_encoder else _own_cache_values(config, len(layers))
    return Footprint(
        first,
        layers,
        last,
        head=None if checkpoint.is_encoder else _head_name(skeleton),
        vocab_size=config.vocab_size,
        arithmetic=arithmetic,
        activation_bytes=widest * arithmetic.itemsize,
        is_paged=survey is not None,
        own_cache_bytes=own_cache_values * arithmetic.itemsize,
    )


class _Sizes:
    """The bytes that parameters will be held in."""

    def __init__(self, skeleton: Any, packing: Packing) -> None:
        plain = packing.target.arithmetic.itemsize
        self._by_id = {
            id(parameter): packing.sizes.get(name, parameter.numel() * plain)
            for name, parameter in skeleton.named_parameters()
        }

    def of(self, parameters: Iterable[nn.Parameter]) -> int:
        return sum(self._by_id[id(parameter)] for parameter in parameters)


def _layer_footprints(
    checkpoint: Checkpoint, stack: str, packing: Packing, survey: DryRun
) -> list[LayerFootprint]:
    skeleton, room = checkpoint.skeleton, checkpoint.lora_room
    sizes = _Sizes(skeleton, packing)
    footprints = []
    for index, layer in enumerate(skeleton.get_submodule(stack)):
        name = f"{stack}.{index}"
        experts = {
            path: sum(packing.sizes[matrix] for matrix in packing.modules[path])
            for path, module in layer.named_modules(prefix=name)
            if path in packing.modules and expert_projections(module)
        }
        latent_bytes = survey.latent_values.get(index, 0) * packing.target.arithmetic.itemsize
        size = sizes.of(layer.parameters()) + latent_bytes
        adapter_bytes = room.values_within(name) * packing.target.arithmetic.itemsize if room else 0
        footprints.append(LayerFootprint(name, size, experts, tuple(survey.caches[index]), adapter_bytes))
    return footprints


def _outer_parts(skeleton: Any, stack: str, sizes: _Sizes) -> tuple[dict[str, int], dict[str, int]]:
    """The sizes of the parts before the layers and of those after them. Tied parts stay together."""
    first: dict[str, int] = {}
    last: dict[str, int] = {}
    seen: set[int] = set()
    is_past_layers = False
    for name, parameters in _parts(skeleton, "", stack):
        if name == stack:
            is_past_layers = True
            continue
        own = [parameter for parameter in parameters if id(parameter) not in seen]
        seen.update(map(id, own))
        is_independent = bool(own) and len(own) == len(parameters)
        side = last if is_past_layers and is_independent else first
        side[name] = sizes.of(own)
    return first, last


def _layer_stack(model: nn.Module) -> str:
    """The name of the list of decoder layers."""
    stacks = {name: module for name, module in model.named_modules() if isinstance(module, nn.ModuleList)}
    return str(max(stacks, key=lambda name: sum(it.numel() for it in stacks[name].parameters())))


def _parts(module: nn.Module, prefix: str, stack: str) -> Iterator[tuple[str, list[nn.Parameter]]]:
    """The largest parts that together cover the model, of which `stack` is one."""
    for name, parameter in module.named_parameters(recurse=False):
        yield prefix + name, [parameter]
    for name, _ in module.named_buffers(recurse=False):
        yield prefix + name, []
    for name, child in module.named_children():
        if stack.startswith(f"{prefix}{name}."):
            yield from _parts(child, f"{prefix}{name}.", stack)
        else:
            yield prefix + name, list(child.parameters())


def _head_name(skeleton: Any) -> str:
    head = skeleton.get_output_embeddings()
    return next((str(name) for name, module in skeleton.named_modules() if module is head), "")


def _activation_values(layer: nn.Module, config: Any) -> int:
    """A token's, in the layer's widest block, taken to hold the inputs and outputs of all its products."""
    top_k = getattr(config, "num_experts_per_tok", None) or _USUAL_TOP_K
    blocks = [sum(_product_values(module, top_k) for module in block.modules()) for block in layer.children()]
    return max(blocks, default=0) + _RESIDUAL_COPIES * int(config.hidden_size)


def _product_values(module: Any, top_k: int) -> int:
    if isinstance(module, nn.Linear | Conv1D):
        return sum(module.weight.shape)
    projections = [getattr(module, name) for name in expert_projections(module) or ()]
    return top_k * sum(sum(projection.shape[1:]) for projection in projections)


def _own_cache_values(config: Any, layers: int) -> int:
    """A token's keys and values in every layer, each of which may have heads of its own."""
    if getattr(config, "is_heterogeneous", False):
        return sum(map(_key_and_value_size, config.per_layer_config))
    return layers * _key_and_value_size(config)


def _key_and_value_size(config: Any) -> int:
    heads = getattr(config, "num_attention_heads", None) or 1
    kv_heads = getattr(config, "num_key_value_heads", None) or heads
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return int(2 * kv_heads * head_dim)
