"""A checkpoint with a tower serves its language model, and never reads the tower."""

import pytest
import torch
from transformers import AutoConfig, AutoModelForImageTextToText

from runner import check_machine
from tests.checkpoints import edit_tensors, gap, own_logprobs, served
from tests.tiny import tiny_tokenizer

SIZES = {"hidden_size": 64, "intermediate_size": 128, "num_hidden_layers": 2, "num_attention_heads": 4}
TEXT = SIZES | {
    "vocab_size": 272,
    "num_key_value_heads": 2,
    "head_dim": 16,
    "initializer_range": 0.2,
    "pad_token_id": 0,
}
MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [4, 2, 2]}}
EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 48}
QWEN_TOWER = {"depth": 1, "hidden_size": 64, "intermediate_size": 64, "num_heads": 4, "out_hidden_size": 64}
GEMMA4 = {
    "global_head_dim": 32,
    "sliding_window": 24,
    "vocab_size_per_layer_input": 272,
    "hidden_size_per_layer_input": 8,
}
MODELS = {
    "mistral3": (TEXT | {"model_type": "mistral"}, SIZES, {"tie_word_embeddings": False}),
    "smolvlm": (TEXT | {"model_type": "llama"}, SIZES, {"pad_token_id": 0}),
    "qwen3_vl": (TEXT | MROPE, QWEN_TOWER, {"tie_word_embeddings": True}),
    "qwen3_vl_moe": (TEXT | MROPE | EXPERTS, QWEN_TOWER, {}),
    "mllama": (
        TEXT | {"num_hidden_layers": 3, "cross_attention_layers": [1], "bos_token_id": 1, "eos_token_id": 2},
        SIZES | {"num_global_layers": 1, "vision_output_dim": 128, "intermediate_layers_indices": [0]},
        {},
    ),
    "gemma3": (TEXT, SIZES, {}),
    "gemma4": (TEXT | GEMMA4, SIZES | {"num_key_value_heads": 4, "position_embedding_size": 16}, {}),
}


@pytest.mark.parametrize("family", MODELS)
def test_the_language_model_is_served_without_its_tower(tmp_path, family):
    text, tower, settings = MODELS[family]
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, text_config=text, vision_config=tower, **settings)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.float32).eval()
    model.save_pretrained(tmp_path)
    tiny_tokenizer().save_pretrained(tmp_path)

    def break_the_tower(tensors):
        names = [name for name in tensors if "vision" in name or "visual" in name]
        assert names
        tensors.update({name: torch.zeros(1) for name in names})

    edit_tensors(tmp_path / "model.safetensors", break_the_tower)
    logprobs, info = served(tmp_path)
    assert gap(logprobs, own_logprobs(model)) < 1e-4
    assert info.paged
    assert check_machine(tmp_path)[-1].ok
