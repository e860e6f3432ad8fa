import sys
from dataclasses import replace

import pytest
import torch

from runner.kernels.cuda import attention_kernel
from tests.runner.kernels.cuda.steps import MIXED, STEPS, Step, assert_matches_reference, launch

SM_86_SHARED_BYTES = 99 * 1024
LLAMA = Step(MIXED, heads=32, kv_heads=8, dim=128)
# Its blocks start at element 2**31 of the cache. Memory before them is reserved but never touched.
FAR = Step(((3, 20), (1, 2)), first_block=2**31 // (2 * 16 * 16))


@pytest.mark.parametrize("name", STEPS)
def test_interpreted_kernel_matches_the_reference(interpreted, name):
    interpreted(assert_matches_reference, STEPS[name], torch.float32, "cpu")


def test_interpreted_kernel_reaches_past_32_bit_offsets_in_float16(interpreted):
    interpreted(assert_matches_reference, FAR, torch.float16, "cpu")


@pytest.mark.parametrize("capability", [86, 90])
def test_lengths_and_batch_sizes_never_compile_another_binary(compiled, capability):
    shapes = [((1, 1),), ((1, 256),), ((1, 33),) * 16, ((16, 16),), ((17, 700), (1, 5))]
    steps = [Step(shape, heads=8, dim=128) for shape in shapes]
    steps += [replace(step, window=32, heads_first=True) for step in steps]
    binaries = compiled(capability, launch, steps, torch.bfloat16)
    assert [name for name, _ in binaries] == ["attend", "attend", "combine", "store"]
    assert max(shared for _, shared in binaries) <= SM_86_SHARED_BYTES


@pytest.mark.parametrize(("dim", "dtype"), [(256, torch.float16), (80, torch.float32)])
def test_the_largest_tiles_fit_the_shared_memory_of_sm_86(compiled, dim, dtype):
    steps = [Step(shape, dim=dim, softcap=50.0) for shape in (((1, 9),), ((9, 9),))]
    assert 0 < max(shared for _, shared in compiled(86, launch, steps, dtype)) <= SM_86_SHARED_BYTES


def test_without_triton_there_is_no_kernel_and_the_log_says_why(monkeypatch, caplog):
    monkeypatch.setitem(sys.modules, "runner.kernels.cuda.attention", None)
    assert attention_kernel() is None
    assert "Triton" in caplog.text


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", STEPS)
def test_kernel_matches_the_reference_on_the_gpu(name, dtype):
    assert_matches_reference(STEPS[name], dtype, "cuda")


@pytest.mark.gpu
@pytest.mark.parametrize(
    "step",
    [
        replace(LLAMA, sequences=((1, 20_000),)),
        replace(LLAMA, sequences=tuple((1, 1 + 13 * row) for row in range(140))),
        replace(LLAMA, sequences=((1, 900), (2048, 3000))),
        replace(LLAMA, dim=256, softcap=50.0, window=40),
        FAR,
    ],
)
def test_full_size_steps_match_the_reference_on_the_last_gpu(step):
    assert_matches_reference(step, torch.float16, f"cuda:{torch.cuda.device_count() - 1}")
