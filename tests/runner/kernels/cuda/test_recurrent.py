import pytest
import torch

from tests.runner.kernels import recurrences
from tests.runner.kernels.cuda.without_gpu import CAPABILITIES, SHARED_BYTES, with_tf32_rounding
from tests.runner.kernels.recurrences import CASES, FULL_SIZE, SCANS

PROMISES = [
    recurrences.assert_a_stream_stays_in_its_slot,
    recurrences.assert_padding_changes_nothing,
    recurrences.assert_a_neighbours_nan_stays_its_own,
]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", CASES)
def test_interpreted_kernels_match_the_reference(interpreted, name, dtype):
    interpreted(recurrences.assert_matches_reference, name, dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("name", SCANS)
def test_prompts_in_chunks_match_the_reference_with_the_tensor_cores_rounding(interpreted, name, dtype):
    interpreted(with_tf32_rounding, recurrences.assert_prompts_match_reference, name, dtype)


@pytest.mark.parametrize("promise", PROMISES)
@pytest.mark.parametrize("name", CASES[1:5])
def test_retries_padding_and_neighbours_change_nothing(interpreted, name, promise):
    interpreted(promise, name)


@pytest.mark.parametrize("broken", [None, "scan_tokens", "scan_chunks"])
def test_the_check_at_load_covers_both_ways_to_scan(interpreted, broken):
    assert bool(interpreted(recurrences.load_time_fault, "delta rule", broken)) == bool(broken)


# Each takes seconds to compile, so the other shapes go only to a card where they are tight.
@pytest.mark.parametrize(
    ("name", "capability"),
    [*(("Qwen3.5", it) for it in CAPABILITIES), ("Kimi Linear", 75), ("Falcon-H1", 75), ("Nemotron-H", 86)],
)
def test_each_compiles_once_and_fits_in_shared_memory(compiled, name, capability):
    dtype = torch.bfloat16 if capability >= 80 else torch.float16
    binaries = compiled(capability, recurrences.launch_full_size, name, dtype)
    assert [it.name for it in binaries] == ["convolve_tokens", "prepare_chunks", "scan_chunks", "scan_tokens"]
    assert max(it.shared_bytes for it in binaries) <= SHARED_BYTES[capability]
    assert not any(it.spilled_bytes for it in binaries if it.name.endswith("_tokens"))


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16, torch.float16])
@pytest.mark.parametrize("name", [*CASES, *FULL_SIZE])
def test_kernels_match_the_reference_on_the_gpu(name, dtype):
    recurrences.assert_matches_reference(name, dtype, "cuda")
    if name in (*SCANS, *FULL_SIZE):
        recurrences.assert_prompts_match_reference(name, dtype, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize("promise", PROMISES)
@pytest.mark.parametrize("name", [*CASES, "Qwen3.5"])
def test_retries_padding_and_neighbours_change_nothing_on_the_gpu(name, promise):
    promise(name, "cuda")
