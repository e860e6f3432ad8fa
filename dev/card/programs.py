"""Triton's launches: a program's stand-in if it has one, and otherwise Triton's interpreter."""

import threading
from collections.abc import Iterator
from contextlib import contextmanager
from functools import partial
from importlib.util import find_spec
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from dev.card.machine import Launch, Machine
from dev.card.memory import block_of, on_host
from dev.card.stand_ins import STAND_INS

_interpreter_lock = threading.Lock()  # it keeps the program's id in a global


@contextmanager
def triton_launches(machine: Machine) -> Iterator[None]:
    if not find_spec("triton"):
        yield
        return
    from triton.runtime import JITFunction
    from triton.runtime.interpreter import InterpretedFunction

    def launch(program: Any, *args: Any, grid: Any, warmup: bool, **kwargs: Any) -> None:
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction():
            _launch(machine, program, grid, dict(zip(program.arg_names, args, strict=False)) | kwargs)

    def call(program: Any, *args: Any, **kwargs: Any) -> Any:
        return InterpretedFunction(program.fn)(*args, **kwargs)

    with patch.multiple(
        JITFunction, run=lambda *args, **kwargs: machine.simulate(launch, *args, **kwargs), __call__=call
    ):
        yield


def _launch(machine: Machine, program: Any, grid: Any, arguments: dict[str, Any]) -> None:
    name, card = program.fn.__name__, machine.card()
    tensors = {key: value for key, value in arguments.items() if isinstance(value, Tensor)}
    for key, tensor in tensors.items():
        if not tensor.is_cuda:
            raise ValueError(f"Pointer argument ({key}) cannot be accessed from Triton (cpu tensor?)")
        if tensor.device.index != card.index:
            machine.fault(f"{name} was launched on cuda:{card.index} with `{key}` on {tensor.device}")
    with torch.inference_mode():
        hosted = arguments | {key: on_host(tensor) for key, tensor in tensors.items()}
        if stand_in := STAND_INS.get(name):
            run = partial(stand_in, **hosted)
        else:
            run = partial(_interpret, program, grid, hosted)
        blocks = [block_of(tensor) for tensor in tensors.values()]  # any of which it may write
        seconds = machine.duration(name, list(arguments.values()))
        if machine.submit(machine.queue(card), Launch(name, run, (), blocks, seconds)):
            run()


def _interpret(program: Any, grid: Any, arguments: dict[str, Any]) -> None:
    from triton.runtime.interpreter import InterpretedFunction

    with _interpreter_lock:
        InterpretedFunction(program.fn).run(grid=grid, warmup=False, **arguments)
