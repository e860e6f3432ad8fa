"""Puts a machine behind `torch.cuda`, and takes it away again."""

import ctypes
import sys
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, contextmanager, suppress
from functools import partial
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch

from dev.card import streams
from dev.card.arguments import cuda_arguments
from dev.card.copies import Copies
from dev.card.machine import CardFault, Machine
from dev.card.memory import Card
from dev.card.operators import cuda_operators
from dev.card.programs import triton_launches

# Imported beforehand, or they would look for the driver's libraries and keep what they found.
_LOOK_FOR_CARDS = ("bitsandbytes", "torch._dynamo", "transformers.modeling_utils")
_REMEMBER_CARDS = (
    "transformers.utils.import_utils",
    "accelerate.utils.imports",
    "accelerate.utils.environment",
)
_CUDA, _META = 1, 14  # in c10::DeviceType


@contextmanager
def simulated(*cards: Card) -> Iterator[Machine]:
    """Inside the block, every thread sees `cards` as its GPUs. Raises CardFault at the end if one was met.

    The cards' tensors are of no use outside such a block.
    """
    if torch.version.cuda or torch.version.hip:
        raise RuntimeError("cards can be simulated only on the CPU build of torch")
    for name in _LOOK_FOR_CARDS:
        with suppress(ImportError):
            import_module(name)
    machine = Machine(cards)
    copies = Copies(machine)
    with ExitStack() as stack:
        contexts: tuple[AbstractContextManager[Any], ...] = (
            _device_guard(),
            torch.compiler.set_stance("force_eager"),
            cuda_operators(machine, copies),
            triton_launches(machine),
            cuda_arguments(machine, copies),
            patch.multiple(torch.cuda, **_devices(machine), **_memory(machine), **_streams(machine)),
            patch.object(torch._C, "_cuda_endAllocateToPool", lambda *_: None, create=True),
        )
        for context in contexts:
            stack.enter_context(context)
        _forget_cards()
        stack.callback(_forget_cards)
        stack.callback(machine.finish)
        yield machine
    if machine.faults:
        raise CardFault("; ".join(dict.fromkeys(machine.faults)))


@contextmanager
def _device_guard() -> Iterator[None]:
    """C++ makes a tensor's device current through a guard. Lend CUDA that of `meta`, which does nothing."""
    library = ctypes.CDLL(str(next(Path(torch.__file__).parent.glob("lib/libc10.*"))))
    guards = (ctypes.c_void_p * (_META + 1)).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    guards[_CUDA] = guards[_META]
    try:
        yield
    finally:
        guards[_CUDA] = None


def _forget_cards() -> None:
    for name in _REMEMBER_CARDS:
        for key, value in vars(sys.modules.get(name, sys)).items():
            if "cuda" in key and hasattr(value, "cache_clear"):
                value.cache_clear()


def _devices(machine: Machine) -> dict[str, Any]:
    @contextmanager
    def device(place: Any) -> Iterator[None]:
        before = machine.current.index
        if place is not None and place != -1:
            machine.current.index = machine.card(place).index
        try:
            yield
        finally:
            machine.current.index = before

    def properties(device: Any = None) -> SimpleNamespace:
        card = machine.card(device)
        return SimpleNamespace(
            name="Simulated card",
            major=card.capability[0],
            minor=card.capability[1],
            total_memory=card.memory,
            multi_processor_count=card.multiprocessors,
            memory_clock_rate=9_751_000,  # with the bus, an RTX 3090's
            memory_bus_width=384,
            L2_cache_size=2**12,
        )

    return {
        "_lazy_init": lambda: None,
        "is_available": lambda: bool(machine.cards),
        "is_initialized": lambda: bool(machine.cards),
        "is_bf16_supported": lambda including_emulation=True: machine.card().capability >= (8, 0),
        "device_count": lambda: len(machine.cards),
        "current_device": lambda: machine.current.index,
        "set_device": lambda device: setattr(machine.current, "index", machine.card(device).index),
        "device": device,
        "device_of": lambda tensor: device(tensor.device if tensor.is_cuda else None),
        "get_device_properties": properties,
        "get_device_name": lambda device=None: properties(device).name,
        "get_device_capability": lambda device=None: machine.card(device).capability,
        "manual_seed_all": lambda seed: None,  # random operators use the CPU's generator
    }


def _memory(machine: Machine) -> dict[str, Any]:
    def of_card(read: Callable[[Card], Any]) -> Callable[..., Any]:
        return lambda device=None: read(machine.card(device))

    return {
        "mem_get_info": of_card(lambda card: (card.free, card.memory)),
        "memory_allocated": of_card(lambda card: card.allocated),
        "memory_reserved": of_card(lambda card: card.reserved),
        "max_memory_allocated": of_card(lambda card: card.peak),
        "reset_peak_memory_stats": of_card(lambda card: setattr(card, "peak", card.allocated)),
        "empty_cache": lambda: None,
    }


def _streams(machine: Machine) -> dict[str, Any]:
    kinds = (streams.Stream, streams.Event, streams.CUDAGraph)
    classes = {kind.__name__: type(kind.__name__, (kind,), {"machine": machine}) for kind in kinds}

    def synchronize(device: Any = None) -> None:
        for queue in list(machine.queues):
            if queue.card is machine.card(device):
                machine.synchronize(queue, "device")

    @contextmanager
    def graph(graph: Any, pool: Any = None, stream: Any = None, **options: Any) -> Iterator[None]:
        synchronize()
        with streams.on_stream(machine, stream or classes["Stream"]()):
            graph.capture_begin(pool, **options)
            try:
                yield
            finally:
                graph.capture_end()

    return classes | {
        "current_stream": lambda device=None: classes["Stream"](queue=machine.queue(machine.card(device))),
        "default_stream": lambda device=None: classes["Stream"](queue=machine.defaults[machine.card(device)]),
        "stream": partial(streams.on_stream, machine),
        "synchronize": synchronize,
        "graph": graph,
        "graph_pool_handle": object,
        "is_current_stream_capturing": lambda: machine.queue(machine.card()).capture is not None,
    }
