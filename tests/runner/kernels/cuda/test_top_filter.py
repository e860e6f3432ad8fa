import pytest
import torch

from runner.kernels.top_filter import reference_top_filter
from tests.runner.kernels.cuda.without_gpu import CAPABILITIES

AMOUNTS = {True: [1, 2, 40, 2999, 7, 3000], False: [0, 0.3, 0.9, 0.999, 0.5, 0.95]}


def weights_on(device):
    """Sharp rows and flat ones, one of ties and one that is mostly masked, in a wider tensor."""
    logits = torch.randn(6, 3072, generator=torch.Generator().manual_seed(0))
    logits *= torch.tensor([9, 0.3, 4, 4, 1, 2])[:, None]
    logits[4] = logits[4].round()
    logits[5, 5:] = -torch.inf
    return logits.softmax(1).to(device)


def assert_matches_reference(count, device):
    from runner.kernels.cuda.top_filter import triton_top_filter

    actual, expected, amounts = weights_on(device), weights_on("cpu"), torch.tensor(AMOUNTS[count]).double()
    triton_top_filter(actual[:, :3000], amounts[:, None].to(device), count=count)
    reference_top_filter(expected[:, :3000], amounts[:, None], count=count)
    assert torch.equal(actual.cpu(), expected)


@pytest.mark.parametrize("count", [True, False], ids=["top-k", "top-p"])
def test_interpreted_filter_matches_the_reference(interpreted, count):
    interpreted(assert_matches_reference, count, "cpu")


def launch():
    from runner.kernels.cuda.top_filter import triton_top_filter

    for rows, vocab in ((1, 128_256), (5, 151_669)):
        for count in (True, False):
            triton_top_filter(
                torch.empty(rows, vocab), torch.empty(rows, 1, dtype=torch.float64), count=count
            )


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_filter_compiles_once_for_counts_and_once_for_shares(compiled, capability):
    assert [binary[0] for binary in compiled(capability, launch)] == ["top_filter_rows"] * 2


@pytest.mark.gpu
@pytest.mark.parametrize("count", [True, False], ids=["top-k", "top-p"])
def test_the_filter_matches_the_reference_on_the_gpu(count):
    assert_matches_reference(count, "cuda")
