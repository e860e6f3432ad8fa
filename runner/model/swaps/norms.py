"""Swaps a Triton kernel in for RMS norms, and for the addition to the residual that comes before each."""

import inspect
from contextlib import ExitStack
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.kernels.cuda.fused import add_rms_norm, rms_norm
from runner.kernels.paged import RmsNorm
from runner.model.layers.rebind import own_forward, replace_forward
from runner.model.swaps.dataflow import ADDITIONS, Dataflow
from runner.model.swaps.likeness import agree, random_input


class FusedNorm:
    """The forward of an RMS norm."""

    def __init__(self, norm: RmsNorm) -> None:
        self.norm = norm
        self._settings = norm._asdict()
        self._ready: tuple[Tensor, Tensor] | None = None  # a sum, and its norm

    def __call__(self, x: Tensor) -> Tensor:
        ready, self._ready = self._ready, None
        return ready[1] if ready and ready[0] is x else rms_norm(x, **self._settings)

    def add(self, one: Tensor, other: Tensor) -> Tensor:
        """Return the sum, and keep its norm for the call that follows."""
        self._ready = add_rms_norm(one, other, **self._settings)
        return self._ready[0]


class _Branch:
    """The output of attention or an MLP. Adding it to the residual also computes the norm that comes next.

    The layer's own forward does the adding, so no layer is written again here.
    """

    def __init__(self, values: Tensor, norm: FusedNorm) -> None:
        self._values = values
        self._norm = norm

    def __add__(self, residual: Tensor) -> Tensor:
        return self._norm.add(residual, self._values)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func not in ADDITIONS or not isinstance(args[0], Tensor):
            return NotImplemented
        residual, branch = args
        return branch + residual


def fuse_norms(model: nn.Module, undo: ExitStack) -> bool:
    fused_any = False
    for module in model.modules():
        norm = _fused_norm(module)
        if norm is not None:
            replace_forward(module, norm, undo)
            fused_any = True
    return fused_any


def fuse_residuals(flow: Dataflow, undo: ExitStack) -> bool:
    """Wherever a module's output is added to something, and the sum goes straight to a fused norm."""
    norms = {}  # by their input
    for call in flow.calls:
        if isinstance(own_forward(call.module), FusedNorm):
            norms[id(call.input)] = own_forward(call.module)
    fused_any = False
    for terms, total in flow.sums:
        norm = norms.get(id(total))
        if norm is None or any((term.shape, term.dtype) != (total.shape, total.dtype) for term in terms):
            continue
        # The later of the two terms is the branch, and the outermost module that returns it is its source.
        sources = [call.module for call in flow.calls if any(call.output is term for term in terms)]
        if sources and not _is_read(flow, sources[-1]):
            undo.enter_context(sources[-1].register_forward_hook(partial(_as_branch, norm)))
            fused_any = True
    return fused_any


def _is_read(flow: Dataflow, source: nn.Module) -> bool:
    """Whether its output is also used otherwise, as the residual itself is."""
    place, output = next((at, call.output) for at, call in enumerate(flow.calls) if call.module is source)
    added = sum(term is output for terms, _ in flow.sums for term in terms)
    return added > 1 or any(call.input is output for call in flow.calls[place + 1 :])


def _as_branch(norm: FusedNorm, module: nn.Module, args: Any, output: Any) -> Any:
    return (_Branch(output[0], norm), *output[1:]) if type(output) is tuple else _Branch(output, norm)


def _fused_norm(module: nn.Module) -> FusedNorm | None:
    epsilon = getattr(module, "variance_epsilon", getattr(module, "eps", None))
    if not isinstance(epsilon, float) or [name for name, _ in module.named_parameters()] != ["weight"]:
        return None
    weight = module.get_parameter("weight")
    if weight.ndim != 1 or weight.is_meta:  # An offloaded weight is another tensor at each call.
        return None
    if len(inspect.signature(type(module).forward).parameters) != 2:  # Some also take a gate.
        return None
    # A mean tells it from a layer norm, a slope from a norm over groups, and a faint row tests epsilon.
    x = random_input(1, 2, len(weight)) + torch.linspace(0, 3, len(weight))
    x[:, 1] *= epsilon**0.5
    candidates = (FusedNorm(RmsNorm(weight, epsilon, offset)) for offset in (0.0, 1.0))
    return next((norm for norm in candidates if agree(own_forward(module), norm, x.to(weight))), None)
