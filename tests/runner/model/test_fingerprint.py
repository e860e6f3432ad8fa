"""A state belongs to the weights that were loaded, whatever has become of their files."""

import os
import re
import shutil
from pathlib import Path

import pytest

from runner import LLMPipeline, ModelLoadError, SamplingParams, StateError
from runner.checkpoint import contents
from tests.tiny import save_tiny_model

WEIGHTS = "model.safetensors"
VERSION_1 = Path(__file__).parents[1] / "state" / "version_1"


@pytest.fixture
def served(tiny_model, tmp_path):
    return shutil.copytree(tiny_model, tmp_path / "served")


@pytest.fixture
def other(tmp_path):
    return save_tiny_model(tmp_path / "other", initializer_range=0.1)


def state_of(llm):
    with llm.context() as context:
        context.generate("Once", SamplingParams(max_tokens=2))
        return context.save_state()


def test_files_renamed_into_place_do_not_change_whose_state_it_is(served, other, tiny_llm):
    with LLMPipeline(served) as llm:
        for name in (WEIGHTS, "config.json"):
            (other / name).replace(served / name)
        state = state_of(llm)
    with tiny_llm.context() as context:
        context.load_state(state)
        assert context.tokens
    with LLMPipeline(served) as llm, llm.context() as context, pytest.raises(StateError, match="weights"):
        context.load_state(state)


def test_a_save_is_refused_once_the_weights_are_overwritten_even_with_their_old_time(served, other):
    with LLMPipeline(served) as llm:
        before = (served / WEIGHTS).stat()
        with (served / WEIGHTS).open("r+b") as file:
            file.write((other / WEIGHTS).read_bytes())
        os.utime(served / WEIGHTS, ns=(before.st_atime_ns, before.st_mtime_ns))
        with pytest.raises(StateError, match=r"model\.safetensors was overwritten"):
            state_of(llm)


def test_weights_replaced_during_loading_are_not_served(served, other, monkeypatch):
    read = contents.open_tensors

    def replace_then_read(*arguments):
        (other / WEIGHTS).replace(served / WEIGHTS)
        return read(*arguments)

    monkeypatch.setattr(contents, "open_tensors", replace_then_read)
    with pytest.raises(ModelLoadError, match="changed while it was being read"):
        LLMPipeline(served)


@pytest.mark.parametrize("quantization", ["int8", "nf4"])
def test_a_version_1_state_from_a_model_that_bitsandbytes_quantised_opens_whole(quantization):
    with LLMPipeline(VERSION_1 / "model", quantization=quantization) as llm, llm.context() as context:
        context.load_state(VERSION_1 / f"state-{quantization}.safetensors")
        length, reply = len(context.tokens), context.generate()
    assert (length, reply.usage.cached_tokens) == (16, 15)
    assert re.fullmatch("([b-k]{3}a){3}", reply.text), "the rest of the reply that it was saved in"
