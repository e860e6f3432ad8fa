import pytest
import torch

from dev.card import Card
from runner import LLMPipeline, LoadOptions, SamplingParams
from runner.checkpoint.contents import open_checkpoint
from runner.model.memory.plan import plan_load
from tests.checkpoints import edit_json
from tests.tiny import save_tiny_model

TURING, AMPERE = (7, 5), (8, 6)


@pytest.mark.parametrize(
    ("family", "capability", "asked", "expected"),
    [
        ("gemma3", TURING, "auto", torch.float32),
        ("gemma3", TURING, "bfloat16", torch.float32),
        ("gemma3", TURING, "float16", torch.float16),
        ("gemma3", AMPERE, "auto", torch.bfloat16),
        ("gemma2", AMPERE, "auto", torch.bfloat16),
        ("llama", AMPERE, "auto", torch.float16),
    ],
)
def test_a_model_that_overflows_gets_float16_only_on_request(
    cards, tmp_path, family, capability, asked, expected
):
    edit_json(save_tiny_model(tmp_path, family) / "config.json", dtype="float16")
    cards(Card(capability=capability))
    options = LoadOptions(dtype=asked)
    assert plan_load(open_checkpoint(tmp_path, options), options).precision.arithmetic == expected


def test_a_state_saved_in_float16_opens_from_its_tokens(tmp_path):
    model, greedy = save_tiny_model(tmp_path, "gemma3"), SamplingParams(max_tokens=4, temperature=0)
    with LLMPipeline(model, dtype="float16") as llm, llm.context() as context:
        context.generate("Once upon a time", greedy)
        tokens, state = list(context.tokens), context.save_state()
    with LLMPipeline(model) as llm, llm.context() as context:
        context.load_state(state)
        assert list(context.tokens) == tokens
        reply = context.generate([9], greedy)
        assert reply.usage.cached_tokens == 0
        assert reply.token_ids == llm.generate([*tokens, 9], greedy).token_ids
