"""A LoRA adapter gives the model that merging it would, or a refusal; never its base."""

import shutil

import pytest
import torch

from runner import LLMPipeline, ModelLoadError, StateError, check_machine
from tests.checkpoints import (
    RANK,
    edit_json,
    edit_tensors,
    gap,
    own_logprobs,
    save_adapter,
    save_quantised,
    save_source,
    served,
)


@pytest.fixture(scope="module")
def base(tmp_path_factory):
    return save_source(tmp_path_factory.mktemp("base"), "qwen2", tie_word_embeddings=True)


@pytest.mark.parametrize("kernels", ["auto", "off"])
@pytest.mark.parametrize(
    "settings",
    [
        {},
        {
            "use_rslora": True,
            "alphas": {"q_proj": 2},
            "targets": ("q_proj", "v_proj", "embed_tokens", "lm_head"),
        },
        {"use_dora": True},
        {"modules_to_save": ["lm_head", "model.norm"]},
        {"modules_to_save": ["model.embed_tokens"]},
    ],
    ids=["plain", "rslora and embeddings", "dora", "a head of its own", "an embedding of its own"],
)
def test_an_adapters_folder_serves_the_adapted_model(base, tmp_path, settings, kernels):
    expected = own_logprobs(save_adapter(tmp_path, base, **settings))
    assert gap(served(tmp_path, native_kernels=kernels)[0], expected) < 1e-4
    assert gap(own_logprobs(base), expected) > 0.2


def test_an_adapter_beside_its_base_is_applied_and_has_states_of_its_own(base, tmp_path):
    folder = shutil.copytree(base, tmp_path / "both")
    expected = own_logprobs(save_adapter(folder, "nowhere/else", plain=base))
    assert gap(served(folder)[0], expected) < 1e-4
    with LLMPipeline(base) as llm, llm.context() as context:
        state = context.save_state()
    with LLMPipeline(folder) as llm, llm.context() as context, pytest.raises(StateError, match="weights"):
        context.load_state(state)


def test_an_adapter_goes_over_a_quantised_base_which_stays_small(base, tmp_path):
    quantised, plain = save_quantised(base, tmp_path, "awq")
    expected = own_logprobs(save_adapter(tmp_path / "adapter", quantised, plain))
    logprobs, info = served(tmp_path / "adapter")
    assert gap(logprobs, expected) < 0.05
    assert info.weight_bytes < 1.25 * (quantised / "model.safetensors").stat().st_size


def test_an_adapter_goes_over_a_base_that_is_quantised_at_load(base, tmp_path):
    expected = own_logprobs(save_adapter(tmp_path, base))
    logprobs, info = served(tmp_path, quantization="int8")
    assert (info.quantization, gap(logprobs, expected) < 0.06) == ("int8", True)


def test_an_adapter_may_add_tokens(base, tmp_path):
    model = save_adapter(tmp_path, base)
    model.config.tie_word_embeddings = False
    model.resize_token_embeddings(300)
    tables = {
        f"base_model.model.{name}.weight": model.get_submodule(name).weight.data
        for name in ("lm_head", "model.embed_tokens")
    }
    edit_tensors(tmp_path / "adapter_model.safetensors", lambda all: all.update(tables))
    logprobs, info = served(tmp_path)
    assert (info.vocab_size, gap(logprobs, own_logprobs(model)) < 1e-4) == (300, True)


def configure(**changes):
    return lambda folder: edit_json(folder / "adapter_config.json", **changes)


def change_tensors(change):
    return lambda folder: edit_tensors(folder / "adapter_model.safetensors", change)


QUERY = "base_model.model.model.layers.0.self_attn.q_proj"
FAULTS = {
    "uses IA3": configure(peft_type="IA3"),
    "uses target_parameters": configure(target_parameters=["experts.down_proj"]),
    "uses init_lora_weights=pissa": configure(init_lora_weights="pissa"),
    "names no base model": configure(base_model_name_or_path=None),
    "adapter's base model: '/no/such/folder' is neither": configure(
        base_model_name_or_path="/no/such/folder"
    ),
    "is an adapter too": lambda at: configure(base_model_name_or_path=str(at))(at),
    "it is a DoRA, but .* lacks a magnitude": configure(use_dora=True),
    "lacks a magnitude for each output": change_tensors(
        lambda all: all.update({f"{QUERY}.lora_magnitude_vector": torch.ones(1)})
    ),
    "lora_alpha": configure(lora_alpha="much"),
    "lacks adapter_config.json": lambda at: (at / "adapter_config.json").unlink(),
    "lacks adapter_model.safetensors": lambda at: (at / "adapter_model.safetensors").unlink(),
    "is empty": change_tensors(dict.clear),
    "lacks a matching pair": change_tensors(lambda all: all.pop(f"{QUERY}.lora_B.weight")),
    "another shape": change_tensors(lambda all: all.update({f"{QUERY}.lora_A.weight": torch.ones(RANK, 9)})),
    "has no model.layers.7": change_tensors(
        lambda all: all.update({name.replace(".0.", ".7."): it.clone() for name, it in all.items()})
    ),
}


@pytest.mark.parametrize("message", FAULTS)
def test_an_adapter_that_cannot_be_applied_is_refused_by_check_and_serve_alike(base, tmp_path, message):
    save_adapter(tmp_path, base)
    FAULTS[message](tmp_path)
    with pytest.raises(ModelLoadError, match=message) as caught:
        LLMPipeline(tmp_path)
    assert check_machine(tmp_path)[-1].detail == str(caught.value)
