"""Triton kernels for NVIDIA GPUs. Importing this package does not import Triton."""

import logging

from runner.kernels.lora import LoraKernel
from runner.kernels.paged import PagedAttention
from runner.kernels.recurrent import Recurrences
from runner.kernels.top_filter import TopFilter

logger = logging.getLogger(__name__)


def attention_kernel() -> PagedAttention | None:
    """The Triton paged attention, or None where Triton is missing."""
    try:
        from runner.kernels.cuda.attention import TritonAttention
    except ImportError as error:
        logger.warning("GPU attention will be slow, because Triton cannot be imported: %s", error)
        return None
    return TritonAttention()


def recurrence_kernel() -> Recurrences:
    from runner.kernels.cuda.recurrent import TritonRecurrences

    return TritonRecurrences()


def top_filter_kernel() -> TopFilter:
    from runner.kernels.cuda.top_filter import triton_top_filter

    return triton_top_filter


def lora_kernel() -> LoraKernel:
    from runner.kernels.cuda.lora import TritonLora

    return TritonLora()
