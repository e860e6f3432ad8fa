"""Takes the place of accelerate's hooks in a model that is split over cards, with nothing offloaded.

accelerate hooks every module that has weights, and copies the rotary angles again for each layer. That
doubles a step's time in Python, and no CUDA graph can hold a copy between cards.
"""

from collections import UserDict
from collections.abc import Callable, Collection, Iterator
from contextlib import ExitStack
from typing import Any

import torch
from accelerate.hooks import AlignDevicesHook, ModelHook
from torch import Tensor, nn

from runner.kernels.capture import hand_over
from runner.model.layers.rebind import shadow
from runner.model.passes import input_device

_HOOK = "_hf_hook"

# What has been copied in this pass: a tensor's id and a card, to the tensor and its copy there.
Copies = dict[tuple[int, torch.device], tuple[Tensor, Tensor]]


class _Handover(ModelHook):  # type: ignore[misc]
    """Brings a module's arguments to its card."""

    def __init__(self, device: torch.device, skipped: Collection[str], copies: Copies) -> None:
        self.execution_device = device
        self._skipped = skipped
        self._copies = copies

    def pre_forward(self, module: nn.Module, *args: Any, **kwargs: Any) -> tuple[Any, Any]:
        device, copies = self.execution_device, self._copies
        named = {name: value for name, value in kwargs.items() if name not in self._skipped}
        found: dict[int, Tensor] = {}
        _replace((args, named), device, lambda tensor: found.setdefault(id(tensor), tensor))
        new = [tensor for key, tensor in found.items() if (key, device) not in copies]
        for tensor, copy in zip(new, hand_over(new, device), strict=True):
            copies[id(tensor), device] = tensor, copy
        args, named = _replace((args, named), device, lambda tensor: copies[id(tensor), device][1])
        return args, kwargs | named


def hand_over_directly(model: nn.Module, undo: ExitStack) -> bool:
    """A swap. Only the modules at which a pass changes cards keep a hook that does anything."""
    hooks = {module: _hook_of(module) for module in model.modules() if _hook_of(module)}
    only_move_inputs = all(type(hook) is AlignDevicesHook and not hook.offload for hook in hooks.values())
    if not hooks or not only_move_inputs:
        return False
    copies: Copies = {}
    entered = set(_outermost(model, None))
    for module, hook in hooks.items():
        own = _Handover(_card(hook), _skipped_keys(hook), copies) if module in entered else ModelHook()
        shadow(module, _HOOK, own, undo)
    undo.enter_context(model.register_forward_hook(lambda *_: copies.clear(), always_call=True))
    return True


def leave_logits(model: Any, undo: ExitStack) -> None:
    """Keep accelerate from moving `logits_to_keep` to the first card, and the logits back there.

    After the next pass, `rows_device` says where `logits_to_keep` must be.
    """
    hook = _hook_of(model)
    if isinstance(hook, AlignDevicesHook):
        shadow(hook, "skip_keys", [*_skipped_keys(hook), "logits"], undo)

        def note(_: nn.Module, __: Any, output: Any) -> None:
            model._hidden_device = output[0].device

        undo.enter_context(model.get_decoder().register_forward_hook(note))


def rows_device(model: nn.Module) -> torch.device:
    """Where the last hidden states are, from which `logits_to_keep` picks."""
    return getattr(model, "_hidden_device", None) or input_device(model)


def has_accelerate_hooks(model: nn.Module) -> bool:
    hooks = map(_hook_of, model.modules())
    return any(hook and type(hook) not in (ModelHook, _Handover) for hook in hooks)


def _outermost(parent: nn.Module, device: torch.device | None) -> Iterator[nn.Module]:
    """The hooked modules whose arguments may come from another card than `device`, their parent's."""
    for child in parent.children():
        hook = _hook_of(child)
        own = _card(hook) if hook and type(child).forward is not nn.Module.forward else device
        if own != device:
            yield child
        yield from _outermost(child, own)


def _hook_of(module: nn.Module) -> Any:
    """accelerate keeps it under a private name."""
    return getattr(module, _HOOK, None)


def _card(hook: Any) -> torch.device:
    return torch.empty(0, device=hook.execution_device).device


def _skipped_keys(hook: Any) -> list[str]:
    own = [hook.skip_keys] if isinstance(hook.skip_keys, str) else hook.skip_keys or ()
    return [*own, "logits_to_keep"]


def _replace(value: Any, device: torch.device, replacement: Callable[[Tensor], Tensor]) -> Any:
    """`value`, with a replacement for each tensor in it that is not on `device`."""
    if isinstance(value, Tensor):
        return value if value.device == device else replacement(value)
    if type(value) in (tuple, list):
        return type(value)([_replace(each, device, replacement) for each in value])
    if type(value) is dict:
        return {name: _replace(each, device, replacement) for name, each in value.items()}
    if isinstance(value, UserDict):  # keys and values that layers share, and so changed in place
        value.update(_replace(value.data, device, replacement))
    return value
