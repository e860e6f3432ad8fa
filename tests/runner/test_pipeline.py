"""The library as its users call it."""

import asyncio
import gc
import threading
import weakref
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from runner import (
    EngineError,
    GenerationError,
    InvalidRequestError,
    LLMPipeline,
    OverloadedError,
    Reply,
    SamplingParams,
)
from tests.e2e.worker import wait_until
from tests.oracle import Oracle, engine_held, greedy, runtime_of, settled_stats, tiny_prompt

SEEDED = SamplingParams(max_tokens=24, seed=7, ignore_eos=True)
ENDLESS = greedy(None)


def test_a_real_model_answers_a_chat_and_stops_by_itself(smol_llm):
    question = [{"role": "user", "content": "What is the capital of France? Answer in one sentence."}]
    reply = smol_llm.generate(question, SamplingParams(temperature=0))
    assert "Paris" in reply.text
    assert "<|im_end|>" not in reply.text
    assert (reply.finish_reason, reply.usage.completion_tokens) == ("stop", len(reply.token_ids))


def test_a_stop_string_ends_the_reply_and_is_not_sent(smol_llm):
    whole = smol_llm.generate("1, 2, 3, 4,", greedy(16)).text
    chunks = list(smol_llm.stream("1, 2, 3, 4,", greedy(16, stop="7, 8")))
    assert "".join(chunk.text for chunk in chunks) == whole[: whole.index("7, 8")]
    assert chunks[-1].finish_reason == "stop"


def test_many_threads_each_get_what_they_would_alone(tiny_llm):
    def ask(seed):
        return tiny_llm.generate(tiny_prompt(5 + seed), replace(SEEDED, seed=seed)).token_ids

    alone = [ask(seed) for seed in range(24)]
    with ThreadPoolExecutor(24) as pool:
        assert list(pool.map(ask, range(24))) == alone


def test_without_a_seed_each_submission_differs(tiny_llm):
    request = tiny_llm.prepare("a", replace(SEEDED, seed=None))
    assert len({Reply.from_chunks(tiny_llm.submit(request)).token_ids for _ in range(3)}) == 3


def test_async_streams_have_a_thread_each_and_leave_none_behind(tiny_llm):
    async def read():
        with engine_held(tiny_llm):
            streams = [tiny_llm.stream("a", SEEDED) for _ in range(50)]
            firsts = [asyncio.ensure_future(anext(stream)) for stream in streams]
            await asyncio.sleep(0)
            threads = [thread for thread in threading.enumerate() if thread.name == "llm-request"]
        pairs = zip(firsts, streams, strict=True)
        return threads, [[await first, *[chunk async for chunk in stream]] for first, stream in pairs]

    threads, replies = asyncio.run(read())
    assert len(threads) == 50
    assert {Reply.from_chunks(chunks).text for chunks in replies} == {tiny_llm.generate("a", SEEDED).text}
    for thread in threads:
        thread.join()


@pytest.mark.parametrize("how", ["close", "drop"])
def test_leaving_a_stream_cancels_it_within_a_step(tiny_llm, how):
    stream = tiny_llm.stream("a", replace(ENDLESS, n=3))
    next(stream)
    with engine_held(tiny_llm):
        steps = tiny_llm.stats().steps
        if how == "close":
            stream.close()
            assert list(stream) == []
        del stream
    stats = settled_stats(tiny_llm)
    assert (stats.running, stats.waiting, stats.blocks_used) == (0, 0, 0)
    assert stats.steps <= steps + 1


def test_closing_from_another_thread_wakes_the_reader(tiny_llm):
    with engine_held(tiny_llm), ThreadPoolExecutor(1) as pool:
        stream = tiny_llm.stream("a", ENDLESS)
        reading = pool.submit(list, stream)
        stream.close()
        assert reading.result() == []


def test_a_reader_that_falls_behind_is_cut_off(tiny_llm):
    slow = tiny_llm.submit(tiny_llm.prepare("a", ENDLESS), max_unread=5)
    tiny_llm.generate("b", replace(SEEDED, max_tokens=50))
    with pytest.raises(GenerationError, match="more than 5 chunks behind"):
        list(slow)
    assert slow.usage.completion_tokens < 80


def test_n_choices_read_the_prompt_once_and_share_its_blocks(tiny_llm):
    prompt, params = tiny_prompt(333), replace(SEEDED, n=8)
    stream = tiny_llm.stream(prompt, params)
    chunks = [next(stream) for _ in range(9)]
    with engine_held(tiny_llm):
        assert tiny_llm.stats().blocks_used <= 333 // 16 + 8 * 3
    reply = Reply.from_chunks([*chunks, *stream])
    assert [chunk.index for chunk in chunks] == [*range(8), 0]
    assert (reply.usage.prompt_tokens, reply.usage.completion_tokens) == (333, 8 * 24)
    assert len({choice.token_ids for choice in reply.choices}) == 8
    assert reply.token_ids == tiny_llm.generate(prompt, SEEDED).token_ids


def test_n_choices_are_the_same_with_few_seats_and_blocks(tiny_llm, tiny_model):
    prompt, params = tiny_prompt(37), replace(SEEDED, n=6)
    room = tiny_llm.info.cache_bytes // tiny_llm.info.cache_tokens * 96
    with LLMPipeline(tiny_model, dtype="float32", max_num_seqs=3, kv_cache_bytes=room) as cramped:
        assert cramped.generate(prompt, params).choices == tiny_llm.generate(prompt, params).choices


def test_generation_ends_at_the_context_and_a_longer_prompt_is_refused(tiny_llm):
    reply = tiny_llm.generate(tiny_prompt(2040), greedy(100))
    assert (reply.finish_reason, len(reply.token_ids)) == ("length", 8)
    with pytest.raises(InvalidRequestError, match=r"2,049 tokens.*2,048"):
        tiny_llm.stream(tiny_prompt(2049))


@pytest.mark.parametrize("max_tokens", [0, 2])
def test_prompt_logprobs_cover_a_chunked_and_cached_prompt(tiny_llm, tiny_model, max_tokens):
    prompt = tiny_prompt(600)
    tiny_llm.generate(prompt, greedy(1))
    reply = tiny_llm.generate(prompt, greedy(max_tokens, prompt_logprobs=2))
    expected = Oracle(tiny_model).logits(prompt).log_softmax(-1)[range(599), prompt[1:]]
    assert [entry.token_id for entry in reply.prompt_logprobs] == prompt
    assert [entry.logprob for entry in reply.prompt_logprobs] == pytest.approx(
        [None, *expected.tolist()], abs=1e-3
    )
    assert (len(reply.token_ids), reply.finish_reason) == (max_tokens, "length")


def test_a_salt_or_cache_prompt_off_keeps_prefixes_apart(tiny_llm):
    def cached(**options):
        return tiny_llm.generate(tiny_prompt(50, "salt"), greedy(1), **options).usage.cached_tokens

    assert [cached(cache_prompt=False), cached(), cached(), cached(cache_prompt=False)] == [0, 0, 48, 0]
    assert [cached(cache_salt="a"), cached(cache_salt="b"), cached(cache_salt="a")] == [0, 0, 48]


@pytest.mark.parametrize(
    "settings",
    [{"temperature": 0}, {"seed": 3, "temperature": 0.3}, {"seed": 3, "mirostat": 2, "mirostat_tau": 0.5}],
)
def test_guessing_saves_steps_and_changes_no_token(tiny_model, settings):
    # Two favoured tokens make a text that repeats itself often, but not always.
    params = SamplingParams(max_tokens=200, logit_bias={40: 30, 41: 30}, logprobs=0, **settings)
    replies, stats = [], []
    for speculation in ("off", "auto"):
        with LLMPipeline(tiny_model, dtype="float32", speculation=speculation, max_num_seqs=9) as llm:
            replies.append(llm.generate("abc", params))
            stats.append(llm.stats())
    assert replies[0].token_ids == replies[1].token_ids
    logprobs = [[entry.logprob for entry in reply.choices[0].logprobs] for reply in replies]
    assert logprobs[0] == pytest.approx(logprobs[1], abs=1e-3)
    assert stats[0].guessed_tokens == 0
    assert 0 < stats[1].accepted_guesses == stats[0].steps - stats[1].steps


def test_a_promise_refuses_the_second_request_but_never_the_first(tiny_model):
    with LLMPipeline(tiny_model, min_tokens_per_second=1e9) as llm:
        with engine_held(llm), llm.stream("a", ENDLESS):
            assert not llm.has_room()
            with pytest.raises(OverloadedError) as refusal:
                llm.stream("b")
            assert refusal.value.retry_after > 0
        assert llm.has_room()
        assert llm.generate("b", greedy(2)).finish_reason == "length"


def test_pipelines_share_one_model_which_is_freed_with_the_last(tiny_model):
    first, second = (LLMPipeline(name, max_num_seqs=5) for name in (tiny_model, f"{tiny_model}/"))
    assert runtime_of(first) is runtime_of(second)
    weights = weakref.ref(runtime_of(first).model.executor.model)
    with engine_held(first):
        ours, theirs = first.stream("a", ENDLESS), second.stream("a", greedy(30))
        first.close()
    with pytest.raises(EngineError, match="closed"):
        list(ours)
    with pytest.raises(EngineError, match="closed"):
        first.generate("a")
    assert len(list(theirs)) == 30
    second.close()
    gc.collect()
    assert weights() is None


def test_a_stream_keeps_its_forgotten_pipeline_loaded_only_while_it_lasts(tiny_model):
    stream = LLMPipeline(tiny_model, max_num_seqs=6).stream("a", greedy(30))
    engines = {thread for thread in threading.enumerate() if thread.name == "llm-engine"}
    assert len(list(stream)) == 30
    assert sum(not thread.is_alive() for thread in engines) == 1


@pytest.mark.parametrize(
    ("settings", "field"),
    [
        ({"temperature": -1}, "temperature"),
        ({"top_p": float("nan")}, "top_p"),
        ({"max_tokens": 1.5}, "max_tokens"),
        ({"n": True}, "n"),
        ({"min_tokens": 9, "max_tokens": 3}, "min_tokens"),
        ({"stop": [3]}, "stop"),
        ({"regex": "a", "choice": ["a"]}, "choice"),
        ({"logit_bias": {9999: 1}}, "logit_bias"),
        ({"stop_token_ids": [9999]}, "stop_token_ids"),
    ],
)
def test_a_bad_setting_is_named(tiny_llm, settings, field):
    with pytest.raises(InvalidRequestError, match=field) as refusal:
        tiny_llm.generate("a", SamplingParams(**settings))
    assert refusal.value.field == field


def test_tokens_drawn_after_a_stop_string_count_nowhere(tiny_llm):
    params = SamplingParams(
        max_tokens=1500, seed=1, ignore_eos=True, allowed_token_ids=tiny_llm.tokenize("ab")
    )
    whole = tiny_llm.generate("x", params).text
    length, before = whole.index("aaaa") + 4, tiny_llm.stats().completion_tokens
    with tiny_llm.context() as context:
        with context.stream("x", replace(params, stop="aaaa")) as stream:
            reply = Reply.from_chunks(stream)
        assert len(context.tokens) == 1 + length
        assert (
            context.generate("b", greedy(3)).token_ids
            == tiny_llm.generate(context.tokens[:-3], greedy(3)).token_ids
        )
    assert (reply.text, reply.finish_reason) == (whole[: length - 4], "stop")
    assert reply.usage.completion_tokens == stream.usage.completion_tokens == length
    assert tiny_llm.stats().completion_tokens - before == length + 6


def test_a_stop_string_ends_a_request_that_nobody_is_reading(tiny_llm):
    params = greedy(None, allowed_token_ids=tiny_llm.tokenize("a"), stop="aaa")
    stream = tiny_llm.stream("x", params)
    wait_until(lambda: stream.usage.completion_tokens == 3 and not tiny_llm.stats().running, "it has stopped")


def test_a_request_that_only_waits_has_no_thread_and_one_that_can_get_none_fails_alone(tiny_llm, monkeypatch):
    def refuse(thread):
        raise RuntimeError("can't start new thread")

    with monkeypatch.context() as patch, engine_held(tiny_llm):
        patch.setattr(threading.Thread, "start", refuse)
        waiting, unlucky = (tiny_llm.stream("a", greedy(3)) for _ in range(2))
        with pytest.raises(GenerationError, match="could not start a thread"):
            next(unlucky)
    assert len(list(waiting)) == 3
    assert settled_stats(tiny_llm).blocks_used == 0


def test_chunks_that_have_come_can_be_read_together(tiny_llm):
    stream = tiny_llm.stream("a", greedy(400))
    wait_until(lambda: stream._delivery.channel.closed, "all have been sent")
    chunks = [next(stream), *stream.read_arrived()]
    assert Reply.from_chunks(chunks).token_ids == tiny_llm.generate("a", greedy(400)).token_ids
    assert list(stream) == []


def test_an_idle_worker_with_a_promise_takes_a_whole_batch_of_long_prompts(tiny_model):
    with LLMPipeline(tiny_model, min_tokens_per_second=1e9) as llm:
        assert len(llm.generate_batch([tiny_prompt(1500, seed) for seed in (1, 2)], greedy(2))) == 2
        with engine_held(llm), llm.stream("a", ENDLESS), pytest.raises(OverloadedError):
            llm.submit_all([llm.prepare("b"), llm.prepare("c")])
        assert settled_stats(llm).blocks_used == 0
