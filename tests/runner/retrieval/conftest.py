import pytest

from runner import LLMPipeline
from tests.retrieval import save_embedder, save_reranker


@pytest.fixture(scope="session")
def bert(tmp_path_factory):
    return save_embedder(tmp_path_factory.mktemp("bert"))


@pytest.fixture(scope="session")
def embedder(bert):
    with LLMPipeline(bert) as llm:
        yield llm


@pytest.fixture(scope="session")
def cross_encoder(tmp_path_factory):
    return save_reranker(tmp_path_factory.mktemp("cross-encoder"))


@pytest.fixture(scope="session")
def reranker(cross_encoder):
    with LLMPipeline(cross_encoder) as llm:
        yield llm
