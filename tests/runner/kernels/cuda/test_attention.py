import random
import sys
from dataclasses import replace
from unittest.mock import MagicMock, patch

import pytest
import torch

from runner.kernels.cuda import attention_kernel
from tests.runner.kernels.cuda.steps import MIXED, STEPS, Step, assert_matches_reference, launch
from tests.runner.kernels.cuda.without_gpu import CAPABILITIES, SHARED_BYTES

LLAMA = Step(MIXED, heads=32, kv_heads=8, dim=128)
# Its blocks start at element 2**31 of the cache. Memory before them is reserved but never touched.
FAR = Step(((3, 20), (1, 2)), first_block=2**31 // (4 * 2 * 16 * 16))


@pytest.mark.parametrize("name", STEPS)
def test_interpreted_kernel_matches_the_reference(interpreted, name):
    interpreted(assert_matches_reference, STEPS[name], torch.float32, "cpu")


def test_interpreted_kernel_reaches_past_32_bit_offsets_in_float16(interpreted):
    interpreted(assert_matches_reference, FAR, torch.float16, "cpu")


def test_interpreted_kernel_keeps_small_8_bit_values_in_float16(interpreted):
    step = Step(((1, 200), (9, 40)), quantised=True, value_size=2**-8)
    interpreted(assert_matches_reference, step, torch.float16, "cpu")


def schedule_of(sequences):
    """Each sequence's count of splits, once it is seen that all fit in the launch and its scratch memory."""
    from runner.kernels.cuda import attention_programs, cache_programs

    first_program = MagicMock(**{"__getitem__.return_value": cache_programs.store[1, 1]})
    attend = MagicMock()
    with (
        patch.object(cache_programs, "store", first_program),
        patch.multiple(attention_programs, attend=attend, combine=MagicMock()),
    ):
        launch([step := Step(tuple(sequences))], torch.float16)
    (grid, _), call = attend.__getitem__.call_args.args[0], attend[0].call_args
    parts, schedule = call.args[5], call.args[7]
    splits, widths = schedule[:-2].view(4, -1)[1], torch.tensor(sequences)[:, 0]
    assert (splits * -(-widths // (call.kwargs["ROWS"] // call.kwargs["GROUP"]))).sum() <= grid
    assert schedule[-1] == widths[splits > 1].sum()  # the only tokens that `combine` visits
    assert (splits * widths)[splits > 1].sum() * step.heads <= len(parts)
    return splits.tolist()


def test_one_long_context_is_split_however_large_the_batch(interpreted):
    for others in ([(1, 20)] * 300, [(100, 100), (1, 20)]):
        *short, long = interpreted(schedule_of, [*others, (1, 30_000)])
        assert long >= 12
        assert set(short) == {1}


def test_every_split_has_a_program_and_room_for_its_part(interpreted):
    draw = random.Random(0)
    for _ in range(20):
        widths = draw.choices([1, 1, 1, 2, 31, 33, 90], k=draw.randint(1, 12))
        assert min(interpreted(schedule_of, [(n, n + draw.choice([0, 65, 130, 2000])) for n in widths])) >= 1


def assert_fit(binaries, capability):
    assert 0 < max(binary.shared_bytes for binary in binaries) <= SHARED_BYTES[capability]
    # Blackwell's assembler keeps a dozen words of the prompt tile on the stack.
    assert max(binary.spilled_bytes for binary in binaries) <= (64 if capability == 120 else 0)


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_lengths_and_batch_sizes_never_compile_another_binary(compiled, capability):
    shapes = [((1, 1),), ((1, 256),), ((1, 33),) * 16, ((16, 16),), ((17, 700), (1, 5))]
    steps = [Step(shape, heads=8, dim=128) for shape in shapes]
    steps += [replace(step, window=32, heads_first=True) for step in steps]
    binaries = compiled(capability, launch, steps, torch.bfloat16 if capability >= 80 else torch.float16)
    assert [binary.name for binary in binaries] == ["attend", "attend", "combine", "store"]
    assert all(binary.loads_ahead == (capability >= 80) for binary in binaries[:2])
    assert_fit(binaries, capability)


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_rotating_while_storing_compiles_once_with_norms_and_once_without(compiled, capability):
    steps = [
        Step(shape, heads=32, dim=256, rotary_dim=64, normed=normed)
        for shape in (((1, 1),), ((1, 33),) * 16, ((17, 700), (1, 5)))
        for normed in (False, True)
    ]
    stores = [binary for binary in compiled(capability, launch_stores, steps) if binary.name == "store"]
    assert len(stores) == 2
    assert not any(binary.spilled_bytes for binary in stores)


def launch_stores(steps):
    from runner.kernels.cuda import attention_programs

    with patch.multiple(attention_programs, attend=MagicMock(), combine=MagicMock()):
        launch(steps, torch.float16)


@pytest.mark.parametrize(
    ("capability", "dim", "dtype"),
    [(75, 256, torch.float16), (86, 256, torch.float16), (86, 80, torch.float32)],
)
def test_the_largest_tiles_fit_in_registers_and_shared_memory(compiled, capability, dim, dtype):
    steps = [Step(shape, dim=dim, softcap=50.0) for shape in (((1, 9),), ((9, 9),))]
    assert_fit(compiled(capability, launch, steps, dtype), capability)


@pytest.mark.parametrize("capability", [75, 86])
@pytest.mark.parametrize(
    "kind",
    [
        {"heads": 20, "kv_heads": 1, "dim": 576, "value_dim": 512, "latent": True},
        {"heads": 16, "dim": 512},
        {"heads": 16, "dim": 64, "sinks": True, "window": 8, "chunked": True},
        {"heads": 8, "dim": 256, "window": 8, "images": ((0, 1),)},
    ],
    ids=["latent", "wide", "sinks and chunks", "Gemma's images"],
)
def test_the_other_kinds_of_attention_fit_too(compiled, capability, kind):
    steps = [Step(shape, **kind) for shape in (((1, 9),), ((9, 9),))]
    assert_fit(compiled(capability, launch, steps, torch.float16), capability)


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_an_8_bit_cache_compiles_as_few_binaries_and_they_fit(compiled, capability):
    shapes = [((1, 1),), ((1, 33),) * 16, ((17, 700), (1, 5))]
    steps = [Step(shape, heads=8, dim=128, rotary_dim=128, quantised=True) for shape in shapes]
    binaries = compiled(capability, launch, steps, torch.bfloat16 if capability >= 80 else torch.float16)
    assert [binary.name for binary in binaries] == ["attend", "attend", "combine", "store"]
    assert all(binary.loads_ahead == (capability >= 80) for binary in binaries[:2])
    assert_fit(binaries, capability)


@pytest.mark.parametrize("capability", [75, 86])
def test_an_8_bit_latent_fits_too(compiled, capability):
    step = replace(STEPS["8 bits: wide latent"], sequences=((9, 9),))
    assert_fit(compiled(capability, launch, [step], torch.float16), capability)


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
        replace(LLAMA, sequences=((1, 20_000),), quantised=True),
        replace(LLAMA, sequences=((1, 900), (2048, 3000)), rotary_dim=128, quantised=True),
    ],
)
def test_full_size_steps_match_the_reference_on_the_last_gpu(step):
    assert_matches_reference(step, torch.float16, f"cuda:{torch.cuda.device_count() - 1}")
