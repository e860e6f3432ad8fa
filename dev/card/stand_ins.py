"""Plain torch for what only a card can run: Triton's programs, and operators with no kernel for the CPU.

A program needs no stand-in, but the interpreter takes about a millisecond for each cell of its grid, and
its `tl.dot` is wrong in bfloat16. The programs themselves are tested in tests/runner/kernels/cuda.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

STAND_INS: dict[str, Callable[..., Any]] = {}


def stands_in(function: Callable[..., Any]) -> Callable[..., Any]:
    """Run `function`, on CPU tensors, in place of the Triton program or aten operator of the same name.

    For a program it is given every argument by name, and writes to the outputs among them.
    """
    STAND_INS[function.__name__] = function
    return function


@stands_in
def _rms_norm(
    x: Tensor, weight: Tensor, output: Tensor, epsilon: float, offset: float, **others: Any
) -> None:
    x = x.reshape(output.shape)
    if others.get("addend") is not None:
        x = torch.add(x, others["addend"], out=others["total"])
    output.copy_(torch.rms_norm(x.float(), weight.shape, weight.float() + offset, epsilon))


@stands_in
def _rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor, output: Tensor, **_: Any) -> None:
    heads = torch.cat([query, key], dim=1).transpose(1, 2).float()
    first, second = heads[..., : cos.shape[-1]].chunk(2, dim=-1)
    turned = (
        torch.cat([first, second], -1) * cos[:, :, None] + torch.cat([-second, first], -1) * sin[:, :, None]
    )
    output.copy_(torch.cat([turned, heads[..., cos.shape[-1] :]], dim=-1))


@stands_in
def _softmax(x: Tensor, dim: int, half_to_float: bool, **out: Tensor) -> Tensor:
    """Only a card's kernel takes float16 and gives float32, as a mixture's router asks it to."""
    return torch._softmax(x.float() if half_to_float else x, dim, False, **out)
