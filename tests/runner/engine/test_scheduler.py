"""The scheduler against a pretend cache, in which each position holds the tokens that led up to it."""

import itertools
from collections import Counter

import pytest
from hypothesis import settings
from hypothesis import strategies as st
from hypothesis.stateful import RuleBasedStateMachine, initialize, invariant, precondition, rule

from runner.engine.layout import Window
from runner.engine.sequence import Sequence
from tests.runner.engine.bench import Bench


class Traffic(RuleBasedStateMachine):
    @initialize(
        blocks=st.integers(8, 20),
        budget=st.integers(1, 20),
        seats=st.integers(1, 6),
        rope_switch=st.sampled_from([None, None, 10]),
        windows=st.sampled_from([(None,), (None,), (Window(3),), (None, Window(5), Window(6, chunked=True))]),
        slots=st.sampled_from([0, 0, 4, 7, 30]),
    )
    def start(self, blocks, **sizes):
        self.bench = Bench(blocks * len(sizes["windows"]), **sizes)

    @rule(
        shared=st.integers(0, 12),
        tail=st.lists(st.integers(0, 1), min_size=1, max_size=8),
        new=st.integers(1, 12),
        salt=st.sampled_from([b"", b"", b"tenant"]),
        guess=st.booleans(),
    )
    def arrive(self, shared, tail, new, salt, guess):
        self.bench.add(Sequence([0] * shared + tail, salt), new, guess)

    @precondition(lambda self: self.bench.goals)
    @rule(count=st.integers(1, 9), mishap=st.sampled_from([{}, {}, {"narrow": True}, {"discard": True}]))
    def step(self, count, mishap):
        for left in reversed(range(count)):
            if self.bench.goals:
                self.bench.step(**{} if left else mishap)

    @precondition(lambda self: self.bench.goals)
    @rule(pick=st.integers(0, 9))
    def cancel(self, pick):
        sequence = list(self.bench.goals)[pick % len(self.bench.goals)]
        del self.bench.goals[sequence]
        self.bench.scheduler.remove(sequence)

    @precondition(lambda self: self.bench.parked)
    @rule(pick=st.integers(0, 9), keep=st.integers(1, 24), token=st.integers(0, 3), fork=st.booleans())
    def continue_a_parked_one(self, pick, keep, token, fork):
        sequence = self.bench.parked[pick % len(self.bench.parked)]
        if fork:
            parent, sequence = sequence, Sequence(list(sequence.tokens), sequence.salt)
            self.bench.scheduler.fork(parent, sequence)
        else:
            self.bench.parked.remove(sequence)
        self.bench.tables.truncate(sequence, keep)
        sequence.tokens.append(token)
        self.bench.add(sequence, 5)

    @invariant()
    def every_block_and_state_is_held_by_exactly_its_owners(self):
        tables, sequences = self.bench.tables, (*self.bench.goals, *self.bench.parked)
        blocks = Counter(block for each in sequences for block in each.blocks)
        slots = Counter(tables.states.slot_of(state) for each in sequences for state in each.states.values())
        for pool, owners in ((tables.pool, blocks), (tables.states.pool, slots)):
            assert [pool.holders(block) for block in range(pool.size)] == [
                owners[b] for b in range(pool.size)
            ]
            assert pool.free == pool.size - len(owners)

    def teardown(self):
        self.bench.drain()
        for sequence in self.bench.parked:
            self.bench.scheduler.remove(sequence)
        for pool in (self.bench.tables.pool, self.bench.tables.states.pool):
            assert pool.free == pool.size


TestTraffic = Traffic.TestCase
TestTraffic.settings = settings(max_examples=200, stateful_step_count=40, derandomize=True, deadline=None)


def test_a_long_prompt_comes_in_chunks_while_a_stream_gets_a_token_each_step():
    bench = Bench(budget=8)
    stream = bench.add(Sequence([1]), 10)
    bench.step()
    prompt = bench.add(Sequence([2] * 20), 1)
    steps = [[(span.key, span.width) for span in bench.step().spans] for _ in range(3)]
    assert steps == [[(stream.key, 1), (prompt.key, width)] for width in (7, 7, 6)]


def test_the_youngest_is_preempted():
    bench = Bench(blocks=5)
    oldest, youngest = bench.add(Sequence([1] * 4), 12), bench.add(Sequence([2] * 4), 12)
    while not bench.scheduler.preemptions:
        bench.step()
    assert (bench.scheduler.running, list(bench.scheduler.waiting)) == ([oldest], [youngest])


def test_a_full_hit_recomputes_only_the_last_block():
    bench = Bench(budget=32)
    bench.add(Sequence([3] * 12), 1)
    bench.drain()
    again = bench.add(Sequence([3] * 12), 1)
    bench.drain()
    assert again.cached_tokens == 8


def test_prompts_that_arrive_together_read_their_common_prefix_once():
    bench = Bench(blocks=32, budget=64)
    sequences = [bench.add(Sequence([3] * 16 + [last]), 1) for last in range(4)]
    bench.drain()
    assert [sequence.cached_tokens for sequence in sequences] == [0, 16, 16, 16]


def test_the_least_recently_used_prefix_goes_first():
    bench = Bench(blocks=5, budget=32)

    def run(token):
        sequence = bench.add(Sequence([token] * 9), 1)
        bench.drain()
        bench.scheduler.remove(sequence)
        return sequence.cached_tokens

    assert [run(token) for token in (1, 2, 1, 3, 1, 2)] == [0, 0, 8, 0, 8, 0]


def test_a_busy_context_cannot_starve_a_prompt_that_needs_its_blocks():
    bench = Bench(blocks=6, budget=32)
    context = bench.add(Sequence([1] * 14), 1)
    bench.drain()
    prompt = bench.add(Sequence([2] * 20), 1)
    for _ in range(3):
        if context not in bench.goals:
            bench.tables.truncate(context, 14)
            bench.add(context, 1)
        bench.step()
    assert prompt in bench.parked


def test_nothing_is_guessed_in_a_full_batch():
    def guesses(streams):
        bench = Bench(blocks=999, budget=512, seats=128)
        for _ in range(streams):
            bench.add(Sequence([0] * 9), 4, guess=True)
        return sum(len(span.drafts) for _ in range(3) if bench.goals for span in bench.step().spans)

    assert guesses(1) > 0
    assert guesses(100) == 0


def steps_until_read(bench, sequence, between_steps=lambda: None):
    for count in range(1, 2000):
        between_steps()
        bench.step()
        if sequence in bench.parked:
            return count
    raise AssertionError("it starved")


def test_a_short_prompt_overtakes_long_ones_which_still_end_in_their_order():
    bench = Bench(blocks=999, budget=16, seats=8)
    long = [bench.add(Sequence([2 + number] * 300), 1) for number in range(4)]
    for _ in range(5):
        bench.step()
    assert steps_until_read(bench, bench.add(Sequence([1, 1]), 1)) <= 2
    assert [steps_until_read(bench, each) for each in long] == [13, 19, 19, 19]


@pytest.mark.parametrize(("blocks", "seats"), [(9999, 99), (9999, 2), (90, 99)])
def test_a_long_prompt_gets_half_of_the_steps_however_many_short_ones_come(blocks, seats):
    bench, salts = Bench(blocks=blocks, budget=16, seats=seats), itertools.count()

    def two_more():
        for _ in range(2):
            bench.add(Sequence([1] * 20, b"%d" % next(salts)), 2)

    two_more()
    bench.step()
    assert steps_until_read(bench, bench.add(Sequence([2] * 300), 1), two_more) <= 2 * 300 / 14 + 6


def test_a_long_prompt_that_is_nearly_all_cached_counts_as_short():
    bench = Bench(blocks=999, budget=16, seats=8)
    bench.add(Sequence([1] * 400), 1)
    bench.drain()
    for number in range(3):
        bench.add(Sequence([2 + number] * 200), 1)
    assert steps_until_read(bench, bench.add(Sequence([1] * 405), 1)) <= 2


def test_a_prefix_longer_than_a_step_is_read_once_whoever_overtakes():
    bench = Bench(blocks=999, budget=16, seats=8)
    sequences = [bench.add(Sequence([3] * 100 + [length] * length), 1) for length in (9, 5, 7, 6)]
    bench.drain()
    assert sorted(sequence.cached_tokens for sequence in sequences) == [0, 100, 100, 100]


def test_sequences_that_share_nothing_do_not_evict_the_prefixes_of_those_that_do():
    bench = Bench(blocks=8, budget=32)
    for salt in (b"", None, None, None, None, b""):
        sequence = bench.add(Sequence([1] * 13, salt), 1)
        bench.drain()
        bench.scheduler.remove(sequence)
    assert sequence.cached_tokens == 12
