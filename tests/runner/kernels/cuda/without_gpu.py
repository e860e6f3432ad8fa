"""Two ways to try Triton code with no GPU. Each takes a process: Triton picks its mode when imported."""

import os
import re
import subprocess
import tempfile
from concurrent.futures import ProcessPoolExecutor
from dataclasses import replace
from importlib.metadata import version
from multiprocessing import get_context
from types import SimpleNamespace
from typing import NamedTuple
from unittest.mock import patch

# The most shared memory that a program may take on Turing, Ampere, Ada, Hopper and consumer Blackwell.
SHARED_BYTES = {75: 64 * 1024, 86: 99 * 1024, 89: 99 * 1024, 90: 227 * 1024, 120: 99 * 1024}
CAPABILITIES = tuple(SHARED_BYTES)


class Binary(NamedTuple):
    name: str
    shared_bytes: int
    spilled_bytes: int  # for each thread
    loads_ahead: bool


def triton_process(*, interpret):
    return ProcessPoolExecutor(1, get_context("spawn"), initializer=_set_mode, initargs=(interpret,))


def _set_mode(interpret):
    os.environ.update(TRITON_INTERPRET=str(int(interpret)), OMP_NUM_THREADS="1")
    if interpret:
        _hasten_interpreter()
    if interpret and version("triton").startswith("3.6."):
        _mend_loop_bounds()


def _hasten_interpreter():
    """It patches the language anew at every call, and computes overflow checks that only debugging reads."""
    from triton.runtime import interpreter

    original, patched = interpreter._patch_lang, set()

    def patch_for_good(function):
        if function.__module__ not in patched:
            patched.add(function.__module__)
            original(function)
        return SimpleNamespace(restore=lambda: None)

    interpreter._patch_lang = patch_for_good
    builder = interpreter.interpreter_builder
    builder.options = replace(builder.options, sanitize_overflow=False)


def _mend_loop_bounds():
    """Triton 3.6's interpreter reads a loop's bound in a way that NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    original = interpreter._patch_lang_tensor

    def mended(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = mended


def with_tf32_rounding(function, *arguments):
    """Call `function` in an interpreter whose products cut their factors to TF32 where a card's would."""
    from triton.runtime.interpreter import InterpreterBuilder, TensorHandle

    exact = InterpreterBuilder.create_dot

    def cut(factor):
        bits = factor.data.view("int32") & ~0x1FFF  # 10 of the 23 bits stay
        return TensorHandle(bits.view("float32"), factor.dtype)

    def create_dot(self, a, b, total, precision, *others):
        if precision.name == "TF32" and a.data.dtype == "float32":
            a, b = cut(a), cut(b)
        return exact(self, a, b, total, precision, *others)

    with patch.object(InterpreterBuilder, "create_dot", create_dot):
        function(*arguments)


def compile_launches(capability, function, *arguments):
    """Call `function`, compiling its launches for a card in place of running them.

    Returns each distinct `Binary` that the launches need. Each must fit the card's shared memory.
    """
    from triton.backends.compiler import GPUTarget
    from triton.runtime import JITFunction, driver

    card = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps its binaries by device
        get_current_stream=lambda device: 0,
        get_current_target=lambda: GPUTarget("cuda", capability, 32),
    )
    driver.set_active(card)
    launch, binaries = JITFunction.run, {}

    def compile_only(self, *args, warmup, **kwargs):
        binary = launch(self, *args, warmup=True, **kwargs)
        shared = binary.metadata.shared
        assert shared <= SHARED_BYTES[capability], f"{binary.name} takes {shared} bytes on sm_{capability}"
        if binary.hash not in binaries:
            loads_ahead = "cp.async" in binary.asm["ptx"]
            binaries[binary.hash] = Binary(binary.name, shared, _spilled(binary), loads_ahead)

    with (
        patch.object(JITFunction, "run", compile_only),
        patch("runner.kernels.cuda.attention.describe_card", lambda device: (82, capability)),
        patch("runner.kernels.cuda.recurrent.describe_card", lambda device: (82, capability)),
    ):
        function(*arguments)
    return sorted(binaries.values())


def _spilled(binary):
    from triton import knobs

    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(binary.asm["cubin"])
        file.flush()
        usage = subprocess.check_output([knobs.nvidia.cuobjdump.path, "-res-usage", file.name], text=True)
    return int(re.search(r"STACK:(\d+)", usage)[1])
