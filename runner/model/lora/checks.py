"""Chooses the kernel for adapters' products, by comparing the device's own with the reference."""

from collections.abc import Iterable
from functools import partial

import torch
from torch import Tensor

from runner.kernels.lora import NO_ADAPTER, LoraKernel, LoraStack, ReferenceLora, adapter_routes
from runner.kernels.timing import Trial, mismatch, report
from runner.model.backends import native_lora
from runner.model.kernel_checks import TOLERANCE
from runner.options import LoadOptions

_TOKENS = (5, 300)  # A card has kernels for few and for many. This compiles both before a request needs them.


def choose_lora_kernel(device: torch.device, stacks: Iterable[LoraStack], options: LoadOptions) -> LoraKernel:
    """For the `stacks` on `device`, which must hold no adapter yet."""
    kinds = {(stack.inputs, stack.widths, stack.up.dtype): stack for stack in stacks}
    if device.type == "cpu" and any(dtype != torch.float32 for *_, dtype in kinds):
        return ReferenceLora()
    kernel = native_lora(device.type, options)
    if kernel is None:
        return ReferenceLora()
    faults = (_fault(kernel, stack) for stack in kinds.values())
    fault = next(filter(None, faults), None)
    return kernel if report(Trial.judged(lora_kernel_name(kernel), fault)) else ReferenceLora()


def lora_kernel_name(kernel: LoraKernel) -> str:
    return f"{kernel.name} LoRA"


@torch.inference_mode()
def _fault(kernel: LoraKernel, stack: LoraStack) -> str | None:
    generator = torch.Generator().manual_seed(0)
    last = stack.count - 1
    for index, rank in ((0, 1), (last, stack.max_rank)):
        for part, width in enumerate(stack.widths):
            down = torch.randn((rank, stack.inputs), generator=generator) * stack.inputs**-0.5
            stack.write(index, part, down, torch.randn((rank, width), generator=generator))
    try:
        expected = _products(ReferenceLora(), stack)
        return mismatch(partial(_products, kernel, stack), expected, TOLERANCE[stack.up.dtype])
    finally:
        stack.clear(0)
        stack.clear(last)


def _products(kernel: LoraKernel, stack: LoraStack) -> Tensor:
    generator, device = torch.Generator().manual_seed(1), stack.up.device
    results = []
    for tokens in _TOKENS:
        x = torch.randn((tokens, stack.inputs), generator=generator).to(device, stack.up.dtype)
        out = x.new_ones((tokens, stack.outputs))
        indices = torch.tensor([stack.count - 1, NO_ADAPTER, 0]).repeat(tokens)[:tokens]
        kernel.add(x, out, stack, adapter_routes(indices.to(device), stack.count))
        results.append(out[-min(_TOKENS) :])  # so that the many tokens do not drown the few
    return torch.cat(results)
