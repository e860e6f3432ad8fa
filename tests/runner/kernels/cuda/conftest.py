import pytest

from tests.runner.kernels.cuda.without_gpu import compile_launches, triton_process


@pytest.fixture(scope="session")
def interpreted():
    """Calls a function where Triton's interpreter runs the kernels on the CPU."""
    pytest.importorskip("triton")
    with triton_process(interpret=True) as process:
        yield lambda *call: process.submit(*call).result()


@pytest.fixture(scope="session")
def compiled():
    """Calls `compile_launches` where Triton compiles."""
    pytest.importorskip("triton")
    with triton_process(interpret=False) as process:
        yield lambda *call: process.submit(compile_launches, *call).result()
