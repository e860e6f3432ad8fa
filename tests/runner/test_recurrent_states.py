"""A stream's recurrent state through the pipeline: it takes one slot, and its steps can still be retried."""

import itertools

import pytest
import torch

from runner import LLMPipeline
from tests import tiny
from tests.oracle import TINY_TOKENS, Oracle, engine_held, greedy, runtime_of, tiny_prompt
from tests.tiny import save_tiny_model

# A quarter of the heads of one of Qwen3.5-4B's layers, at their real size.
REAL_HEADS = {
    "num_hidden_layers": 2,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_num_key_heads": 4,
    "linear_num_value_heads": 8,
    "linear_key_head_dim": 128,
    "linear_value_head_dim": 128,
}
SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 64}
STATE_BYTES = 4 * (8 * 128 * 128 + 3 * 16 * 128)


def generate_together(llm, prompts, count):
    with engine_held(llm):
        streams = [llm.stream(prompt, greedy(count)) for prompt in prompts]
    return [tuple(token for chunk in stream for token in chunk.token_ids) for stream in streams]


def test_the_bytes_of_sixty_states_run_forty_eight_streams_at_once(tmp_path, monkeypatch):
    oracle = Oracle(save_tiny_model(tmp_path, "qwen3_5", **REAL_HEADS))
    prompts = [tiny_prompt(2 + number % 3, number) for number in range(48)]
    with LLMPipeline(tmp_path, kv_cache_bytes=2 * 60 * STATE_BYTES) as llm:
        executor, streams_in_steps = runtime_of(llm).model.executor, []
        forward = executor.forward

        def counted(plan, drawn):
            streams_in_steps.append(sum(span.start > 0 for span in plan.spans))
            return forward(plan, drawn)

        monkeypatch.setattr(executor, "forward", counted)
        replies = generate_together(llm, prompts, 20)
        assert sum(states.nbytes for states in executor.cache.states.values()) <= 60 * STATE_BYTES
        assert (max(streams_in_steps), llm.stats().preemptions) == (48, 0)
    assert replies[::12] == [oracle.generate(prompt, 20, TINY_TOKENS) for prompt in prompts[::12]]


@pytest.mark.parametrize("family", ["qwen3_next", "granite4"])
def test_a_pass_that_fails_between_two_recurrent_layers_is_retried_exactly(tmp_path, family):
    oracle, passes = Oracle(save_tiny_model(tmp_path, family)), itertools.count(1)
    prompts = [tiny_prompt(length) for length in (3, 9, 20)]

    def fail_now_and_then(_, __, kwargs):
        if len(kwargs["paged_step"].inputs[torch.device("cpu")].states.sources) > 1 and next(passes) % 2:
            raise torch.OutOfMemoryError("CUDA out of memory")

    with LLMPipeline(tmp_path) as llm:
        attention_layer = runtime_of(llm).model.executor.model.model.layers[1]
        attention_layer.register_forward_pre_hook(fail_now_and_then, with_kwargs=True)
        replies = generate_together(llm, prompts, 16)
    assert next(passes) > 16
    assert replies == [oracle.generate(prompt, 16, TINY_TOKENS) for prompt in prompts]


def test_a_step_ahead_that_fails_after_its_replay_is_retried_exactly(gpu, tmp_path, monkeypatch):
    oracle, passes = Oracle(save_tiny_model(tmp_path, "qwen3_5")), itertools.count(1)
    prompts = [tiny_prompt(length) for length in (3, 9, 20)]
    with LLMPipeline(tmp_path, dtype="float32", **SMALL) as llm:
        executor = runtime_of(llm).model.executor
        forward = executor.forward

        def fail_now_and_then(plan, drawn):
            output = forward(plan, drawn)
            if len(plan.spans) > 1 and next(passes) % 2:
                raise torch.OutOfMemoryError("CUDA out of memory")
            return output

        monkeypatch.setattr(executor, "forward", fail_now_and_then)
        assert llm.info.kernels[-1] == "CUDA graphs"
        replies = generate_together(llm, prompts, 8)
    assert replies == [oracle.generate(prompt, 8, TINY_TOKENS) for prompt in prompts]


def test_a_model_without_attention_gets_graphs_too(gpu, tmp_path, monkeypatch):
    sizes = {"num_heads": 8, "head_dim": 16, "state_size": 16, "n_groups": 2, "chunk_size": 16}
    monkeypatch.setitem(tiny._CONFIGS, "mamba2", ("mamba2", sizes))
    oracle, prompt = Oracle(save_tiny_model(tmp_path, "mamba2")), tiny_prompt(20)
    with LLMPipeline(tmp_path, dtype="float32", **SMALL) as llm:
        assert llm.info.kernels[-1] == "CUDA graphs"
        reply = llm.generate(prompt, greedy(4))
    assert reply.token_ids == oracle.generate(prompt, 4, TINY_TOKENS)
