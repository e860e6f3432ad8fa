"""Files that do not make the model that they describe are refused, in one line."""

import pytest
import torch

from runner import LLMPipeline, LoadOptions, ModelLoadError, check_machine
from runner.checkpoint.contents import open_checkpoint
from tests.checkpoints import edit_json, edit_tensors
from tests.tiny import save_tiny_model

SKIPPED = {
    "vision_tower.layers.7.weight": torch.ones(2, 2),
    "mtp.layers.0.fc.weight": torch.ones(2, 2),
    "model.layers.2.eh_proj.weight": torch.ones(2, 2),
    "model.layers.2.mlp.up_proj.weight": torch.ones(2, 2),
    "model.layers.0.self_attn.k_proj.k_scale": torch.ones(1),
}
QUERY = "model.layers.1.self_attn.q_proj"


def refusal(folder):
    with pytest.raises(ModelLoadError) as caught:
        LLMPipeline(folder)
    assert "\n" not in str(caught.value)
    assert check_machine(folder)[-1].detail == str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(("family", "setting"), [("mixtral", "num_hidden_layers"), ("gpt2", "n_layer")])
def test_files_with_more_layers_than_the_configuration_are_refused(tmp_path, family, setting):
    edit_json(save_tiny_model(tmp_path, family) / "config.json", **{setting: 1})
    assert "more layers than it states" in refusal(tmp_path)


def test_towers_and_prediction_heads_are_passed_over(tmp_path):
    edit_tensors(save_tiny_model(tmp_path) / "model.safetensors", lambda all: all.update(SKIPPED))
    assert check_machine(tmp_path)[-1].ok
    edit_json(tmp_path / "config.json", num_hidden_layers=1)
    assert "more layers than it states" in refusal(tmp_path)


def test_a_layer_that_the_configuration_calls_a_prediction_head_is_passed_over(tmp_path):
    edit_json(save_tiny_model(tmp_path) / "config.json", num_hidden_layers=1, num_nextn_predict_layers=1)
    assert check_machine(tmp_path)[-1].ok


def test_unused_tensors_beside_missing_ones_are_an_unsupported_layout(tmp_path):
    weights = save_tiny_model(tmp_path) / "model.safetensors"
    edit_tensors(weights, lambda all: all.update(SKIPPED) or all.pop(f"{QUERY}.weight"))
    assert "download the model again" in refusal(tmp_path)
    edit_tensors(weights, lambda all: all.update({f"{QUERY}.trellis": torch.ones(4, 4)}))
    message = refusal(tmp_path)
    assert "unsupported layout" in message
    assert f"{QUERY}.trellis" in message
    assert "download" not in message


@pytest.mark.parametrize(
    ("changes", "named"),
    [
        ({"num_hidden_layers": 0}, "num_hidden_layers 0"),
        ({"num_hidden_layers": -1}, "num_hidden_layers -1"),
        ({"num_hidden_layers": 10**6}, "num_hidden_layers 1,000,000"),
        ({"text_config": {"num_hidden_layers": 4 * 10**9}}, "num_hidden_layers 4,000,000,000"),
        ({"eos_token_id": "2"}, "eos_token_id"),
    ],
)
def test_a_configuration_that_cannot_be_built_is_refused_at_once(tmp_path, changes, named):
    edit_json(save_tiny_model(tmp_path) / "config.json", **changes)
    assert named in refusal(tmp_path)


@pytest.mark.parametrize("stated", ["2", ["<|im_end|>"], [[2]], {"id": 2}])
def test_an_end_token_that_is_no_number_is_refused(tmp_path, stated):
    edit_json(save_tiny_model(tmp_path) / "generation_config.json", eos_token_id=stated)
    assert "has eos_token_id" in refusal(tmp_path)


def test_a_null_among_the_end_tokens_is_passed_over(tmp_path):
    edit_json(save_tiny_model(tmp_path) / "generation_config.json", eos_token_id=[5, None])
    assert open_checkpoint(tmp_path, LoadOptions()).eos_token_ids == {2, 5}
