import pytest

from tests.app.server import serving
from tests.tiny import save_tiny_model


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    """A tiny model whose context is long enough to keep a stream going throughout a test."""
    return save_tiny_model(tmp_path_factory.mktemp("models") / "tiny", max_position_embeddings=32_768)


@pytest.fixture(scope="session")
def shared_server(long_model):
    with serving(long_model, capacity=4, max_model_len=32_768) as server:
        yield server


@pytest.fixture
def server(shared_server):
    """A worker with four places and no tokens. A test must leave nothing held."""
    yield shared_server
    shared_server.wait_idle()
