"""Saved states: exact, safe to write, and refused with the reason when they are not right."""

import errno
import json
import os
import subprocess
import sys

import pytest
import safetensors.torch
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner import LLMPipeline, SamplingParams, StateError
from runner.state import disk
from tests.oracle import engine_of, greedy, settled_stats, tiny_prompt
from tests.tiny import save_tiny_model

# Every letter "a" is held back, since it might begin the stop string.
PARAMS = SamplingParams(
    max_tokens=60,
    seed=11,
    mirostat=2,
    repetition_penalty=1.2,
    logit_bias={70: 1.5},
    regex="([b-k]{3}a)+!{9}",
    stop=["aZ"],
)


@pytest.fixture(scope="module")
def state(tiny_llm):
    with tiny_llm.context() as context:
        with context.stream("Once", PARAMS) as stream:
            next(stream)
        return context.save_state()


def test_a_new_process_with_another_block_size_carries_on_exactly(tiny_llm, tiny_model, tmp_path):
    whole = tiny_llm.generate("Once", PARAMS)
    with tiny_llm.context() as context:
        with context.stream("Once", PARAMS) as stream:
            text = "".join(next(stream).text for _ in range(12))
        context.save_state(tmp_path / "state")
    assert len(text) == 11, "the twelfth letter is held back"
    program = """
import json, sys
from runner import LLMPipeline
with LLMPipeline(sys.argv[1], dtype="float32", block_size=8) as llm, llm.context() as context:
    context.load_state(sys.argv[2])
    reply = context.generate()
    print(json.dumps([reply.text, reply.usage.cached_tokens]))
"""
    output = subprocess.check_output([sys.executable, "-c", program, tiny_model, tmp_path / "state"])
    rest, cached = json.loads(output)
    assert text + rest == whole.text
    assert len(rest) > 20
    assert cached == 4 + 12 - 1, "all but the last token came from the file"


@settings(max_examples=400, derandomize=True, deadline=None)
@given(data=st.data())
def test_a_truncated_or_altered_state_is_refused_and_changes_nothing(tiny_llm, state, data):
    at = data.draw(st.integers(0, 2000) | st.integers(0, len(state) - 1))
    byte = data.draw(
        st.none() | st.integers(0, 255).filter(lambda b: b != state[at] and not chr(b).isspace())
    )
    damaged = state[:at] if byte is None else state[:at] + bytes([byte]) + state[at + 1 :]
    with tiny_llm.context() as context:
        context.eval("mine")
        with pytest.raises(StateError, match="saved state"):
            context.load_state(damaged)
        assert context.tokens == tiny_llm.tokenize("mine")


@pytest.mark.parametrize(
    ("metadata", "reason"),
    [(None, "not a saved state"), ({"format": "llm-runner-state", "version": "4"}, "format version '4'")],
)
def test_other_safetensors_files_are_refused(tiny_llm, metadata, reason):
    with pytest.raises(StateError, match=reason):
        tiny_llm.context().load_state(safetensors.torch.save({"tokens": torch.zeros(3)}, metadata))


@pytest.mark.parametrize(
    ("config", "options", "reason"),
    [
        ({"initializer_range": 0.1}, {}, "weights"),
        ({"rms_norm_eps": 0.5}, {}, "weights"),
        ({}, {"dtype": "bfloat16"}, "precision"),
        ({}, {"quantization": "int8"}, "quantization"),
    ],
)
def test_another_models_state_is_refused(state, tmp_path, config, options, reason):
    with (
        LLMPipeline(save_tiny_model(tmp_path, **config), **{"dtype": "float32"} | options) as other,
        pytest.raises(StateError, match=f"another model: different {reason}$"),
    ):
        other.context().load_state(state)


def test_a_state_opens_on_a_copy_of_the_model_with_other_kernels_but_not_with_another_tokenizer(
    state, tmp_path
):
    with LLMPipeline(save_tiny_model(tmp_path), dtype="float32", native_kernels="off") as copy:
        context = copy.context()
        context.load_state(state)
        assert context.generate().text
    tokenizer = tmp_path / "tokenizer.json"
    tokenizer.write_text(tokenizer.read_text().replace('"a":', '"aa":'))
    with (
        LLMPipeline(tmp_path, dtype="float32") as other,
        pytest.raises(StateError, match="different tokenizer"),
    ):
        other.context().load_state(state)


def test_a_kill_at_any_line_of_a_save_leaves_the_old_file_or_the_new_one(tmp_path):
    # Dies as SIGKILL would, with no clean-up and no flush, at the nth line or call that the save runs.
    program = """
import os, pathlib, runpy, sys
write, left = runpy.run_path(sys.argv[1])["write_atomically"], int(sys.argv[3])
def trace(frame, event, argument):
    global left
    if frame.f_code.co_filename != sys.argv[1]:
        return None
    left -= 1
    return trace if left else os._exit(9)
sys.settrace(trace)
write(pathlib.Path(sys.argv[2]), b"new" * 100_000)
"""
    file, outcomes = tmp_path / "state", []
    for line in range(1, 99):
        file.write_bytes(b"old")
        result = subprocess.run([sys.executable, "-S", "-c", program, disk.__file__, file, str(line)])
        if result.returncode != 9:
            break
        outcomes.append(file.read_bytes())
    assert result.returncode == 0
    assert set(outcomes) == {b"old", b"new" * 100_000}


def test_a_full_disk_leaves_the_earlier_file_and_nothing_else(tiny_llm, state, tmp_path, monkeypatch):
    def no_space(descriptor):
        raise OSError(errno.ENOSPC, os.strerror(errno.ENOSPC))

    (tmp_path / "state").write_bytes(state)
    monkeypatch.setattr(os, "fsync", no_space)
    with pytest.raises(OSError, match="No space"):
        tiny_llm.context().save_state(tmp_path / "state")
    assert [file.read_bytes() for file in tmp_path.iterdir()] == [state]


def test_a_slot_saves_restores_and_erases_its_sequence(tiny_llm, tmp_path):
    prompt, slot = tiny_prompt(70, "slot"), tiny_llm.slot()

    def cached():
        return tiny_llm.generate(prompt, greedy(1), cache_salt="slot").usage.cached_tokens

    stream = tiny_llm.stream(prompt, greedy(10), cache_salt="slot")
    slot.assign(stream)
    list(stream)
    assert (slot.n_decoded, slot.n_remain) == (10, 0)
    with pytest.raises(StateError, match="only 100 are allowed"):
        slot.save(tmp_path / "state", max_bytes=100)
    saved = slot.save(tmp_path / "state")
    assert saved == (80, (tmp_path / "state").stat().st_size)
    assert (slot.erase(), cached()) == (80, 0)
    with pytest.raises(StateError, match="empty"):
        slot.save(tmp_path / "state")

    slot.restore(tmp_path / "state")
    slot.erase()
    assert (slot.restore(tmp_path / "state"), cached()) == (saved, 64)
    slot.erase()
    assert settled_stats(tiny_llm).blocks_used == 0
    assert not engine_of(tiny_llm).active_requests
