"""Windows, latents and recurrent states through the pipeline: whatever would have to go back stays exact."""

import logging
from dataclasses import dataclass
from pathlib import Path

import pytest
import torch

from dev.card import Card
from runner import LLMPipeline, Reply, SamplingParams
from runner.model import backends
from runner.model.paged.layers import NotPageableError
from tests.oracle import TINY_TOKENS, Oracle, greedy, runtime_of, settled_stats, tiny_prompt
from tests.tiny import NEWER_FAMILIES, save_tiny_model

PROMPT = tiny_prompt(75)  # three times a tiny model's window
OPTIONS = {"dtype": "float32", "block_size": 8, "max_num_batched_tokens": 48, "max_model_len": 256}
one_of_each_kind = pytest.mark.parametrize("case", ["qwen3_5", "gemma4"], indirect=True)


@dataclass
class Case:
    folder: Path
    oracle: Oracle
    llm: LLMPipeline

    def expected(self, prompt, count):
        return self.oracle.generate(list(prompt), count, TINY_TOKENS)


@pytest.fixture(scope="module")
def case(request, tmp_path_factory):
    folder = save_tiny_model(tmp_path_factory.mktemp(request.param), request.param)
    with LLMPipeline(folder, **OPTIONS) as llm:
        yield Case(folder, Oracle(folder), llm)
        states = runtime_of(llm).engine._scheduler.tables.states.pool
        assert (settled_stats(llm).blocks_used, states.free) == (0, states.size)


def served(tmp_path, family, config=None, **options):
    return LLMPipeline(save_tiny_model(tmp_path, family, **config or {}), **OPTIONS | options)


@pytest.mark.parametrize("case", NEWER_FAMILIES, indirect=True)
def test_a_saved_state_carries_on_exactly_from_its_own_cache(case):
    with case.llm.context() as context:
        with context.stream(PROMPT, greedy(30)) as stream:
            first = [token for _ in range(11) for token in next(stream).token_ids]
        state = context.save_state()
    (slot := case.llm.slot()).assign(stream := case.llm.stream(PROMPT + first, greedy(1)))
    list(stream)
    slot.erase()
    assert case.llm.generate(PROMPT[:20], greedy(1)).usage.cached_tokens == 0
    with case.llm.context() as context:
        context.load_state(state)
        rest = context.generate()
    assert (*first, *rest.token_ids) == case.expected(PROMPT, 30)
    assert rest.usage.cached_tokens == (80 if runtime_of(case.llm).model.layout.state_slots else 85)


@pytest.mark.parametrize("case", NEWER_FAMILIES, indirect=True)
def test_choices_and_forks_go_their_own_ways(case):
    reply = case.llm.generate(PROMPT, SamplingParams(n=3, seed=1, max_tokens=12, logprobs=0, ignore_eos=True))
    assert len({choice.token_ids for choice in reply.choices}) == 3
    for choice in reply.choices:
        scores = case.oracle.logits([*PROMPT, *choice.token_ids])[len(PROMPT) - 1 : -1]
        expected = scores.log_softmax(-1)[range(12), choice.token_ids].tolist()
        assert [each.logprob for each in choice.logprobs] == pytest.approx(expected, abs=2e-3)
    with case.llm.context() as parent:
        parent.eval(PROMPT)
        with parent.fork() as child:
            child.eval([7, 8])
            parent.eval([9])
            for context, added in ((child, [7, 8]), (parent, [9])):
                torch.testing.assert_close(
                    context.logits, case.oracle.logits(PROMPT + added)[-1], atol=1e-3, rtol=0
                )


@one_of_each_kind
def test_a_state_opens_with_other_kernels_and_blocks_and_serves_later_prompts(case, tmp_path):
    (slot := case.llm.slot()).assign(stream := case.llm.stream(PROMPT, greedy(11)))
    tokens = [*PROMPT, *Reply.from_chunks(stream).token_ids, 5]
    slot.save(tmp_path / "state")
    with LLMPipeline(case.folder, **OPTIONS | {"block_size": 4, "native_kernels": "off"}) as other:
        (restored := other.slot()).restore(tmp_path / "state")
        reply = other.generate(tokens, greedy(8))
        restored.erase()
    assert (reply.token_ids, reply.usage.cached_tokens >= 80) == (case.expected(tokens, 8), True)


@one_of_each_kind
def test_a_context_cut_back_to_any_length_has_the_right_logits(case):
    with case.llm.context() as context:
        context.generate(PROMPT, greedy(60))
        tokens, expected = context.tokens, case.oracle.logits(context.tokens)
        for length in (134, 133, 128, 119, 90, 75, 72, 40, 3):
            context.truncate(length)
            assert context.tokens == tokens[:length]
            torch.testing.assert_close(context.logits, expected[length - 1], atol=1e-3, rtol=0)


@one_of_each_kind
def test_the_turn_after_a_reader_left_is_exact_and_reuses_the_prompt(case):
    prompt = tiny_prompt(75, "left")
    with case.llm.stream(prompt, greedy(150)) as stream:
        turn = [*prompt, *(token for _ in range(3) for token in next(stream).token_ids), *tiny_prompt(9)]
    reply = case.llm.generate(turn, greedy(8))
    assert (reply.token_ids, reply.usage.cached_tokens) == (case.expected(turn, 8), 72)


@one_of_each_kind
def test_a_step_that_fails_after_writing_is_retried_exactly(case, monkeypatch):
    executor = runtime_of(case.llm).model.executor
    forward = executor.forward

    def forward_with_little_memory(plan, drawn):
        logits = forward(plan, drawn)
        if len(plan.spans) > 1 or plan.spans[0].width > 13:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return logits

    monkeypatch.setattr(executor, "forward", forward_with_little_memory)
    prompts = [tiny_prompt(length, "retried") for length in (3, 40, 90)]
    for _ in range(2):  # the second time from what the first has cached
        replies = case.llm.generate_batch(prompts, greedy(10))
        assert [reply.token_ids for reply in replies] == [case.expected(prompt, 10) for prompt in prompts]


@pytest.mark.parametrize("family", ["qwen3_5", "lfm2", "gemma4"])
def test_a_card_that_runs_a_step_ahead_replays_graphs_and_stays_exact(gpu, tmp_path, family):
    prompts = [PROMPT, tiny_prompt(3), tiny_prompt(30)]
    # The budget leaves room for a real card's cuBLAS workspaces, which take up to 32 MiB for each stream.
    with served(tmp_path, family, max_num_seqs=4, max_memory={0: 2**31}, kv_cache_bytes=2**24) as llm:
        assert llm.info.kernels[0] == "triton attention"
        assert llm.info.kernels[-1] == "CUDA graphs"
        assert ("triton recurrences" in llm.info.kernels) == (family != "gemma4")
        replies = llm.generate_batch(prompts, greedy(20))
        with llm.context() as context:
            stop = SamplingParams(temperature=0, ignore_eos=True, stop_token_ids=[replies[0].token_ids[9]])
            context.generate(PROMPT, stop)
            tokens, logits = context.tokens, context.logits
    oracle = Oracle(tmp_path)
    assert [reply.token_ids for reply in replies] == [oracle.generate(it, 20, TINY_TOKENS) for it in prompts]
    torch.testing.assert_close(logits, oracle.logits(tokens)[-1], atol=1e-3, rtol=0)


@pytest.mark.parametrize("family", ["nemotron_h", "gpt_oss", "deepseek_v3", "llama4", "gemma4"])
def test_layers_on_two_cards_each_keep_their_cache_there(cards, tmp_path, family):
    oracle = Oracle(save_tiny_model(tmp_path, family))
    depth = len(oracle.model.model.layers)
    device_map = {f"model.{name}": 0 for name, _ in oracle.model.model.named_children() if name != "layers"}
    device_map |= {f"model.layers.{index}": 2 * index // depth for index in range(depth)} | {"lm_head": 0}
    expected = oracle.generate(PROMPT, 8, TINY_TOKENS)
    cards(Card(), Card())
    with LLMPipeline(tmp_path, **OPTIONS, device_map=device_map, max_num_seqs=4) as llm:
        assert llm.info.kernels[0] == "triton attention"
        assert llm.generate(PROMPT, greedy(8)).token_ids == expected


def test_an_offloaded_recurrent_layer_stays_on_the_paged_backend(tmp_path):
    resident = (
        "model.embed_tokens",
        "model.rotary_emb",
        "model.layers.1",
        "model.layers.2",
        "model.norm",
        "lm_head",
    )
    with served(
        tmp_path, "qwen3_5", device_map=dict.fromkeys(resident, "cpu") | {"model.layers.0": "disk"}
    ) as llm:
        assert llm.info.paged
        assert llm.generate(PROMPT, greedy(8)).token_ids == Oracle(tmp_path).generate(PROMPT, 8, TINY_TOKENS)


def test_llama_4s_temperature_ignores_a_longer_neighbour_on_the_fallback_too(tmp_path, monkeypatch):
    def refuse(*_):
        raise NotPageableError("the test says so")

    monkeypatch.setattr(backends, "_paged_backend", refuse)
    prompts = [tiny_prompt(200), tiny_prompt(5)]
    with served(tmp_path, "llama4") as llm:
        assert not llm.info.paged
        replies = llm.generate_batch(prompts, greedy(12))
    assert [it.token_ids for it in replies] == [
        Oracle(tmp_path).generate(it, 12, TINY_TOKENS) for it in prompts
    ]


@pytest.mark.parametrize(
    ("family", "floats"),
    [("deepseek_v3", 2 * (32 + 8)), ("gemma4", 2 * 2 * 16 + 2 * 32)],
    ids=["a latent is not expanded", "shared keys and values are stored once"],
)
def test_a_token_takes_no_more_cache_than_it_must(tmp_path, family, floats):
    with served(tmp_path, family, max_model_len=24) as llm:
        assert llm.info.cache_bytes == llm.info.cache_tokens * floats * 4


def test_five_windows_in_six_layers_hold_over_three_times_the_tokens(tmp_path):
    config = {
        "num_hidden_layers": 6,
        "layer_types": ["sliding_attention"] * 5 + ["full_attention"],
        "sliding_window": 1024,
        "max_position_embeddings": 16_000,
    }
    with served(tmp_path, "gemma3", config, max_model_len=16_000, kv_cache_bytes=2**26) as llm:
        without_freeing = llm.info.cache_bytes // (6 * 2 * 2 * 32 * 4)
        assert llm.info.max_model_len == 16_000
        assert 4.4 < llm.info.cache_tokens / without_freeing < 6 / (1 + 5 * 1024 / 16_000)


def test_states_limit_the_sequences_of_a_small_cache(tmp_path):
    with served(tmp_path, "qwen3_5", kv_cache_bytes=200_000) as llm:
        assert (llm.info.max_num_seqs, llm.info.cache_bytes <= 200_000) == (6, True)
        assert len(llm.generate(PROMPT, greedy(4, n=9)).choices) == 9


def test_a_recurrence_without_a_kernel_falls_back_even_if_it_is_too_faint_for_the_probe(tmp_path, caplog):
    caplog.set_level(logging.INFO, "runner")
    with served(tmp_path, "jamba", {"initializer_range": 0.02}, dtype="bfloat16") as llm:
        assert not llm.info.paged
    assert "a recurrence for which there is no kernel" in caplog.text
