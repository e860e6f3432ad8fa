"""Models that many tests share. The `gpu` tests load this file too, so it imports no HTTP package."""

import gc
from contextlib import ExitStack

import pytest

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"
FEW_GRAPHS = {
    "runner.model.graphs.buckets.DECODE_TOKENS": (2, 8),
    "runner.model.graphs.buckets.MIXED_TOKENS": (32,),
}


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


@pytest.fixture(autouse=True, scope="module")
def _small_heap():
    """Each load collects garbage, which would take a second with all that pytest holds."""
    gc.collect()
    gc.freeze()


@pytest.fixture
def cards(monkeypatch):
    """`cards(Card(), Card())` simulates those GPUs until the test ends, and returns their `Machine`.

    Most of a load's launches record graphs and time rivals. So there are three graphs, and unless
    `timed`, all rivals tie.
    """
    import torch

    from dev.card import simulated
    from runner.kernels import timing

    if torch.version.cuda:
        pytest.skip("simulated cards need the CPU build of torch")
    with ExitStack() as machine:

        def install(*cards, timed=False):
            machine.close()
            for name, sizes in FEW_GRAPHS.items():
                monkeypatch.setattr(name, sizes)
            if not timed:
                monkeypatch.setattr(timing, "seconds", lambda *_: 1.0)
            return machine.enter_context(simulated(*cards))

        yield install


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def gpu(request):
    """Runs a test on a simulated card, and again on a real one where there is one."""
    if request.param == "simulated":
        from dev.card import Card

        request.getfixturevalue("cards")(Card())


@pytest.fixture(params=["simulated", pytest.param("real", marks=pytest.mark.gpu)])
def humming(request):
    """As `gpu`, with humming-kernels: its stand-in on the simulated card, and itself on a real one."""
    if request.param == "real":
        pytest.importorskip("humming")
        yield
        return
    from dev.card import Card
    from dev.card.humming import installed

    with installed(request.getfixturevalue("cards")(Card())):
        yield


@pytest.fixture(scope="session")
def tiny_model(tmp_path_factory):
    from tests.tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("tiny-llama"))


@pytest.fixture(scope="session")
def tiny_llm(tiny_model):
    from runner import LLMPipeline

    with LLMPipeline(tiny_model, dtype="float32") as llm:
        yield llm


@pytest.fixture(scope="session")
def smol_llm():
    from runner import LLMPipeline

    with LLMPipeline(SMOL, dtype="float32") as llm:
        yield llm
