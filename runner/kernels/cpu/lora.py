"""Adapters' products on the CPU. `native/lora.h` computes them."""

import torch
from torch import Tensor

from runner.kernels.cpu import abi
from runner.kernels.lora import LoraStack
from runner.kernels.matrix import Routes


class NativeLora:
    name = "native"

    def __init__(self, library: abi.Library) -> None:
        self._library = library

    def add(self, x: Tensor, out: Tensor, stack: LoraStack, routes: Routes) -> None:
        stack.require_fit(x, out, routes)
        choices = abi.address(routes.choices, torch.int64)
        threads = torch.get_num_threads()
        self._library.run_lora(native_lora(stack), abi.address(x), len(x), choices, abi.address(out), threads)


def native_lora(stack: LoraStack) -> abi.Lora:
    """The caller keeps `stack` alive."""
    if len(stack.widths) > 1:
        raise ValueError("the CPU's kernels take no merged layers")
    return abi.Lora(
        down=abi.address(stack.down),
        up=abi.address(stack.up),
        ranks=abi.address(stack.ranks, torch.int32),
        adapters=stack.count,
        max_rank=stack.max_rank,
        inputs=stack.inputs,
        outputs=stack.outputs,
    )
