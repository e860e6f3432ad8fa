"""Swaps for recurrent layers: a kernel for the gates before the scan, and one for the gated norm after it."""

import inspect
import math
from collections.abc import Callable
from contextlib import ExitStack
from functools import partial
from itertools import product
from types import MethodType
from typing import Any

import torch
from torch import Tensor, nn
from torch.nn.functional import softplus

from runner.kernels.cuda.gates import GatedNorm, delta_gates, gated_norm, step_sizes
from runner.model.layers.lazy_tensor import plain
from runner.model.layers.rebind import names_reached, own_forward, rebound, replace_forward, shadow
from runner.model.paged.mixers import DELTA_RULES, STATE_SPACE
from runner.model.swaps.dataflow import Dataflow, watch
from runner.model.swaps.lazy import Lazy, is_lazy
from runner.model.swaps.likeness import agree, random_input

# What transformers' delta rule layers do to a projection to make it a log decay.
_TO_LOG_DECAY = (Tensor.float, torch.add, softplus, torch.mul)


def fuse_gated_norms(model: nn.Module, undo: ExitStack) -> bool:
    fused_any = False
    for module in model.modules():
        norm = _as_gated_norm(module)
        if norm is not None:
            replace_forward(module, partial(_normalise, norm), undo)
            fused_any = True
    return fused_any


def fuse_gates(model: nn.Module, step: Callable[[], object], undo: ExitStack) -> bool:
    """A layer's input projections and its rates become `Lazy`, so that they reach the kernels as they are."""
    mixers = [module for module in model.modules() if _scan_names(module)]
    if not mixers:
        return False
    flow = watch(model, step)
    for mixer in mixers:
        log_rates = getattr(mixer, "A_log", None)
        if log_rates is not None and log_rates.is_cuda:  # An offloaded one is another tensor at each call.
            shadow(mixer, "A_log", Lazy.constant(log_rates.data), undo)
            for projection in _input_projections(mixer, flow):
                undo.enter_context(projection.register_forward_hook(_make_lazy))
        forward = own_forward(mixer).__func__
        scans = inspect.unwrap(forward).__globals__
        fused = {name: partial(_FUSED_SCANS[name], scans[name]) for name in _scan_names(mixer)}
        replace_forward(mixer, MethodType(rebound(forward, fused), mixer), undo)
    return True


def _delta_rule(
    scan: Callable[..., Any], *heads: Tensor, g: Tensor, beta: Tensor, **settings: Any
) -> tuple[Tensor, None]:
    """The result is `Lazy` too. The layer passes it alone to `torch.cat`, which would copy it."""
    if is_lazy(g, *_TO_LOG_DECAY) and is_lazy(beta, torch.sigmoid):
        _, addition, _, multiplication = g.operations
        (bias,), (rates,) = addition.operands, multiplication.operands
        log_decay, beta = delta_gates(g.source, plain(bias), plain(rates), beta.source)
        g, beta = log_decay[None], beta[None]
    output, _ = scan(*heads, g=g, beta=beta, **settings)
    return Lazy.of(output), None


def _state_space(scan: Callable[..., Any], x: Tensor, dt: Tensor, *others: Tensor, **settings: Any) -> Tensor:
    if settings.get("dt_bias") is not None and settings.pop("dt_softplus", False):
        limits = settings.pop("dt_limit", (0.0, math.inf))
        dt = step_sizes(plain(dt), settings.pop("dt_bias"), limits)[None]
    return Lazy.of(scan(x, dt, *others, **settings))


_FUSED_SCANS: dict[str, Callable[..., Any]] = {
    **dict.fromkeys(DELTA_RULES, _delta_rule),
    STATE_SPACE: _state_space,
}


def _scan_names(module: nn.Module) -> set[str]:
    """The names under which the module's forward finds a scan."""
    forward = type(module).forward
    if not inspect.isfunction(inspect.unwrap(forward)):
        return set()
    return names_reached(forward) & _FUSED_SCANS.keys()


def _input_projections(mixer: nn.Module, flow: Dataflow) -> list[nn.Module]:
    """Its children that read what the first one does, and whose output no other module is given."""
    children = set(mixer.children())
    calls = [call for call in flow.calls if call.module in children and isinstance(call.output, Tensor)]
    module_inputs = {id(call.input) for call in flow.calls}
    return [it.module for it in calls if it.input is calls[0].input and id(it.output) not in module_inputs]


def _make_lazy(_module: nn.Module, _args: Any, output: Tensor) -> Tensor:
    return Lazy.of(output)


def _normalise(norm: GatedNorm, x: Tensor, gate: Tensor) -> Tensor:
    """A gate that has only been reshaped is read where it lies."""
    return gated_norm(norm, plain(x), gate.source if is_lazy(gate) else plain(gate))


def _as_gated_norm(module: nn.Module) -> GatedNorm | None:
    """The kind of gated norm that computes what `module` does, if one does."""
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(epsilon, float) or [name for name, _ in module.named_parameters()] != ["weight"]:
        return None
    weight = module.get_parameter("weight")
    takes_gate = len(inspect.signature(type(module).forward).parameters) == 3
    if not takes_gate or weight.ndim != 1 or not weight.is_cuda:
        return None
    size = getattr(module, "group_size", None) or len(weight)
    # A mean tells it from a layer norm, a slope from a norm over other groups, and a faint row tests epsilon.
    x, gate = random_input(2, 1, 2, len(weight)) + torch.linspace(0, 3, len(weight))
    x[:, 1] *= epsilon**0.5
    for gate_first, is_silu in product((False, True), (True, False)):
        norm = GatedNorm(weight, epsilon, size, gate_first, is_silu)
        if agree(own_forward(module), partial(gated_norm, norm), x.to(weight), gate.to(weight)):
            return norm
    return None
