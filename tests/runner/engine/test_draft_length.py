from runner.engine.cost import Meter, StepCost, Work
from runner.engine.draft_length import Acceptance, best_length
from runner.engine.pacing import Pacer


def pacer(step, row, promise=None):
    cost = StepCost()
    cost.rates = Work(steps=step, tokens=row)
    return Pacer(cost, Meter(), 256, promise)


def length(rates, streams=None, promise=None):
    streams = streams or len(rates)
    return best_length(
        pacer(0.1, 0.01, promise).budget(streams, 100 * streams), pacer(0.005, 0.001), rates
    ).tokens


def test_drafts_are_longer_the_more_are_kept():
    assert [length([rate]) for rate in (0.1, 0.5, 0.8, 0.97)] == [0, 2, 5, 8]


def test_drafts_get_shorter_as_the_batch_grows_and_then_stop():
    assert [length([0.75] * streams) for streams in (1, 4, 8, 32)] == [4, 2, 1, 0]


def test_a_stream_that_does_not_draft_keeps_two_thirds_of_its_speed_and_its_promise():
    assert length([0.9], streams=2) == 3
    assert length([0.9], streams=2, promise=6.5) == 1


def test_a_bad_spell_is_forgotten():
    acceptance = Acceptance(memory=32)
    for _ in range(48):
        acceptance.record(4, 0)
    assert acceptance.rate(0.8) == 0.2
    for _ in range(200):
        acceptance.fade()
    assert acceptance.rate(0.8) > 0.79
