import pytest
from transformers import AutoConfig

from runner import LLMPipeline, ModelLoadError, StateError
from runner.checkpoint.overrides import override_config
from tests.oracle import runtime_of
from tests.runner.model.steps import assert_step_matches, load, own_model, random_tokens, span
from tests.tiny import save_tiny_model

YARN = {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}
THETA = {"rope_theta": 500.0}


def test_yarn_by_override_equals_a_model_whose_files_state_it(tmp_path):
    sizes = {"family": "qwen2", "max_position_embeddings": 64}
    plain = save_tiny_model(tmp_path / "plain", rope_parameters={"rope_type": "default", **THETA}, **sizes)
    scaled = save_tiny_model(tmp_path / "scaled", rope_parameters=YARN | THETA, **sizes)
    loaded = load(plain, hf_overrides={"rope_scaling": YARN}, max_model_len=1000)
    assert loaded.info.max_model_len == 256
    assert_step_matches(loaded.executor, own_model(scaled), span(0, random_tokens(150)))


@pytest.mark.parametrize(
    "overrides",
    [
        {"rope_scaling": YARN},
        {"rope_scaling": {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 64}},
        {"rope_parameters": YARN},
        {"text_config": {"rope_parameters": YARN}},
    ],
)
def test_each_spelling_reaches_a_wrapped_language_model_and_keeps_its_theta(overrides):
    config = AutoConfig.for_model("qwen3_5")
    before = dict(config.text_config.rope_parameters)
    override_config(config, overrides | {"max_position_embeddings": 256})
    assert config.text_config.rope_parameters.items() >= (before | YARN).items()
    assert config.text_config.max_position_embeddings == 256


def test_only_full_attention_is_scaled_and_null_turns_scaling_off():
    config = AutoConfig.for_model("gemma3_text")
    before = {name: dict(rope) for name, rope in config.rope_parameters.items()}
    override_config(config, {"rope_scaling": YARN})
    assert config.rope_parameters == before | {"full_attention": before["full_attention"] | YARN}
    override_config(config, {"rope_scaling": None})
    assert config.rope_parameters == before


@pytest.mark.parametrize(
    ("model_type", "overrides", "message"),
    [
        ("llama", {"rope_scaling": {"rope_type": "yarm"}}, "one of .*yarn"),
        ("llama", {"rope_scaling": {"rope_type": "yarn"}}, "factor"),
        ("llama", {"rope_scaling": {"rope_type": "yarn", "factor": "4"}}, "rope_scaling"),
        ("llama", {"max_position_embeddings": "long"}, "max_position_embeddings"),
        ("llama", {"torch_dtype": "float16"}, "set DTYPE"),
        ("gpt2", {"rope_scaling": YARN}, "no rotary"),
    ],
)
def test_a_bad_override_is_named_in_one_line(model_type, overrides, message):
    with pytest.raises(ModelLoadError, match=f"^HF_OVERRIDES.*{message}"):
        override_config(AutoConfig.for_model(model_type), overrides)


def test_a_state_opens_only_under_the_overrides_that_it_was_saved_with(tiny_model):
    options = {"dtype": "float32", "kv_cache_bytes": 2**22}
    with (
        LLMPipeline(tiny_model, hf_overrides={"rope_scaling": YARN}, **options) as scaled,
        LLMPipeline(tiny_model, hf_overrides={"rope_scaling": dict(YARN)}, **options) as same,
        LLMPipeline(tiny_model, **options) as plain,
    ):
        assert runtime_of(scaled) is runtime_of(same)
        same.context().load_state(scaled.context().save_state())
        for saver, opener in ((scaled, plain), (plain, scaled)):
            with pytest.raises(StateError, match="another model"):
                opener.context().load_state(saver.context().save_state())
