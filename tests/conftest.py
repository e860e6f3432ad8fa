"""Models that many tests share. The `gpu` tests load this file too, so it imports no HTTP package."""

import pytest

SMOL = "HuggingFaceTB/SmolLM2-135M-Instruct"


def pytest_runtest_setup(item):
    if item.get_closest_marker("gpu"):
        import torch

        if not torch.cuda.is_available():
            pytest.skip("needs a CUDA device")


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
