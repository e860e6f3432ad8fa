"""Contexts: their own tokens and sampling state, on shared weights and steps."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest

from runner import ContextBusyError, InvalidRequestError, SamplingParams
from tests.oracle import engine_held, greedy, settled_stats, tiny_prompt

STATEFUL = SamplingParams(max_tokens=30, seed=5, mirostat=2, frequency_penalty=0.5, regex="[a-m ]{80}")


def drive(context, prompt, params):
    context.eval(prompt)
    for _ in range(params.max_tokens):
        context.eval([context.sample(params)])
    return tuple(context.tokens[len(prompt) :])


def test_sampling_by_hand_equals_generate(tiny_llm):
    with tiny_llm.context() as context:
        assert (
            drive(context, tiny_prompt(9), STATEFUL) == tiny_llm.generate(tiny_prompt(9), STATEFUL).token_ids
        )


def test_contexts_on_many_threads_share_steps(tiny_llm):
    prompts = [tiny_prompt(4 + index) for index in range(8)]
    expected = [reply.token_ids for reply in tiny_llm.generate_batch(prompts, greedy(20))]
    before = tiny_llm.stats().steps
    with ThreadPoolExecutor(8) as pool:
        assert (
            list(pool.map(lambda prompt: drive(tiny_llm.context(), prompt, greedy(20)), prompts)) == expected
        )
    assert tiny_llm.stats().steps - before < 8 * 20


def test_a_closed_stream_leaves_the_tokens_read_and_can_be_carried_on(tiny_llm):
    whole = tiny_llm.generate("abc", STATEFUL)
    with tiny_llm.context() as context:
        with context.stream("abc", STATEFUL) as stream:
            text = "".join(next(stream).text for _ in range(7))
        assert tuple(context.tokens[3:]) == whole.token_ids[:7]
        assert text + context.generate().text == whole.text
        context.truncate(3 + 4)
        assert context.generate().token_ids == whole.token_ids[4:]
        assert len(context.generate().token_ids) == 30, "after a finished reply, a new one begins"


def test_messages_replace_the_tokens_and_reuse_what_they_share(tiny_llm):
    first = [{"role": "user", "content": "one"}]
    second = [*first, {"role": "assistant", "content": "two"}, {"role": "user", "content": "three"}]
    with tiny_llm.context(cache_salt="messages") as context:
        context.generate(first, greedy(5))
        reply = context.generate(second, greedy(5))
        assert context.tokens == [*tiny_llm.tokenize(second), *tiny_llm.generate(second, greedy(5)).token_ids]
    assert reply.usage.cached_tokens == len(tiny_llm.tokenize(first))


def test_a_fork_shares_blocks_and_goes_its_own_way(tiny_llm):
    with tiny_llm.context() as parent:
        parent.eval(tiny_prompt(100))
        parent.sample(replace(STATEFUL, seed=None))
        held = settled_stats(tiny_llm).blocks_used
        with parent.fork() as child:
            assert settled_stats(tiny_llm).blocks_used == held
            assert child.generate().text != parent.generate().text


def test_a_second_user_of_a_context_is_refused(tiny_llm):
    with tiny_llm.context() as context, ThreadPoolExecutor(1) as pool:
        with engine_held(tiny_llm):
            stream = context.stream("a", greedy(3))
            assert isinstance(pool.submit(context.eval, "b").exception(), ContextBusyError)
        list(stream)
        assert pool.submit(context.eval, "b").exception() is None


def test_misuse_is_named_and_changes_nothing(tiny_llm):
    context = tiny_llm.context()
    with pytest.raises(InvalidRequestError, match="empty"):
        context.sample()
    for text in ("abc", "", []):
        context.eval(text)
    for misuse, message in [
        (lambda: context.eval([9999]), "9999"),
        (lambda: context.eval(tiny_prompt(2046)), "2,049 tokens exceed"),
        (lambda: context.truncate(4), "from 0 to 3"),
        (lambda: context.generate("a", SamplingParams(n=2)), "fork"),
    ]:
        with pytest.raises(InvalidRequestError, match=message):
            misuse()
    assert context.tokens == tiny_llm.tokenize("abc")
    context.close()
    with pytest.raises(InvalidRequestError, match="closed"):
        context.eval("a")
