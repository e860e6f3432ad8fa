"""The adapters' matrices beside a model's layers, and the forward passes that add their products."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.checkpoint.lora_modules import LoraRoom, LoraWeights, not_shareable
from runner.kernels.lora import LoraKernel, LoraStack, adapter_routes
from runner.kernels.matrix import Routes


class StackPart(NamedTuple):
    """Where one layer's matrices are. Merged layers share a stack."""

    stack: LoraStack
    number: int


@dataclass(frozen=True)
class LoraLayers:
    """Holds up to `room.count` adapters, each under an index."""

    room: LoraRoom
    skeleton: Any  # that adapters are matched against
    parts: dict[str, StackPart]  # by layer; one that is missing cannot take adapters

    @property
    def stacks(self) -> set[LoraStack]:
        return {part.stack for part in self.parts.values()}

    @property
    def nbytes(self) -> int:
        return sum(stack.nbytes for stack in self.stacks)

    def require_fit(self, weights: LoraWeights) -> None:
        for name in weights.layers:
            if name not in self.parts:
                raise not_shareable(f"it changes {name}, which this worker cannot compute for each request")

    def write(self, index: int, weights: LoraWeights) -> None:
        """From any thread, while no step uses `index`. A card does it after the steps that are queued."""
        with torch.inference_mode():
            for stack in self.stacks:
                stack.clear(index)
            for name, (down, up) in weights.layers.items():
                stack, number = self.parts[name]
                stack.write(index, number, down, up)

    def close(self) -> None:
        self.parts.clear()


class StepRoutes:
    """The tokens' adapters in the pass that a model is in, for layers, which are not handed the step."""

    def __init__(self, model: nn.Module, count: int) -> None:
        self._count = count
        self._inputs: Mapping[torch.device, Any] = {}
        self._routes: dict[torch.device, Routes] = {}
        model.register_forward_pre_hook(self._begin, with_kwargs=True)
        model.register_forward_hook(self._end, always_call=True)

    def on(self, device: torch.device) -> Routes | None:
        """None if no token has an adapter. A device's layers share them, and so one sorting of the tokens."""
        if device not in self._routes:
            indices = self._inputs[device].adapter_indices
            if indices is None:
                return None
            self._routes[device] = adapter_routes(indices, self._count)
        return self._routes[device]

    def _begin(self, _: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
        self._inputs = kwargs["paged_step"].inputs

    def _end(self, *_: Any) -> None:
        self._inputs, self._routes = {}, {}


@dataclass(frozen=True)
class AdaptedProduct:
    """A linear layer's forward, or that of merged layers, with what each token's adapter adds."""

    product: Callable[[Tensor], Tensor]
    stack: LoraStack
    kernel: LoraKernel
    step_routes: StepRoutes

    def __call__(self, x: Tensor) -> Tensor:
        out, stack = self.product(x), self.stack
        routes = self.step_routes.on(stack.up.device)
        if routes is None:
            return out
        rows = x.reshape(-1, stack.inputs).to(out.dtype).contiguous()
        out = out.contiguous()
        self.kernel.add(rows, out.view(-1, stack.outputs), stack, routes)
        return out
