"""Swaps one Triton kernel in for an activation and the product with its gate, in MLPs and in experts."""

from contextlib import ExitStack
from functools import partial
from typing import Any

from torch import Tensor, nn

from runner.kernels import activations as reference
from runner.kernels.cuda.activations import clamped_swiglu, gated_activation
from runner.model.layers.experts import GATE_METHOD
from runner.model.layers.rebind import replace_forward, shadow
from runner.model.swaps.dataflow import MULTIPLICATIONS, Dataflow
from runner.model.swaps.likeness import agree, random_input

# Small inputs tell the GELUs apart, and large ones show a clamp.
_SPREADS = (1.0, 100.0)


class _Gate:
    """What an activation returns in place of its result. Multiplying by it launches the fused kernel.

    The model's own forward does the multiplying, so no MLP is written again here.
    """

    def __init__(self, activation: str, values: Tensor) -> None:
        self._activation = activation
        self._values = values

    def __mul__(self, up: Tensor) -> Tensor:
        return gated_activation(self._values, up, self._activation)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in MULTIPLICATIONS and isinstance(args[0], Tensor):
            up, gate = args
            return gate * up
        return NotImplemented


def fuse_activations(flow: Dataflow, undo: ExitStack) -> bool:
    gates = _gates(flow)
    fused_any = False
    for call in flow.calls:
        if call.input is not None and id(call.output) in gates:
            fused_any |= _fuse_activation(call.module, undo)
        else:
            fused_any |= _fuse_clamped_swiglu(call.module, undo)
    return fused_any


def _gates(flow: Dataflow) -> set[int]:
    """The identities of the tensors that are multiplied, on a card, by another of their shape and type."""
    gates: set[int] = set()
    for one, other in flow.products:
        if one.is_cuda and (one.shape, one.dtype) == (other.shape, other.dtype):
            gates |= {id(one), id(other)}
    return gates


def _fuse_activation(module: nn.Module, undo: ExitStack) -> bool:
    if any(module.children()) or module.state_dict():
        return False
    for name, activation in reference.ACTIVATIONS.items():
        if _computes(partial(type(module).forward, module), activation):
            replace_forward(module, partial(_Gate, name), undo)
            return True
    return False


def _fuse_clamped_swiglu(experts: Any, undo: ExitStack) -> bool:
    """gpt-oss's experts have no module for their activation."""
    if not all(hasattr(experts, name) for name in (GATE_METHOD, "alpha", "limit")):
        return False
    settings: dict[str, Any] = {"alpha": float(experts.alpha), "limit": float(experts.limit)}
    if not _computes(getattr(experts, GATE_METHOD), partial(reference.clamped_swiglu, **settings)):
        return False
    shadow(experts, GATE_METHOD, partial(clamped_swiglu, **settings), undo)
    return True


def _computes(own: Any, function: Any) -> bool:
    return all(agree(own, function, spread * random_input(4, 64)) for spread in _SPREADS)
