"""An adapter that cannot be served beside others is refused by name, and never served as its base."""

import logging

import pytest
import torch

from runner import InvalidRequestError, LLMPipeline, ModelLoadError, check_machine
from tests.adapters import GREEDY, PROMPT, error, save_lora
from tests.checkpoints import edit_tensors, save_adapter
from tests.tiny import save_tiny_model

QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
SMALL = {"max_model_len": 64, "max_num_seqs": 4}


@pytest.fixture(scope="module")
def llm(tiny_model, four):
    with LLMPipeline(tiny_model, lora_modules={"kept": four[0]["all"]}, enable_lora=True, **SMALL) as llm:
        yield llm


@pytest.mark.parametrize(
    ("settings", "reason"),
    [
        ({"use_dora": True}, "it is a DoRA"),
        ({"modules_to_save": ["model.norm"]}, "it has a model.norm.weight of its own"),
        ({"targets": ("q_proj", "lm_head")}, "it changes lm_head"),
        ({"targets": ("embed_tokens",)}, "it changes model.embed_tokens"),
    ],
)
def test_by_check_at_the_start_and_while_serving_alike(llm, tiny_model, tmp_path, settings, reason):
    save_adapter(tmp_path, tiny_model, **settings)
    with pytest.raises(ModelLoadError, match=f"adapter 'kept': {reason}.*; serve it as MODEL_ID") as caught:
        llm.load_adapter("kept", tmp_path, replace=True)
    finding = check_machine(tiny_model, lora_modules={"kept": tmp_path})[-1]
    assert (finding.ok, finding.detail) == (False, str(caught.value))


def test_a_failed_replacement_leaves_the_adapter_as_it_was(llm, tiny_model, four, tmp_path):
    modules, models = four
    save_lora(tmp_path / "nan", tiny_model)
    weights = tmp_path / "nan/adapter_model.safetensors"
    edit_tensors(weights, lambda all: all[f"{QUERY}.lora_B.weight"][0].fill_(torch.nan))
    save_lora(tmp_path / "other", save_tiny_model(tmp_path / "wider", hidden_size=128))
    save_lora(tmp_path / "cut", tiny_model)
    (tmp_path / "cut/adapter_model.safetensors").write_bytes(weights.read_bytes()[:-9])
    faults = {
        modules["wide"]: r"rank of 17 is over MAX_LORA_RANK \(16\); raise that, or serve it as MODEL_ID",
        tmp_path / "nan": "are not finite",
        tmp_path / "other": "has another shape",
        tmp_path / "cut": "damaged or incomplete",
        tmp_path / "absent": "neither a folder nor a hub id",
        tiny_model: "is a whole model",
    }
    for path, reason in faults.items():
        with pytest.raises(ModelLoadError, match=f"adapter 'kept': .*{reason}"):
            llm.load_adapter("kept", path, replace=True)
    assert error(models["all"], PROMPT, llm.generate(PROMPT, GREEDY, adapter="kept").choices[0]) < 1e-4


@pytest.mark.parametrize(
    ("family", "reason"),
    [("bloom", "this model runs on the fallback path"), ("deepseek_v3", "it changes .*kv_b_proj")],
)
def test_what_a_model_does_not_compute_token_by_token(tmp_path, family, reason):
    base = save_tiny_model(tmp_path / "base", family)
    save_lora(tmp_path / "adapter", base, skipped=())
    with pytest.raises(ModelLoadError, match=f"adapter 'a': {reason}.*; serve it as MODEL_ID"):
        LLMPipeline(base, lora_modules={"a": tmp_path / "adapter"}, **SMALL)


def test_with_adapters_the_model_is_served_without_ranks(tiny_model, four, caplog):
    modules, models = four
    with LLMPipeline(tiny_model, lora_modules=modules, tensor_parallel_size=2, **SMALL) as llm:
        assert "Serving without TENSOR_PARALLEL_SIZE=2: ranks take no LORA_MODULES" in caplog.text
        assert error(models["one"], PROMPT, llm.generate(PROMPT, GREEDY, adapter="one").choices[0]) < 1e-4


def test_a_model_without_room_says_how_to_make_some(tiny_llm, four):
    with pytest.raises(ModelLoadError, match="ENABLE_LORA"):
        tiny_llm.load_adapter("a", four[0]["one"])


@pytest.mark.parametrize("name", ["", "two\nlines", "n" * 257, None])
def test_a_name_must_be_printable(llm, four, name):
    with pytest.raises(InvalidRequestError, match="name must have 1 to 256 printable"):
        llm.load_adapter(name, four[0]["one"])


def test_an_adapters_own_chat_template_is_not_passed_over_in_silence(llm, tiny_model, tmp_path, caplog):
    save_lora(tmp_path, tiny_model)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}")
    with caplog.at_level(logging.WARNING):
        llm.load_adapter("own", tmp_path)
    assert "the base model's chat template, not its own" in caplog.text
