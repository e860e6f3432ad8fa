"""Contexts under any order of calls, with too little cache for them all."""

import pytest
import torch
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, rule, run_state_machine_as_test

from runner import LLMPipeline
from tests.oracle import TINY_TOKENS, Oracle, engine_of, greedy, settled_stats, tiny_prompt
from tests.tiny import save_tiny_model

WHICH = st.integers(0, 7)


class Calls(RuleBasedStateMachine):
    def __init__(self, llm, oracle):
        super().__init__()
        self.llm, self.oracle = llm, oracle
        self.held = [(llm.context(), [])]  # each with the tokens that it should have
        self.saved = []

    def pick(self, index):
        return self.held[index % len(self.held)]

    @rule(index=WHICH, new=st.lists(st.integers(3, 5), min_size=1, max_size=14))
    def evaluate(self, index, new):
        context, tokens = self.pick(index)
        if len(tokens) < 60:
            context.eval(new)
            tokens += new

    @rule(index=WHICH)
    def fork(self, index):
        context, tokens = self.pick(index)
        self.held.append((context.fork(), list(tokens)))

    @rule(index=WHICH, cut=st.integers(0, 9))
    def truncate(self, index, cut):
        context, tokens = self.pick(index)
        del tokens[max(0, len(tokens) - cut) :]
        context.truncate(len(tokens))

    @rule(index=WHICH)
    def save(self, index):
        context, tokens = self.pick(index)
        self.saved.append((context.save_state(), list(tokens)))

    @rule(index=WHICH, state=WHICH)
    def load(self, index, state):
        if self.saved:
            context, tokens = self.pick(index)
            data, tokens[:] = self.saved[state % len(self.saved)]
            context.load_state(data)

    @rule(index=WHICH, read=st.integers(0, 4))
    def cancel_a_stream(self, index, read):
        context, tokens = self.pick(index)
        if len(tokens) < 60:
            tokens.append(3)
            with context.stream([3], greedy(20)) as stream:
                new = tuple(next(stream).token_ids[0] for _ in range(read))
            assert new == self.oracle.generate(tokens, 4, TINY_TOKENS)[:read]
            tokens += new

    @rule(index=WHICH)
    def close(self, index):
        if len(self.held) > 1:
            self.held.pop(index % len(self.held))[0].close()

    @rule(length=st.integers(50, 94))
    def press_on_memory(self, length):
        assert len(self.llm.generate(tiny_prompt(length), greedy(2), cache_prompt=False).token_ids) == 2

    @rule(index=WHICH)
    def check(self, index):
        context, tokens = self.pick(index)
        assert context.tokens == tokens
        if tokens:
            torch.testing.assert_close(context.logits, self.oracle.logits(tokens)[-1], atol=1e-3, rtol=0)

    def teardown(self):
        for index, (context, _) in enumerate(self.held):
            self.check(index)
            context.close()
        assert settled_stats(self.llm).blocks_used == 0
        assert not engine_of(self.llm).active_requests


@pytest.mark.parametrize(("family", "examples"), [("llama", 40), ("jamba", 6)])
def test_any_mix_of_calls_gives_the_right_logits_and_leaks_no_block(tmp_path, family, examples):
    model = save_tiny_model(tmp_path, family)
    oracle = Oracle(model)
    with LLMPipeline(model, dtype="float32", block_size=4) as roomy:
        room = roomy.info.cache_bytes // roomy.info.cache_tokens * 96
    llm = LLMPipeline(model, dtype="float32", block_size=4, kv_cache_bytes=room, max_num_batched_tokens=16)
    with llm:
        limits = settings(max_examples=examples, stateful_step_count=30, derandomize=True, deadline=None)
        run_state_machine_as_test(lambda: Calls(llm, oracle), settings=limits)
