import pytest
import torch

from runner.engine.plan import Plan
from tests.runner.model.steps import assert_step_matches, load, own_model, random_tokens, span
from tests.tiny import save_tiny_model

SHORT, LONG, LONGER = random_tokens(20, seed=1), random_tokens(90, seed=2), random_tokens(150, seed=3)


@pytest.fixture
def dynamic(tmp_path):
    rope = {"rope_type": "dynamic", "rope_theta": 10_000.0, "factor": 4.0}
    return save_tiny_model(tmp_path, max_position_embeddings=64, rope_parameters=rope)


@pytest.mark.parametrize("kernels", ["off", "auto"])
@pytest.mark.parametrize("family", ["phi3", "llama"])
def test_longrope_gives_each_sequence_its_own_frequencies_from_the_first_chunk(tmp_path, family, kernels):
    rope = {
        "rope_type": "longrope",
        "rope_theta": 10_000.0,
        "short_factor": [1.0] * 8,
        "long_factor": [4.0] * 8,
        "original_max_position_embeddings": 64,
    }
    save_tiny_model(tmp_path, family, original_max_position_embeddings=64, rope_parameters=rope)
    loaded, model = load(tmp_path, native_kernels=kernels), own_model(tmp_path)
    assert (loaded.rope_switch, loaded.info.paged) == (64, True)
    executor = loaded.executor
    assert_step_matches(executor, model, span(0, LONG, 0, 30), span(1, SHORT, 0, 19), span(2, LONGER))
    assert_step_matches(executor, model, span(1, SHORT, 19), span(0, LONG, 30))


def test_dynamic_rope_stops_at_the_trained_length_unless_asked(dynamic):
    info = load(dynamic).info
    assert (info.max_model_len, info.paged) == (64, True)


def test_yarn_lets_the_context_be_raised_by_its_factor(tmp_path):
    rope = {"rope_type": "yarn", "rope_theta": 10_000.0, "factor": 4.0}
    save_tiny_model(tmp_path, "qwen2", max_position_embeddings=64, rope_parameters=rope)
    loaded = load(tmp_path, max_model_len=1000)
    assert (loaded.info.max_model_len, loaded.info.paged) == (256, True)
    assert_step_matches(loaded.executor, own_model(tmp_path), span(0, LONGER), span(1, SHORT))


def test_dynamic_rope_past_the_trained_length_matches_generate_among_neighbours(dynamic):
    loaded = load(dynamic, max_model_len=1000)
    assert loaded.info.max_model_len == 256
    prompts = [LONGER, SHORT, LONG]
    settings = {"max_new_tokens": 2, "output_logits": True, "return_dict_in_generate": True}
    alone = [own_model(dynamic).generate(torch.tensor([prompt]), **settings) for prompt in prompts]

    loaded.executor.forward(Plan([span(key, p, 0, 10, outputs=0) for key, p in enumerate(prompts)]))
    for step in range(2):
        spans = [
            span(key, own.sequences[0, : len(prompt) + step].tolist(), len(prompt) if step else 10)
            for key, (prompt, own) in enumerate(zip(prompts, alone, strict=True))
        ]
        expected = torch.cat([own.logits[step] for own in alone])
        torch.testing.assert_close(loaded.executor.forward(Plan(spans)).logits, expected, atol=5e-4, rtol=0)
