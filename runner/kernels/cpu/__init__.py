"""Native kernels for the CPU, compiled on first use."""

from runner.kernels.cpu.attention import NativeAttention
from runner.kernels.cpu.build import native_library
from runner.kernels.cpu.lora import NativeLora
from runner.kernels.cpu.recurrent import NativeRecurrences
from runner.kernels.lora import LoraKernel
from runner.kernels.paged import PagedAttention
from runner.kernels.recurrent import Recurrences


def attention_kernel() -> PagedAttention | None:
    """Paged attention in float32, or None where the kernels cannot be built."""
    library = native_library()
    return NativeAttention(library) if library else None


def recurrence_kernel() -> Recurrences | None:
    library = native_library()
    return NativeRecurrences(library) if library else None


def lora_kernel() -> LoraKernel | None:
    library = native_library()
    return NativeLora(library) if library else None
