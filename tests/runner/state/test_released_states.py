"""Files that releases saved: a5dd0d1 wrote `version_1`, and 68bcea5 `version_2`. Never rewrite them."""

import json
import re
import shutil
from pathlib import Path

import pytest
import torch

from runner import LLMPipeline, StateError
from tests.adapters import save_lora

VERSION_1, VERSION_2 = (Path(__file__).parent / f"version_{number}" for number in (1, 2))


def test_a_version_1_file_opens_whole():
    expected = json.loads((VERSION_1 / "expected.json").read_text())
    with LLMPipeline(VERSION_1 / "model", dtype="float32") as llm, llm.context() as context:
        context.load_state(VERSION_1 / "state.safetensors")
        assert context.tokens == expected["tokens"]
        reply = context.generate()
    assert (reply.text, reply.usage.cached_tokens) == (expected["rest"], len(expected["tokens"]) - 1)


@pytest.mark.parametrize("name", ["hermes", "llama", "mistral", "mistral_args"])
def test_a_version_1_file_carries_on_its_tool_call(name):
    with LLMPipeline(VERSION_1 / "model", dtype="float32") as llm, llm.context() as context:
        context.load_state(VERSION_1 / f"{name}.safetensors")
        context.load_state(context.save_state())
        reply = context.generate()
    rest = [reply.text, [[call.name, call.arguments] for call in reply.tool_calls], reply.finish_reason]
    assert rest == json.loads((VERSION_1 / "calls.json").read_text())[name]


@pytest.mark.parametrize(("kind", "cached"), [("windows", 75), ("latent", 0), ("hybrid", 0)])
def test_a_version_1_file_opens_on_a_model_whose_cache_has_since_changed(tmp_path, kind, cached):
    """Windows were saved whole, latents expanded, and recurrent states not at all."""
    for folder in ("model", kind):
        shutil.copytree(VERSION_1 / folder, tmp_path, dirs_exist_ok=True)
    state, expected = (
        (tmp_path / "state.safetensors").read_bytes(),
        json.loads((tmp_path / "expected.json").read_text()),
    )
    (tmp_path / "state.safetensors").unlink()
    with LLMPipeline(tmp_path, dtype="float32") as llm, llm.context() as context:
        context.load_state(state)
        assert (llm.info.paged, len(context.tokens)) == (True, expected["length"])
        reply = context.generate()
    assert (list(reply.token_ids), reply.usage.cached_tokens) == (expected["rest"], cached)


def model_folder(folder, kind):
    """The first model's tokenizer, with the weights of `kind`."""
    for source in (VERSION_1 / "model", VERSION_1 / kind, VERSION_2 / kind):
        if source.exists():
            shutil.copytree(source, folder, dirs_exist_ok=True, ignore=shutil.ignore_patterns("state.*"))
    return folder


def assert_carries_on(llm, name):
    """The reply goes on as it did in the release, from the file's cache, which holds the right numbers."""
    with llm.context() as context, llm.context(cache_salt="not from the file") as fresh:
        context.load_state(VERSION_2 / f"{name}.safetensors")
        length, reply = len(context.tokens), context.generate()
        fresh.eval(context.tokens)
        torch.testing.assert_close(context.logits, fresh.logits, atol=1e-3, rtol=0)
    assert json.loads((VERSION_2 / "expected.json").read_text())[name] == {
        "length": length,
        "cached": reply.usage.cached_tokens,
        "token_ids": list(reply.token_ids),
        "reasoning": reply.reasoning,
        "text": reply.text,
        "calls": [[call.name, call.arguments] for call in reply.tool_calls],
        "finish_reason": reply.finish_reason,
    }


@pytest.mark.parametrize(
    "kind", ["full", "windows", "shared_layers", "latent", "hybrid", "mamba", "fallback"]
)
def test_a_version_2_file_opens_whole_for_every_kind_of_cache(tmp_path, kind):
    with LLMPipeline(model_folder(tmp_path, kind), dtype="float32") as llm:
        assert_carries_on(llm, kind)


def test_a_version_2_file_is_the_base_models_where_adapters_are_served(tmp_path):
    base = model_folder(tmp_path / "base", "full")
    save_lora(tmp_path / "adapter", base)
    with LLMPipeline(base, lora_modules={"a": tmp_path / "adapter"}, dtype="float32") as llm:
        assert_carries_on(llm, "full")
        with llm.context(adapter="a") as context, pytest.raises(StateError, match="different adapter"):
            context.load_state(VERSION_2 / "full.safetensors")


@pytest.fixture(scope="module")
def latent_llm(tmp_path_factory):
    with LLMPipeline(model_folder(tmp_path_factory.mktemp("latent"), "latent"), dtype="float32") as llm:
        yield llm


def test_a_version_2_file_carries_on_a_thought_with_a_budget_and_then_a_call_in_its_own_markup(latent_llm):
    assert_carries_on(latent_llm, "tools")


def test_a_version_2_file_carries_on_mirostat_penalties_and_bad_words(latent_llm):
    assert_carries_on(latent_llm, "rules")


def test_a_version_2_file_with_no_reply_holds_its_prompt(latent_llm):
    with latent_llm.context() as context:
        context.load_state(VERSION_2 / "prompt.safetensors")
        assert context.tokens == latent_llm.tokenize("Once upon a time")
        assert context.generate().usage.cached_tokens == 15


def test_a_version_2_slot_keeps_its_salt_and_its_choices_draws(latent_llm):
    prompt, slot = "Once upon a time, far", latent_llm.slot()
    slot.restore(VERSION_2 / "slot.safetensors")
    cached = [latent_llm.generate(prompt, slot.params, cache_salt=salt).usage for salt in ("tenant", "other")]
    assert [usage.cached_tokens for usage in cached] == [16, 0]
    with latent_llm.context() as context:
        context.load_state(VERSION_2 / "slot.safetensors")
        saved = context.tokens
        context.truncate(len(prompt))
        assert context.generate().text == "jbbbbvjb"
        assert context.tokens == saved, "it was the second of two choices"


@pytest.mark.parametrize(
    ("name", "options"),
    [
        ("bfloat16", {"dtype": "bfloat16"}),
        ("int8", {"dtype": "float32", "quantization": "int8"}),
        ("int4", {"dtype": "float32", "quantization": "int4"}),
    ],
)
def test_a_version_2_file_from_a_rounded_model_opens_whole(name, options):
    with LLMPipeline(VERSION_1 / "model", **options) as llm, llm.context() as context:
        context.load_state(VERSION_2 / f"{name}.safetensors")
        length, reply = len(context.tokens), context.generate()
    assert (length, reply.usage.cached_tokens) == (16, 15)
    assert re.fullmatch("([b-k]{3}a){3}", reply.text), "the rest of the reply that it was saved in"
