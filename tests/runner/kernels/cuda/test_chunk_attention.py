"""Wide prompt chunks on torch's kernels, beside other sequences that stay on Triton's."""

from contextlib import contextmanager
from dataclasses import replace
from unittest.mock import patch

import pytest
import torch

from runner.kernels.paged import ChunkChoice
from runner.kernels.reference import ReferenceChunks
from tests.runner.kernels.cuda.steps import Step, assert_matches_reference, run
from tests.runner.kernels.cuda.without_gpu import CAPABILITIES

pytest.importorskip("triton")

LEAST_WIDTH, QUERIES = 20, 40
# The chunks of 37 and 32 are padded for cuDNN; that of 21 is too narrow, and that of 5 stays on Triton.
CHUNKS = Step(((1, 33), (37, 37), (5, 90), (32, 32 + 128 + 64 + 32 + 7), (1, 200), (21, 150)))
STEPS = {
    "beside streams": CHUNKS,
    "alone": Step(((40, 104),)),
    "last in the step": Step(((1, 300), (33, 50))),
    "sinks": replace(CHUNKS, sinks=True),
    "rotated, in blocks of five": replace(CHUNKS, rotary_dim=16, block_size=5),
    "8 bits": replace(CHUNKS, quantised=True),
}


@contextmanager
def attention_with(name):
    """With pieces so short that these steps have several."""
    from runner.kernels.cuda import chunk_attention
    from runner.kernels.cuda.attention import TritonAttention

    kernels = [chunk_attention.FlashChunks(), chunk_attention.CudnnChunks(QUERIES), ReferenceChunks()]
    kernel = next(kernel for kernel in kernels if kernel.name == name)
    with patch.multiple(chunk_attention, _LONGEST_PIECE=64, CUDNN_PIECES=(64, 32)):
        yield TritonAttention(ChunkChoice(kernel, LEAST_WIDTH, 0))


@pytest.mark.parametrize("kernel", ["flash", "cuDNN", "torch"])
@pytest.mark.parametrize("name", STEPS)
def test_chunks_attended_apart_match_the_reference(gpu, name, kernel):
    with attention_with(kernel) as attention:
        assert_matches_reference(STEPS[name], torch.float16, "cuda", attention)


def test_torchs_attention_takes_windows_and_caps_too(gpu):
    with attention_with("torch") as attention:
        assert_matches_reference(replace(CHUNKS, window=30, softcap=2.0), torch.float32, "cuda", attention)


@contextmanager
def flash_on_the_cpu():
    from runner.kernels.cuda import chunk_attention

    def flash(query, keys, values, is_causal, scale):
        operator = torch.ops.aten._scaled_dot_product_flash_attention_for_cpu
        return operator(query, keys, values, is_causal=is_causal, scale=scale)

    with patch.multiple(chunk_attention, _flash=flash, _cudnn=flash), attention_with("cuDNN") as attention:
        yield attention


def check_interpreted(step):
    with flash_on_the_cpu() as attention:
        assert_matches_reference(step, torch.float32, "cpu", attention)


@pytest.mark.parametrize("name", STEPS)
def test_interpreted_programs_gather_the_pieces_and_skip_the_chunks(interpreted, name):
    interpreted(check_interpreted, STEPS[name])


def launch_gathers(quantised):
    from runner.kernels.cuda import attention

    with (
        flash_on_the_cpu() as kernel,
        patch.object(attention._Launches, "store", lambda _, query, *rest: query),
    ):
        for sequence in ((40, 104), (33, 33 + 17), (32, 32 + 16)):
            run(kernel, Step((sequence,), dim=128, quantised=quantised), torch.float16, "cpu")


@pytest.mark.parametrize("capability", CAPABILITIES)
@pytest.mark.parametrize("quantised", [False, True])
def test_gathering_compiles_once(compiled, capability, quantised):
    (binary,) = compiled(capability, launch_gathers, quantised)
    assert (binary.name, binary.spilled_bytes) == ("gather_cache", 0)


def test_cudnn_sees_the_same_few_shapes_whatever_the_chunk(cards):
    from dev.card import Card

    shapes, machine = set(), cards(Card())

    def note(name, arguments):
        if "cudnn" in name:
            shapes.add(tuple((tensor.shape, tensor.stride()) for tensor in arguments[:3]))
        return 0

    machine.duration = note
    with attention_with("cuDNN") as attention:
        for width, past in ((40, 0), (31, 7), (35, 100), (39, 333)):
            run(attention, Step(((width, past + width), (1, 9))), torch.float16, "cuda")
    assert len(shapes) == 3  # the chunk itself, and a piece of each length
