import pytest


@pytest.fixture(scope="session")
def long_model(tmp_path_factory):
    """A tiny model whose context is so long that a stream lasts until a test ends it."""
    from tests.e2e.operators.streams import CONTEXT
    from tests.tiny import save_tiny_model

    return save_tiny_model(tmp_path_factory.mktemp("long") / "tiny", max_position_embeddings=CONTEXT)
