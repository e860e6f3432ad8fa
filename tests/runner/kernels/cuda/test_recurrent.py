import pytest
import torch

from tests.runner.kernels.cuda.without_gpu import CAPABILITIES
from tests.runner.kernels.recurrences import (
    CASES,
    assert_matches_reference,
    assert_padding_changes_nothing,
    launch_full_size,
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", CASES)
def test_interpreted_kernels_match_the_reference(interpreted, name, dtype):
    interpreted(assert_matches_reference, name, dtype)


@pytest.mark.parametrize("name", CASES)
def test_a_graphs_padding_changes_nothing(interpreted, name):
    interpreted(assert_padding_changes_nothing, name)


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_each_compiles_once_and_stays_in_registers(compiled, capability):
    binaries = compiled(capability, launch_full_size, torch.bfloat16 if capability >= 80 else torch.float16)
    assert [(binary.name, binary.spilled_bytes) for binary in binaries] == [("_convolve", 0), ("_scan", 0)]


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_kernels_match_the_reference_on_the_gpu(name, dtype):
    assert_matches_reference(name, dtype, "cuda")
