import pytest

from tests.adapters import save_four


@pytest.fixture(scope="package")
def four(tiny_model, tmp_path_factory):
    """Four adapters of the tiny model: their folders, and the models that they make."""
    return save_four(tmp_path_factory.mktemp("adapters"), tiny_model)
