"""`kv_cache_dtype="int8"` through the pipeline."""

import logging
from contextlib import contextmanager
from dataclasses import replace

import pytest
import safetensors.torch
import torch

from dev.card import Card
from dev.card.stand_ins import STAND_INS
from runner import LLMPipeline, LoadOptions, Reply, check_machine
from runner.kernels.paged import ChunkChoice
from runner.kernels.reference import ReferenceChunks
from runner.model.local import plan_whole
from runner.model.swaps.cpu import FUSED
from tests.oracle import Oracle, engine_held, greedy, runtime_of, tiny_prompt
from tests.runner.model.steps import relative_error
from tests.seeing import noise, save_seeing_model, user
from tests.tiny import save_tiny_model, save_with_huge_key_bias

PROMPT = tiny_prompt(75)  # three times a tiny model's window
OPTIONS = {"dtype": "float32", "block_size": 8, "max_num_batched_tokens": 48, "max_model_len": 256}


def served(model, kv_cache_dtype="int8", **options):
    return LLMPipeline(model, **OPTIONS | options, kv_cache_dtype=kv_cache_dtype)


def logits_of(llm, *pieces, salt=None):
    """After each piece in turn."""
    with llm.context(cache_salt=salt) as context:
        for piece in pieces:
            context.eval(piece)
        return context.logits


def assert_near_exact(llm, oracle):
    """A wrong path is off by about 1, and an exact cache by under 1e-5."""
    assert llm.info.kv_cache_dtype == "int8"
    assert 1e-3 < relative_error(logits_of(llm, PROMPT[:-1], PROMPT[-1:]), oracle.logits(PROMPT)[-1]) < 0.2


def saved_types(state):
    return {name: tensor.dtype for name, tensor in safetensors.torch.load(state).items() if name != "tokens"}


@pytest.fixture(scope="module")
def int8_llm(tiny_model):
    with served(tiny_model) as llm:
        yield llm


@pytest.mark.parametrize("family", ["gpt_oss", "gemma4", "deepseek_v3", "qwen3_5"])
def test_every_kind_of_cache_is_near_exact_and_carries_on_from_a_saved_state(tmp_path, family):
    """Windows and sinks, shared caches, latents, and attention beside recurrent states."""
    with served(save_tiny_model(tmp_path, family)) as llm, llm.context() as context:
        assert llm.info.kernels[0] == "native attention"
        assert_near_exact(llm, Oracle(tmp_path))
        context.eval(PROMPT)
        state = context.save_state()
        context.eval([7])
        expected = context.logits
    with served(tmp_path, native_kernels="off", block_size=4) as other, other.context() as context:
        context.load_state(state)
        assert context.generate([7], greedy(1)).usage.cached_tokens >= 72
        context.truncate(len(PROMPT) + 1)
        assert relative_error(context.logits, expected) < 1e-2


def test_neighbours_chunks_forks_and_the_prefix_cache_change_nothing(int8_llm, tiny_model):
    assert FUSED in int8_llm.info.kernels
    assert_near_exact(int8_llm, Oracle(tiny_model))
    whole = logits_of(int8_llm, PROMPT, salt="whole")
    token_by_token = logits_of(int8_llm, *([token] for token in PROMPT), salt="token by token")
    torch.testing.assert_close(token_by_token, whole, atol=1e-5, rtol=0)

    def logprobs(reply):
        return [[each.logprob for each in choice.logprobs] for choice in reply.choices]

    params = greedy(20, logprobs=0)
    (alone,) = logprobs(int8_llm.generate(PROMPT, params, cache_salt="again"))
    again = int8_llm.generate(PROMPT, replace(params, n=2), cache_salt="again")
    with engine_held(int8_llm):
        crowd = [int8_llm.stream(it, params, cache_prompt=False) for it in (tiny_prompt(29), PROMPT, [5])]
    _, among_others, _ = map(Reply.from_chunks, crowd)
    assert again.usage.cached_tokens == 72
    assert logprobs(again) + logprobs(among_others) == [pytest.approx(alone, abs=1e-5)] * 3


@pytest.mark.parametrize(("dtype", "gain"), [("float32", 3.7), ("bfloat16", 1.85)])
def test_it_holds_more_tokens_and_the_log_of_a_cut_context_says_so(tmp_path, caplog, dtype, gain):
    caplog.set_level(logging.INFO, "runner")
    model, contexts = save_tiny_model(tmp_path, head_dim=64), {}
    for setting in ("auto", "fp8"):
        caplog.clear()
        with served(model, setting, dtype=dtype, kv_cache_bytes=2**19, max_model_len=2048) as llm:
            assert llm.info.cache_bytes <= 2**19
            contexts[llm.info.kv_cache_dtype] = llm.info.max_model_len
        assert ("KV_CACHE_DTYPE=int8 makes room" in caplog.text) == (setting == "auto")
    assert contexts["int8"] > gain * contexts["auto"]


def test_the_plan_counts_8_bits_for_the_model_and_for_its_draft(tiny_model, int8_llm):
    options = {"dtype": "float32", "kv_cache_dtype": "int8", "draft_model": tiny_model}
    _, load_plan, draft = plan_whole(tiny_model, LoadOptions(**options))
    token_bytes = int8_llm.info.cache_bytes // int8_llm.info.cache_tokens
    assert load_plan.forecast.token_bytes == token_bytes == 160
    assert draft.options.kv_cache_bytes == 16_384 * token_bytes
    assert "an 8-bit KV cache of 156" in check_machine(tiny_model, **options)[-1].detail
    with served(tiny_model, draft_model=tiny_model, speculation="off") as llm:
        assert runtime_of(llm).model.draft.info.kv_cache_dtype == "int8"
        assert llm.generate(PROMPT, greedy(24)).token_ids == int8_llm.generate(PROMPT, greedy(24)).token_ids


def test_a_layer_with_a_huge_key_bias_stays_exact(tmp_path, caplog, monkeypatch):
    oracle = Oracle(save_with_huge_key_bias(tmp_path))
    with served(tmp_path) as llm, llm.context() as context:
        assert "exact KV cache in 1 of 2 attention layers" in caplog.text
        assert FUSED in llm.info.kernels
        assert_near_exact(llm, oracle)
        context.eval(PROMPT)
        types = saved_types(context.save_state())
    assert [types[f"keys.{index}"] for index in range(2)] == [torch.float32, torch.int8]

    monkeypatch.setattr("runner.model.cache_dtype._MOST_SCORE_NOISE", 1e9)
    with served(tmp_path) as llm:
        assert "Running without 8-bit KV cache: it is off by" in caplog.text, "the probe is the next guard"
        assert llm.info.kv_cache_dtype == "auto"


def test_a_model_with_images_passes_their_probe_too(tmp_path):
    with served(save_seeing_model(tmp_path, "gemma3"), vision="on") as llm:
        assert (llm.info.kv_cache_dtype, llm.info.vision) == ("int8", True)
        assert llm.generate([user(noise(1), "What is this?")], greedy(2)).usage.completion_tokens == 2


def test_a_fallback_model_says_that_it_keeps_an_exact_cache(tmp_path, caplog):
    model, infos = save_tiny_model(tmp_path, "bloom"), []
    for setting in ("auto", "int8"):
        with served(model, setting, kv_cache_bytes=2**20) as llm:
            infos.append(llm.info)
    assert infos[0] == infos[1]
    assert caplog.text.count("Keeping an exact KV cache") == 1


def test_a_state_opens_under_the_other_setting_by_computing_its_cache_again(int8_llm, tiny_llm):
    for saving, loading in ((int8_llm, tiny_llm), (tiny_llm, int8_llm)):
        prompt = tiny_prompt(40, saving.info.kv_cache_dtype)
        with saving.context(cache_salt="saved") as context:
            context.eval(prompt)
            state = context.save_state()
        assert (torch.int8 in saved_types(state).values()) == (saving is int8_llm)
        with loading.context() as context:
            context.load_state(state)
            reply = context.generate(params=greedy(8))
        assert reply.usage.cached_tokens == 0
        assert reply.token_ids == loading.generate(prompt, greedy(8)).token_ids


@contextmanager
def served_on_a_card(model, **options):
    with served(model, max_num_seqs=4, kv_cache_bytes=2**22, **options) as llm:
        assert llm.info.kernels[0] == "triton attention"
        yield llm


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3"])
def test_a_card_replays_it_in_graphs(gpu, tmp_path, caplog, family):
    oracle = Oracle(save_tiny_model(tmp_path, family))
    with served_on_a_card(tmp_path) as llm:
        assert llm.info.kernels[-1] == "CUDA graphs"
        assert "Running without" not in caplog.text
        assert_near_exact(llm, oracle)


def test_a_kernel_that_is_wrong_only_in_8_bits_leaves_an_exact_cache(cards, tiny_model, monkeypatch, caplog):
    cards(Card())
    attend = STAND_INS["attend"]

    def swapping_scales_far_in(scales, **arguments):
        is_far = scales is not None and arguments["context_lens"].max() > 512
        attend(scales=scales.flip(3) if is_far else scales, **arguments)

    monkeypatch.setitem(STAND_INS, "attend", swapping_scales_far_in)
    with served_on_a_card(tiny_model) as llm:
        assert llm.info.kv_cache_dtype == "auto"
    assert "Running without 8-bit KV cache: in triton attention it is off by" in caplog.text


def test_long_prompts_keep_their_faster_kernel(cards, tiny_model, monkeypatch):
    from runner.model import chunk_choice

    oracle, choice = Oracle(tiny_model), ChunkChoice(ReferenceChunks(), 20, 1.0)
    cards(Card())
    monkeypatch.setattr(chunk_choice, "choose_chunk_kernel", lambda *_: choice)
    with served_on_a_card(tiny_model) as llm:
        assert "torch attention for long prompts" in llm.info.kernels
        assert_near_exact(llm, oracle)
