"""Two ways to try Triton code with no GPU. Each takes a process: Triton picks its mode when imported."""

import os
from concurrent.futures import ProcessPoolExecutor
from importlib.metadata import version
from multiprocessing import get_context
from types import SimpleNamespace
from unittest.mock import patch


def triton_process(*, interpret):
    return ProcessPoolExecutor(1, get_context("spawn"), initializer=_set_mode, initargs=(interpret,))


def _set_mode(interpret):
    os.environ.update(TRITON_INTERPRET=str(int(interpret)), OMP_NUM_THREADS="1")
    if interpret and version("triton").startswith("3.6."):
        _mend_loop_bounds()


def _mend_loop_bounds():
    """Triton 3.6's interpreter reads a loop's bound in a way that NumPy 2.4 refuses."""
    from triton.runtime import interpreter

    original = interpreter._patch_lang_tensor

    def mended(tensor, scope):
        original(tensor, scope)
        scope.set_attr(tensor, "__index__", lambda self: self.handle.data.item())

    interpreter._patch_lang_tensor = mended


def compile_launches(capability, function, *arguments):
    """Call `function`, compiling its launches for a card in place of running them.

    Returns (name, bytes of shared memory) for each distinct binary that the launches need.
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
        assert binary.asm["cubin"]
        binaries[binary.hash] = (binary.name, binary.metadata.shared)

    with patch.object(JITFunction, "run", compile_only):
        function(*arguments)
    return sorted(binaries.values())
