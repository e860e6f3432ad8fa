"""Two ranks on two real cards. NCCL cannot be simulated."""

import pytest
import torch

from runner import EngineError, LLMPipeline
from runner.model.graphs.recording import GRAPHS
from tests.checkpoints import TOKENS, gap, own_logprobs, save_source, served
from tests.oracle import TINY_TOKENS, Oracle, greedy, tiny_prompt
from tests.tiny import save_tiny_model

pytestmark = [
    pytest.mark.gpu,
    pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices"),
]
PLACES = ["cuda:0 (rank 0)", "cuda:1 (rank 1)"]
SPLIT = {"tensor_parallel_size": 2, "kv_cache_bytes": 2**26, "max_num_batched_tokens": 128}


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3", "qwen3_moe"])
def test_greedy_output_matches_generate_in_graphs_and_from_a_state(tmp_path, family, caplog):
    model, prompts = save_tiny_model(tmp_path, family), [tiny_prompt(length) for length in (3, 40, 300)]
    oracle = Oracle(model, "cuda")
    expected = [oracle.generate(prompt, 24, TINY_TOKENS) for prompt in prompts]
    with LLMPipeline(model, dtype="float32", **SPLIT) as llm, llm.context() as context:
        assert (list(llm.info.device_map), GRAPHS in llm.info.kernels) == (PLACES, True), caplog.text
        assert [reply.token_ids for reply in llm.generate_batch(prompts, greedy(24))] == expected
        first = context.generate(prompts[1], greedy(12)).token_ids
        context.load_state(context.save_state())
        assert first + context.generate(params=greedy(12)).token_ids == expected[1]


def test_quantised_experts_give_the_models_own_logprobs(tmp_path, caplog):
    model = save_source(tmp_path, "qwen3_moe", moe_intermediate_size=128)
    logprobs, info = served(model, quantization="int8", **SPLIT)
    assert (list(info.device_map), GRAPHS in info.kernels) == (PLACES, True), caplog.text
    assert gap(logprobs, own_logprobs(model)) < 0.1


def test_a_killed_rank_ends_the_stream(tiny_model):
    import psutil

    with LLMPipeline(tiny_model, **SPLIT) as llm, llm.stream(TOKENS, greedy(2000)) as stream:
        (rank,) = (it for it in psutil.Process().children() if "runner.model.parallel" in it.cmdline())
        next(stream)
        rank.kill()
        with pytest.raises(EngineError, match="rank 1 has stopped"):
            list(stream)
