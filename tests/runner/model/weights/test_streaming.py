import logging
import re
import weakref
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from runner import LLMPipeline, ModelLoadError
from runner.checkpoint import contents
from runner.model.layers.packed import PackedLinear
from runner.model.layers.packer import Packer
from runner.model.weights import streaming
from tests.checkpoints import edit_tensors, gap, own_logprobs, save_source, served
from tests.programs import require
from tests.tiny import save_tiny_model
from tests.weights import random_weights


@pytest.fixture
def reads(monkeypatch):
    """For each matrix that is read from a file, how many that were read before it are still in memory."""
    require("g++")
    held, counts, open_tensors = [], [], contents.open_tensors

    def watched(stored):
        def read():
            counts.append(sum(reference() is not None for reference in held))
            held.append(weakref.ref((tensor := stored.read()).untyped_storage()))
            return tensor

        return replace(stored, read=read) if len(stored.shape) == 2 else stored

    monkeypatch.setattr(
        contents,
        "open_tensors",
        lambda files: {name: watched(it) for name, it in open_tensors(files).items()},
    )
    return counts


@pytest.mark.parametrize("quantization", ["none", "int4"])
def test_each_matrix_is_packed_and_freed_before_the_next_is_read(tmp_path, reads, quantization):
    served(save_source(tmp_path, "qwen2"), quantization=quantization)
    assert reads == [0] * 16


def test_a_failure_stops_the_reading_and_is_explained(tmp_path, reads, monkeypatch):
    def pack(*_):
        raise torch.OutOfMemoryError

    monkeypatch.setattr(Packer, "pack", pack)
    with pytest.raises(ModelLoadError, match="memory ran out while loading"):
        LLMPipeline(save_source(tmp_path, "qwen2"))
    assert len(reads) == 1


def test_a_slow_load_logs_its_progress(tiny_model, caplog, monkeypatch):
    monkeypatch.setattr(streaming, "_PROGRESS_SECONDS", 0)
    caplog.set_level(logging.INFO, "runner")
    served(tiny_model)
    shares = [int(share) for share in re.findall(r"Reading weights: (\d+)% of", caplog.text)]
    assert shares == sorted(shares)
    assert (shares[0], shares[-1]) == (0, 99)


@pytest.mark.parametrize("quantization", ["int8", "int4", "nf4"])
def test_experts_are_quantised_at_load_too(tmp_path, quantization):
    source = save_source(tmp_path, "mixtral")
    logprobs, info = served(source, quantization=quantization)
    share, most = (0.55, 0.06) if quantization == "int8" else (0.4, 0.4)
    assert info.weight_bytes < share * (source / "model.safetensors").stat().st_size
    assert gap(logprobs, own_logprobs(source)) < most


@pytest.mark.parametrize("is_zip", [True, False])
def test_a_pickle_that_holds_a_tied_matrix_twice_keeps_it_once(tiny_model, tmp_path, is_zip):
    tensors = load_file(save_tiny_model(tmp_path) / "model.safetensors")
    tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"]
    torch.save(tensors, tmp_path / "pytorch_model.bin", _use_new_zipfile_serialization=is_zip)
    (tmp_path / "model.safetensors").unlink()
    logprobs, info = served(tmp_path)
    assert gap(logprobs, own_logprobs(tiny_model)) < 1e-4
    assert info.weight_bytes == served(tiny_model)[1].weight_bytes


@pytest.mark.parametrize("kernels", ["auto", "off"])
def test_a_head_that_differs_from_its_embedding_is_not_tied_whatever_the_configuration_says(
    tmp_path, kernels
):
    def add_head(tensors):
        tensors["lm_head.weight"] = tensors["model.embed_tokens.weight"].flip(0)

    edit_tensors(save_tiny_model(tmp_path) / "model.safetensors", add_head)
    assert gap(served(tmp_path, native_kernels=kernels)[0], own_logprobs(tmp_path)) < 1e-4


def test_a_model_that_only_asks_for_a_weights_type_gets_no_second_copy(monkeypatch):
    weights = random_weights("q4_0", 48, 64)
    layer, unpacked = PackedLinear(Packer(torch.float32, native=True).pack([weights], "cpu")), []
    monkeypatch.setattr(layer, "unpack", lambda: unpacked.append(1) or PackedLinear.unpack(layer))
    assert (layer.weight.dtype, layer.weight.device.type, layer.weight.shape) == (
        torch.float32,
        "cpu",
        (48, 64),
    )
    assert not unpacked
    torch.testing.assert_close(torch.cat([layer.weight]), weights.dense())
    torch.testing.assert_close(layer.weight @ torch.eye(64), weights.dense())
    assert unpacked == [1]
