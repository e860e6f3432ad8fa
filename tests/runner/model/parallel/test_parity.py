"""On two ranks, over Gloo, a model gives what it gives whole."""

import random
from contextlib import contextmanager

import pytest
import torch

from runner import LLMPipeline, Reply, SamplingParams
from runner.engine.plan import Plan
from runner.model.swaps.cpu import FUSED
from tests import checkpoints
from tests.checkpoints import TOKENS, gap, own_logprobs, save_source
from tests.oracle import TINY_TOKENS, Oracle, engine_held, greedy, runtime_of, tiny_prompt
from tests.runner.model.steps import relative_error, span
from tests.tiny import save_tiny_model, save_with_huge_key_bias

SMALL = {"dtype": "float32", "block_size": 8, "max_num_batched_tokens": 48}


@pytest.fixture
def split(two_ranks, caplog):
    @contextmanager
    def opened(model, **options):
        with two_ranks(model, **options) as llm:
            assert list(llm.info.device_map) == ["cpu (rank 0)", "cpu (rank 1)"], caplog.text
            yield llm

    return opened


def logprobs(llm):
    scored = llm.generate(TOKENS, SamplingParams(max_tokens=0, prompt_logprobs=0)).prompt_logprobs
    return torch.tensor([entry.logprob for entry in scored[1:]])


@pytest.mark.parametrize(
    ("family", "kernels"),
    [("llama", "auto"), ("qwen3", "auto"), ("gemma3", "auto"), ("qwen3_moe", "auto"), ("qwen3_moe", "off")],
)
def test_greedy_output_matches_generate_however_it_is_scheduled(split, tmp_path, family, kernels):
    model, rng = save_tiny_model(tmp_path, family), random.Random(0)
    lengths = [80, 32, 1, 3, *(rng.randint(2, 60) for _ in range(6))]
    prompts, oracle = [tiny_prompt(length, seed) for seed, length in enumerate(lengths)], Oracle(model)
    expected = [oracle.generate(prompt, 10, TINY_TOKENS) for prompt in prompts]
    # Of 112 tokens. The longest prompt is read in chunks.
    cache_bytes = 112 * 2 * 2 * 2 * oracle.model.model.layers[0].self_attn.head_dim * 4
    with split(model, **SMALL, native_kernels=kernels, kv_cache_bytes=cache_bytes) as llm:
        assert (FUSED in llm.info.kernels) == (kernels == "auto" and family != "gemma3")
        assert llm.info.cache_bytes <= cache_bytes
        assert llm.generate(prompts[1], greedy(10)).token_ids == expected[1]
        again = llm.generate(prompts[1], greedy(10))
        assert (again.token_ids, again.usage.cached_tokens) == (expected[1], 24)
        forks = llm.generate(prompts[3], greedy(10, n=2)).choices  # which copies a block
        assert [choice.token_ids for choice in forks] == [expected[3]] * 2
        with llm.stream(prompts[2], greedy(24)) as early:
            chunks = [next(early)]
            with engine_held(llm):
                crowd = [llm.stream(prompt, greedy(10)) for prompt in prompts]
            assert [Reply.from_chunks(stream).token_ids for stream in crowd] == expected
            assert Reply.from_chunks([*chunks, *early]).token_ids[:10] == expected[2]
        with engine_held(llm):  # The cache holds all four as they start, and not as they end.
            crowd = [llm.stream(prompts[3], greedy(36), cache_prompt=False) for _ in range(4)]
        assert {Reply.from_chunks(it).token_ids for it in crowd} == {
            oracle.generate(prompts[3], 36, TINY_TOKENS)
        }
        assert llm.stats().preemptions


@pytest.mark.parametrize(
    ("family", "settings"),
    [
        ("llama", {"attention_bias": True, "mlp_bias": True, "vocab_size": 273}),
        ("phi3", {"intermediate_size": 256}),  # gathers some outputs
        ("qwen3_5_moe", {"linear_value_head_dim": 64}),  # recurrent layers, and a shared expert
        ("gpt_oss", {}),  # interleaved experts with biases; attention stays whole
        ("llama4", {}),
        ("deepseek_v3", {}),  # latent attention
    ],
)
def test_other_plans_give_the_models_own_logprobs_and_its_state(split, tmp_path, family, settings):
    model = save_tiny_model(tmp_path, family, **settings)
    with split(model, **SMALL) as llm, llm.context() as context, llm.context() as restored:
        assert gap(logprobs(llm), own_logprobs(model)) < 1e-4
        expected = llm.generate(TOKENS, greedy(12), cache_prompt=False).token_ids
        first = context.generate(TOKENS, greedy(6)).token_ids
        restored.load_state(context.save_state())
        assert first + restored.generate(params=greedy(6)).token_ids == expected


@pytest.mark.parametrize(
    ("family", "name"),
    [("llama", "awq"), ("llama", "fp8 blocks"), ("llama", "Q4_K"), ("qwen3_moe", "gptq")],
)
def test_stored_codes_are_split_even_inside_a_group(split, tmp_path, family, name):
    sizes = {"intermediate_size": 256 if name == "Q4_K" else 384, "moe_intermediate_size": 128}
    source = save_source(tmp_path / "source", family, **sizes)
    if name == "Q4_K":
        model, plain = checkpoints.save_gguf(source, tmp_path / "tiny.gguf", name)
    else:
        model, plain = checkpoints.save_quantised(source, tmp_path, name)
    with split(model, native_kernels="off", dtype="float32") as llm:
        assert gap(logprobs(llm), own_logprobs(plain)) < 2e-3
    with split(model) as llm:
        assert FUSED in llm.info.kernels
        assert gap(logprobs(llm), own_logprobs(plain)) < 0.05


def test_weights_quantised_at_load_take_no_more_memory_on_two_ranks(split, tmp_path):
    model = save_source(tmp_path, "llama")
    with split(model, quantization="int8") as llm:
        assert gap(logprobs(llm), own_logprobs(model)) < 0.05
        assert llm.info.weight_bytes < 1.1 * checkpoints.served(model, quantization="int8")[1].weight_bytes


def test_an_adapter_is_split_with_its_base(split, tiny_model, tmp_path):
    merged = checkpoints.save_adapter(tmp_path, tiny_model, targets=("q_proj", "down_proj", "embed_tokens"))
    with split(tmp_path, dtype="float32") as llm:
        assert gap(logprobs(llm), own_logprobs(merged)) < 1e-4


def test_a_state_opens_at_any_number_of_ranks(split, tiny_model):
    prompt = tiny_prompt(30)
    expected = Oracle(tiny_model).generate(prompt, 18, TINY_TOKENS)
    with split(tiny_model, **SMALL) as two, LLMPipeline(tiny_model, dtype="float32") as one:
        with one.context() as context:
            tokens, state = context.generate(prompt, greedy(6)).token_ids, context.save_state()
        for llm in (two, one):
            with llm.context() as context:
                context.load_state(state)
                reply = context.generate(params=greedy(6))
                assert reply.usage.cached_tokens == len(prompt) + len(tokens) - 1
                tokens, state = tokens + reply.token_ids, context.save_state()
        assert tokens == expected


def test_ranks_agree_on_which_layers_cache_8_bits_and_save_what_one_would(split, tmp_path):
    """Only the second rank holds the head whose keys are too large."""
    model, options = save_with_huge_key_bias(tmp_path), SMALL | {"kv_cache_dtype": "int8"}
    with split(model, **options) as two, LLMPipeline(model, **options) as one:
        assert two.info.kv_cache_dtype == "int8"
        for saving, loading in ((two, one), (one, two)):
            with saving.context() as first, loading.context() as second:
                first.eval(tiny_prompt(30, saving is one))
                second.load_state(first.save_state())
                assert second.generate([7], greedy(1)).usage.cached_tokens == 30
                second.truncate(31)
                first.eval([7])
                assert relative_error(second.logits, first.logits) < 1e-2


def test_a_whole_draft_model_runs_beside_rank_0(split, tiny_model):
    prompt, options = tiny_prompt(20), {"draft_model": str(tiny_model), "speculation": "off"}
    with split(tiny_model, **SMALL, **options) as llm:
        assert llm.generate(prompt, greedy(24)).token_ids == Oracle(tiny_model).generate(
            prompt, 24, TINY_TOKENS
        )
        assert llm.stats().accepted_guesses


def test_ids_that_the_host_has_not_seen_reach_every_rank(split, tiny_model):
    with split(tiny_model, **SMALL) as llm:
        runtime, tokens = runtime_of(llm), tiny_prompt(5)
        plan = Plan([span(0, [*tokens[:-1], ~1])])
        drawn = torch.tensor([7, tokens[-1]])
        logits = runtime.engine.loop.call(lambda: runtime.model.executor.forward(plan, drawn)).logits
    torch.testing.assert_close(logits[-1], Oracle(tiny_model).logits(tokens)[-1], atol=1e-4, rtol=0)
