"""Contexts: their own tokens and sampling state, on shared weights and steps."""

from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, rule, run_state_machine_as_test

from runner import ContextBusyError, InvalidRequestError, LLMPipeline, SamplingParams
from tests.oracle import TINY_TOKENS, Oracle, engine_held, greedy, runtime_of, settled_stats, tiny_prompt
from tests.tiny import save_tiny_model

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
    context.eval("abc")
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


@pytest.mark.parametrize(("family", "examples"), [("llama", 40), ("jamba", 6)])
def test_any_mix_of_calls_gives_the_right_logits_and_leaks_no_block(tmp_path, family, examples):
    model = save_tiny_model(tmp_path, family)
    oracle = Oracle(model)
    with LLMPipeline(model, dtype="float32", block_size=4) as roomy:
        room = roomy.info.cache_bytes // roomy.info.cache_tokens * 96
    llm = LLMPipeline(model, dtype="float32", block_size=4, kv_cache_bytes=room, max_num_batched_tokens=16)
    which = st.integers(0, 7)

    class Calls(RuleBasedStateMachine):
        @initialize()
        def start(self):
            self.held = [(llm.context(), [])]  # each with the tokens that it should have
            self.saved = []

        def pick(self, index):
            return self.held[index % len(self.held)]

        @rule(index=which, new=st.lists(st.integers(3, 5), min_size=1, max_size=14))
        def evaluate(self, index, new):
            context, tokens = self.pick(index)
            if len(tokens) < 60:
                context.eval(new)
                tokens += new

        @rule(index=which)
        def fork(self, index):
            context, tokens = self.pick(index)
            self.held.append((context.fork(), list(tokens)))

        @rule(index=which, cut=st.integers(0, 9))
        def truncate(self, index, cut):
            context, tokens = self.pick(index)
            del tokens[max(0, len(tokens) - cut) :]
            context.truncate(len(tokens))

        @rule(index=which)
        def save(self, index):
            context, tokens = self.pick(index)
            self.saved.append((context.save_state(), list(tokens)))

        @rule(index=which, state=which)
        def load(self, index, state):
            if self.saved:
                context, tokens = self.pick(index)
                data, tokens[:] = self.saved[state % len(self.saved)]
                context.load_state(data)

        @rule(index=which, read=st.integers(0, 4))
        def cancel_a_stream(self, index, read):
            context, tokens = self.pick(index)
            if len(tokens) < 60:
                tokens.append(3)
                with context.stream([3], greedy(20)) as stream:
                    new = tuple(next(stream).token_ids[0] for _ in range(read))
                assert new == oracle.generate(tokens, 4, TINY_TOKENS)[:read]
                tokens += new

        @rule(index=which)
        def close(self, index):
            if len(self.held) > 1:
                self.held.pop(index % len(self.held))[0].close()

        @rule(length=st.integers(50, 94))
        def press_on_memory(self, length):
            assert len(llm.generate(tiny_prompt(length), greedy(2), cache_prompt=False).token_ids) == 2

        @rule(index=which)
        def check(self, index):
            context, tokens = self.pick(index)
            assert context.tokens == tokens
            if tokens:
                torch.testing.assert_close(context.logits, oracle.logits(tokens)[-1], atol=1e-3, rtol=0)

        def teardown(self):
            for index, (context, _) in enumerate(self.held):
                self.check(index)
                context.close()
            assert settled_stats(llm).blocks_used == 0
            assert not runtime_of(llm).batcher.in_hand

    with llm:
        limits = settings(max_examples=examples, stateful_step_count=30, derandomize=True, deadline=None)
        run_state_machine_as_test(Calls, settings=limits)
