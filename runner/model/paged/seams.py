"""Routes whatever a model's layers keep between steps to the `paged_step` that its forward is given."""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from functools import cache, partial
from types import FunctionType, MethodType
from typing import Any

import torch
from torch import Tensor, nn

from runner.kernels.capture import hand_over
from runner.model.layers.rebind import names_reached, rebound, replace_forward, shadow
from runner.model.paged.attention import Latent
from runner.model.paged.mixers import STAND_INS


class _Pass:
    """The arguments of the forward pass that one model is in, for layers that are not handed them."""

    def __init__(self) -> None:
        self._arguments: dict[str, Any] = {}

    def begin(self, _: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
        self._arguments = kwargs

    def end(self, *_: Any) -> None:
        self._arguments = {}

    def call(self, stand_in: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
        return stand_in(self._arguments["paged_step"], *args, **kwargs)

    def lend_positions(self, module: nn.Module, args: Any, kwargs: dict[str, Any]) -> tuple[Any, Any]:
        name = "cache" if "cache" in kwargs else "past_key_values"
        device = (args[0] if args else kwargs["hidden_states"]).device
        positions = self._arguments["position_ids"]
        if positions.device != device:
            (positions,) = hand_over([positions], device)
        return args, kwargs | {name: _Positions(positions[0])}


class _Positions:
    """The cache of a layer that takes its tokens' positions to be `arange(tokens) + cache's length`."""

    def __init__(self, positions: Tensor) -> None:
        self._offsets = positions - torch.arange(len(positions), device=positions.device)

    def get_seq_length(self, *_: Any) -> Tensor:
        return self._offsets

    def update(self, keys: Tensor, values: Tensor, *_: Any, **__: Any) -> tuple[Tensor, Tensor]:
        return keys, values


def open_seams(model: nn.Module, undo: ExitStack) -> None:
    """Latents, recurrences and positions; attention has a registry. Closing `undo` restores the model."""
    current = _Pass()
    stand_ins = {name: partial(current.call, stand_in) for name, stand_in in STAND_INS.items()}
    needs_pass = False
    for module in list(model.modules()):
        expand_kv = getattr(module, "expand_kv", None)
        if callable(expand_kv):
            latent = Latent(expand_kv)
            module.latent = latent
            undo.callback(delattr, module, "latent")
            shadow(module, "expand_kv", latent.forward, undo)
        if not _names(type(module).forward).isdisjoint(stand_ins):
            forward = MethodType(rebound(type(module).forward, stand_ins), module)
            replace_forward(module, forward, undo)
            needs_pass = True
        if counts_cached_tokens(module):
            undo.enter_context(module.register_forward_pre_hook(current.lend_positions, with_kwargs=True))
            needs_pass = True
    if needs_pass:
        undo.enter_context(model.register_forward_pre_hook(current.begin, with_kwargs=True))
        undo.enter_context(model.register_forward_hook(current.end, always_call=True))


def counts_cached_tokens(module: nn.Module) -> bool:
    """Whether it is attention that goes by its cache's length, as Llama 4's temperature does."""
    names = _names(type(module).forward)
    return {"get_seq_length", "ALL_ATTENTION_FUNCTIONS", "arange"} <= names


@cache
def _names(forward: Any) -> set[str]:
    return names_reached(forward) if isinstance(inspect.unwrap(forward), FunctionType) else set()
