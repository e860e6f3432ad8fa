"""What windows and recurrent states keep, free and reuse. `Bench` checks every span's past on the way."""

import pytest

from runner.engine.layout import CacheLayout, Window
from runner.engine.sequence import Sequence
from tests.runner.engine.bench import BLOCK, Bench

KINDS = {
    "states": {"slots": 24},
    "window": {"windows": (None, Window(8))},
    "only a window": {"windows": (Window(8),)},
    "both": {"windows": (None, Window(8, chunked=True)), "slots": 24},
}


@pytest.fixture(params=KINDS)
def bench(request):
    return Bench(blocks=400, budget=16, seats=8, **KINDS[request.param])


def text(length, name=0):
    return [100 * name + 2 + at % 97 for at in range(length)]


def test_a_repeated_prompt_goes_on_from_its_last_block_boundary(bench):
    assert [bench.run(Sequence(text(70)), 30) for _ in range(2)] == [0, 68]


def test_the_next_turn_reuses_the_reply_too(bench):
    bench.run(first := Sequence(text(70)), 41)
    assert bench.run(Sequence(first.tokens + text(9, 1))) == 108


def test_a_turn_that_rewrites_the_replys_opening_still_reuses_the_prompt(bench):
    bench.run(Sequence(text(70)), 40)
    assert bench.run(Sequence(text(66) + text(30, 1))) >= 60


def test_a_shared_prefix_is_kept_where_prompts_were_seen_to_part(bench):
    cached = [bench.run(Sequence(text(50) + text(60, name))) for name in (1, 2, 3)]
    assert cached[2] == 48


def test_prompts_that_arrive_together_read_their_common_prefix_once(bench):
    sequences = [bench.add(Sequence(text(101) + text(30 + name, name)), 1) for name in range(1, 6)]
    bench.drain()
    assert sorted(sequence.cached_tokens for sequence in sequences) == [0, 100, 100, 100, 100]


def test_a_prefix_that_has_lost_its_state_is_read_again_only_once():
    bench = Bench(blocks=400, budget=16, seats=8, slots=24)
    bench.run(Sequence(text(101) + text(90, 9)))
    sequences = [bench.add(Sequence(text(101) + text(30, name)), 1) for name in range(1, 6)]
    bench.drain()
    assert sorted(sequence.cached_tokens for sequence in sequences) == [0, 100, 100, 100, 100]


@pytest.mark.parametrize(("cut", "most_lost"), [(1, 0), (2, 3), (5, 3), (35, 8)])
def test_a_context_that_is_cut_back_goes_on_from_nearby(bench, cut, most_lost):
    context = bench.add(Sequence(text(70)), 41)
    bench.drain()
    bench.tables.truncate(context, length := context.computed - cut)
    assert length - most_lost <= context.computed <= length
    context.tokens.append(1)
    bench.add(context, 3)
    bench.drain()


def test_a_long_reply_crowds_out_neither_other_states_nor_other_windows():
    bench = Bench(blocks=130, windows=(None, Window(8)), slots=10)
    bench.run(Sequence(text(30)))
    bench.run(Sequence(text(10, 1)), 380)
    assert bench.run(Sequence(text(30))) == 28


def test_windows_free_their_blocks_so_that_long_sequences_run_together():
    layout = CacheLayout(600, BLOCK, (None, *[Window(16)] * 5), step_tokens=16)
    assert layout.tokens(400) > 4 * layout.blocks * BLOCK / 6
    bench = Bench(layout.blocks, budget=16, windows=layout.windows)
    for name in range(3):
        bench.add(Sequence(text(300, name)), 100)
    together = 0
    while bench.goals:
        together = max(together, len(bench.step().spans))
    assert (together, bench.scheduler.preemptions) == (3, 0)


@pytest.mark.parametrize("window", [Window(1), Window(7), Window(16), Window(12, chunked=True)], ids=str)
@pytest.mark.parametrize("budget", [1, 5, 32])
def test_the_longest_sequence_that_is_promised_fits(window, budget):
    bench = Bench(blocks=50, budget=budget, windows=(None, window, window))
    longest = bench.tables.layout.longest(10_000)
    assert longest > 50 * BLOCK // 3 - BLOCK
    bench.run(Sequence(text(longest - 20)), 20)
    assert not bench.scheduler.preemptions


def test_no_more_sequences_run_than_have_states():
    bench = Bench(blocks=99, budget=64, seats=20, slots=10)
    for name in range(19):
        bench.add(Sequence(text(5, name)), 19, guess=True)
    widths = []
    while bench.goals:
        spans = bench.step().spans
        widths.append(len(spans))
        assert not any(span.drafts for span in spans)
    assert (max(widths), bench.scheduler.preemptions) == (9, 0)


def test_a_stream_stays_in_its_slot_except_where_it_leaves_a_state_in_the_prefix_cache():
    bench = Bench(blocks=99, slots=10)
    bench.add(Sequence(text(5)), 20)
    bench.step()
    spans = [bench.step().spans[0] for _ in range(19)]
    slot_of = bench.tables.states.slot_of
    moves = [span.start for span in spans if slot_of(span.states.source) != slot_of(span.states.target)]
    assert moves == [8, 12, 16, 20]


def test_with_every_seat_taken_streams_never_wait_and_a_shared_prefix_stays_cached():
    bench = Bench(blocks=999, budget=64, seats=99, slots=20)
    sequences = [bench.add(Sequence(text(41) + text(9, name)), 30 + name % 7) for name in range(1, 60)]
    widest = 0
    while bench.goals:
        streams = {each.key for each in bench.scheduler.running if each.pending == 1}
        keys = {span.key for span in bench.step().spans}
        assert streams <= keys
        widest = max(widest, len(keys))
        while bench.parked:
            bench.scheduler.remove(bench.parked.pop())
    assert (widest, bench.scheduler.preemptions) == (18, 0)
    assert sorted(sequence.cached_tokens for sequence in sequences) == [0] + [40] * 58


def test_forks_that_outnumber_the_free_slots_take_turns_to_leave_the_shared_one():
    bench = Bench(blocks=99, budget=16, seats=8, slots=4)
    parent = bench.add(Sequence(text(9)), 1)
    bench.drain()
    for token in range(3):
        child = Sequence([*parent.tokens[:-1], token])
        bench.scheduler.fork(parent, child)
        bench.add(child, 6)
    bench.drain()
    assert not bench.scheduler.preemptions
