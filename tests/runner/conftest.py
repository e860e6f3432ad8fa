import pytest
import torch


@pytest.fixture(autouse=True)
def _restore_threads():
    """Loading a model sets torch's thread count for the whole process."""
    threads = torch.get_num_threads()
    yield
    torch.set_num_threads(threads)
