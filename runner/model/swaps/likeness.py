"""Tells from random inputs whether a kernel computes what a model's own function does."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor


def random_input(*shape: int) -> Tensor:
    return torch.randn(shape, generator=torch.Generator().manual_seed(0))


@torch.inference_mode()
def agree(own: Any, kernel: Callable[..., Any], *inputs: Tensor) -> bool:
    try:
        expected = _flatten(own(*inputs))
    except Exception:
        return False  # It takes other arguments, so it computes something else.
    actual = _flatten(kernel(*inputs))
    if (actual.shape, actual.dtype) != (expected.shape, expected.dtype):
        return False
    tolerance = max(1e-5, 2 * torch.finfo(actual.dtype).eps)
    return bool((actual.float() - expected.float()).norm() <= tolerance * expected.float().norm())


def _flatten(result: Tensor | tuple[Tensor, ...]) -> Tensor:
    return torch.cat([part.flatten() for part in (result if isinstance(result, tuple) else (result,))])
