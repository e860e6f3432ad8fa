"""How much memory each part of a model will take, worked out from a copy of it that has no weights."""

from collections.abc import Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import torch
from torch import nn

from runner.kernels.layer_cache import token_bytes
from runner.kernels.paged import HeadShape


@dataclass(frozen=True)
class LayerFootprint:
    """A decoder layer, which is never split between devices."""

    name: str
    size: int


@dataclass(frozen=True)
class Footprint:
    """Sizes in bytes, by the names that a device map uses."""

    first: dict[str, int]  # the embeddings, and whatever is tied to them
    layers: list[LayerFootprint]
    last: dict[str, int]  # the final norm and the head
    token_bytes: int  # of cache, for one token in one layer
    exact_token_bytes: int  # the same without KV_CACHE_DTYPE, which the padded backend ignores
    vocab_size: int
    tower_bytes: int = 0  # a vision tower's weights and activations, on the first device

    @property
    def weight_bytes(self) -> int:
        return sum(self.first.values()) + sum(layer.size for layer in self.layers) + sum(self.last.values())


def measure_footprint(
    skeleton: Any, sizes: Mapping[str, int], arithmetic: torch.dtype, cache_dtype: torch.dtype
) -> Footprint:
    """`sizes` has the bytes of each parameter that will not be held plain, in the type of the arithmetic."""
    plain = arithmetic.itemsize
    by_id = {id(it): sizes.get(name, it.numel() * plain) for name, it in skeleton.named_parameters()}

    def size(parameters: Iterable[nn.Parameter]) -> int:
        return sum(by_id[id(parameter)] for parameter in parameters)

    stack = _layer_stack(skeleton)
    layers = [
        LayerFootprint(f"{stack}.{index}", size(layer.parameters()))
        for index, layer in enumerate(skeleton.get_submodule(stack))
    ]
    first: dict[str, int] = {}
    last: dict[str, int] = {}
    seen: set[int] = set()
    past_layers = False
    for name, parameters in _parts(skeleton, "", stack):
        if name == stack:
            past_layers = True
            continue
        own = [parameter for parameter in parameters if id(parameter) not in seen]
        seen.update(map(id, own))
        side = last if past_layers and own and len(own) == len(parameters) else first
        side[name] = size(own)
    vocab_size = skeleton.config.get_text_config().vocab_size
    cached, exact = (_token_bytes(skeleton.config, dtype) for dtype in (cache_dtype, arithmetic))
    return Footprint(first, layers, last, cached, exact, vocab_size)


def _layer_stack(model: nn.Module) -> str:
    modules: dict[str, nn.Module] = dict(model.named_modules())
    stacks = [name for name, module in modules.items() if isinstance(module, nn.ModuleList)]
    return max(stacks, key=lambda name: _count(modules[name]))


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


def _count(module: nn.Module) -> int:
    return sum(parameter.numel() for parameter in module.parameters())


def _token_bytes(config: Any, dtype: torch.dtype) -> int:
    """The mean over the layers, which may each have heads of their own."""
    text = config.get_text_config()
    layers = text.per_layer_config if getattr(text, "is_heterogeneous", False) else [text]
    return -(-sum(token_bytes(_head_shape(layer), dtype) for layer in layers) // len(layers))


def _head_shape(config: Any) -> HeadShape:
    heads = getattr(config, "num_attention_heads", None) or 1
    head_dim = getattr(config, "head_dim", None) or config.hidden_size // heads
    return HeadShape(getattr(config, "num_key_value_heads", None) or heads, head_dim, head_dim)
