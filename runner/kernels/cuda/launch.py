"""What Triton does not do before a launch."""

from contextlib import AbstractContextManager
from typing import Any

import torch
from torch import Tensor


def on_card_of(first: Tensor, *others: Tensor | None) -> AbstractContextManager[Any]:
    """Make the tensors' card current. Triton would launch with another card's address, which kills CUDA."""
    if any(other is not None and other.device != first.device for other in others):
        raise ValueError(f"a kernel's inputs are not all on {first.device}")
    return torch.cuda.device_of(first)


def describe_card(device: torch.device) -> tuple[int, int]:
    """A card's count of multiprocessors, and its compute capability, such as 86."""
    if device.type != "cuda":  # Triton's interpreter
        return 4, 80
    card = torch.cuda.get_device_properties(device)
    return card.multi_processor_count, 10 * card.major + card.minor
