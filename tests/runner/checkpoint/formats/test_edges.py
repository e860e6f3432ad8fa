"""Every reader over the edges of its format: one group, a short last group, and few outputs."""

import itertools
import json
import random

import gguf
import pytest
import torch
from bitsandbytes import functional as bitsandbytes

from runner.checkpoint.formats.coded import DECODING_ERRORS, single
from runner.checkpoint.formats.gguf import blocks
from runner.checkpoint.formats.joining import join
from runner.checkpoint.formats.schemes import find_scheme
from runner.checkpoint.storage.tensors import Stored
from runner.model.layers.packer import Packer
from tests.checkpoints import FORMATS, gguf_blocks
from tests.weights import assert_near

CPU = torch.device("cpu")


def shapes(output_step=1, input_step=1):
    """Around the sizes of a word, a group and a panel, and some at random; in the steps that a format has."""
    generator = random.Random(0)
    edges = itertools.product((1, 3, 8, 33), (16, 32, 120, 128, 144, 256))
    others = [(generator.randint(1, 140), generator.randint(16, 400)) for _ in range(6)]
    rounded = {
        (rows + -rows % output_step, columns + -columns % input_step) for rows, columns in (*edges, *others)
    }
    return sorted(rounded)


def random_matrix(shape):
    return 0.06 * torch.randn(shape, generator=torch.Generator().manual_seed(0))


def as_stored(tensor):
    """As a file holds it, whatever strides the writer left."""
    flat = tensor.flatten().clone()
    return Stored(tuple(tensor.shape), tensor.dtype, lambda: flat.view(tensor.shape))


@pytest.fixture
def read(tmp_path):
    """The matrix that some tensors make under a `quantization_config`."""

    def read(settings, tensors):
        (tmp_path / "config.json").write_text(json.dumps({"quantization_config": settings}))
        stored = {f"layer.{name}": as_stored(tensor) for name, tensor in tensors.items()}
        return find_scheme(tmp_path, stored).read(stored)["layer.weight"]

    return read


def assert_stands_for(coded, expected):
    """Read, outlined from its headers, and multiplied."""
    inputs = expected.shape[1]
    (weights,), (outline,) = coded.read(inputs, CPU), coded.outline(inputs)
    torch.testing.assert_close(weights.dense(), expected.float(), atol=2e-6, rtol=1e-5)
    assert (outline.kind, outline.outputs) == (weights.kind, weights.outputs)
    assert_near(
        Packer(torch.float32, native=True).pack([weights], CPU).multiply(torch.eye(inputs)).T, expected, 0.02
    )
    return weights


@pytest.mark.parametrize("name", FORMATS)
def test_a_matrix_of_any_shape_is_read_as_it_was_written(read, name):
    quantise, settings = FORMATS[name]
    input_step = {"nvfp4": 16, "mxfp4": 32}.get(name.removeprefix("modelopt "), 1)
    for shape in shapes(8 if "awq" in name else 1, input_step):
        tensors, dense = quantise(random_matrix(shape))
        assert assert_stands_for(read(settings, tensors), dense).scales is not None


@pytest.mark.parametrize("nested", [False, True])
def test_bitsandbytes_blocks_may_run_on_from_row_to_row(read, nested):
    for shape in shapes():
        codes, state = bitsandbytes.quantize_4bit(
            random_matrix(shape), quant_type="nf4", compress_statistics=nested
        )
        tensors = {"weight": codes} | {
            f"weight.{name}": it for name, it in state.as_dict(packed=True).items()
        }
        scales = state.absmax
        if nested:
            scales = bitsandbytes.dequantize_blockwise(scales, state.state2) + state.offset
        levels = state.code[torch.cat([codes >> 4, codes & 15], dim=1).flatten().long()]
        count = shape[0] * shape[1]
        expected = (levels[:count] * scales.repeat_interleave(state.blocksize)[:count]).view(shape)
        assert_stands_for(read({"load_in_4bit": True}, tensors), expected)


def test_bitsandbytes_int8_of_any_shape(read):
    for shape in shapes():
        codes, peaks, _ = bitsandbytes.int8_vectorwise_quant(random_matrix(shape).half())
        expected = bitsandbytes.int8_vectorwise_dequant(codes, peaks)
        assert_stands_for(read({"load_in_8bit": True}, {"weight": codes, "SCB": peaks}), expected)


def gguf_matrix(name, outputs, block_count):
    """A matrix in its file, and what the `gguf` package says that it means."""
    kind = gguf.GGMLQuantizationType[name]
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    rows = gguf_blocks(kind, random_matrix((outputs, block_count * weights)))
    stored = as_stored(torch.from_numpy(rows).view(outputs, block_count, size))
    return single({"": stored}, blocks.decoder(kind)), torch.from_numpy(gguf.dequantize(rows, kind))


@pytest.mark.parametrize("name", blocks.KEPT)
def test_each_type_of_gguf_block_means_what_the_gguf_package_says(name):
    for outputs, block_count in itertools.product((1, 6), (1, 3)):
        assert assert_stands_for(*gguf_matrix(name, outputs, block_count)).scales is not None


def test_any_two_gguf_types_join_exactly_and_stay_codes():
    sizes = {name: gguf.GGML_QUANT_SIZES[gguf.GGMLQuantizationType[name]][0] for name in blocks.KEPT}
    matrices = [gguf_matrix(name, 2, 256 // size) for name, size in sizes.items()]
    for (gate, gate_dense), (up, up_dense) in itertools.combinations(matrices, 2):
        (weights,) = join([gate, up]).read(256, CPU)
        torch.testing.assert_close(weights.dense(), torch.cat([gate_dense, up_dense]), atol=2e-6, rtol=1e-5)
        assert weights.values.dtype == torch.uint8


def assert_refused(coded, inputs):
    with pytest.raises(DECODING_ERRORS):
        list(coded.read(inputs, CPU))


NEEDED = ("scales", "qzeros", "weight_zero_point", "weight_g_idx", "weight_global_scale", "weight_scale_2")


@pytest.mark.parametrize("name", FORMATS)
def test_a_matrix_that_lacks_a_tensor_or_some_of_its_scales_is_refused(read, name):
    quantise, settings = FORMATS[name]
    tensors, _ = quantise(random_matrix((512, 512)))
    needed = [*NEEDED, "g_idx"] if settings.get("desc_act") else NEEDED
    for lost in tensors.keys() & needed:
        assert_refused(read(settings, {key: it for key, it in tensors.items() if key != lost}), 512)
    for key in tensors.keys() & {"scales", "weight_scale", "weight_scale_inv"}:
        for axis, length in enumerate(tensors[key].shape):
            if length >= 4:
                assert_refused(
                    read(settings, tensors | {key: tensors[key].narrow(axis, 0, length // 4)}), 512
                )


@pytest.mark.parametrize("fault", ["a quarter of the scales", "no nested scales"])
def test_bitsandbytes_scales_that_are_incomplete_are_refused(read, fault):
    codes, state = bitsandbytes.quantize_4bit(random_matrix((8, 256)), compress_statistics=True)
    tensors = {"weight": codes} | {f"weight.{name}": it for name, it in state.as_dict(packed=True).items()}
    if fault == "no nested scales":
        del tensors["weight.nested_absmax"]
    else:
        tensors["weight.absmax"] = tensors["weight.absmax"][:8]
    assert_refused(read({"load_in_4bit": True}, tensors), 256)


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("gptq", {"group_size": 32}),
        ("gptq", {"group_size": -1}),
        ("awq", {"group_size": 256}),
        ("awq", {"group_size": 32, "extra_config": {"layer": {"group_size": 128}}}),
        ("fp8 blocks", {"weight_block_size": None}),
        ("fp8 whole", {"weight_block_size": [128, 128]}),
    ],
)
def test_tensors_that_are_whole_are_read_though_the_configuration_states_other_groups(read, name, changes):
    quantise, settings = FORMATS[name]
    tensors, dense = quantise(random_matrix((256, 512)))
    assert_stands_for(read(settings | changes, tensors), dense)
