"""When a request's thread is woken, by a clock that the test moves."""

from itertools import pairwise
from statistics import mean
from types import SimpleNamespace

import pytest

from runner.batching import outbox
from runner.batching.channel import Channel
from runner.batching.messages import EngineRequest, Flush, Token
from runner.batching.running import RunningRequest
from runner.engine.sequence import Sequence
from runner.sampling.state import Draw

TOKEN = Token(0, Draw(5), None)


class Crowd:
    def __init__(self, monkeypatch, streams, on_device=True, **spec):
        self.now = 100.0
        monkeypatch.setattr(outbox, "time", SimpleNamespace(monotonic=lambda: self.now))
        self.outbox = outbox.Outbox(on_device=on_device)
        self.requests = [
            RunningRequest(EngineRequest(prompt=[1], **spec), Channel(), Sequence([])) for _ in range(streams)
        ]

    def step(self, seconds, requests=None, urgent=False):
        """Give each request a token, and return those that are then flushed."""
        self.now += seconds
        for request in self.requests if requests is None else requests:
            self.outbox.post(request, TOKEN, urgent=urgent)
        self.outbox.flush_due()
        return [request for request in self.woken() if isinstance(request.channel.receive()[-1], Flush)]

    def woken(self):
        return [request for request in self.requests if not request.channel._wakes.empty()]

    def gaps(self, step_seconds, steps):
        """The seconds between one flush of a request and its next."""
        times = {request: [] for request in self.requests}
        for _ in range(steps):
            for request in self.step(step_seconds):
                times[request].append(self.now)
        return [later - earlier for each in times.values() for earlier, later in pairwise(each)]


@pytest.mark.parametrize(
    ("streams", "on_device", "step"), [(1, True, 0.001), (8, True, 0.005), (2, False, 0.005)]
)
def test_a_few_streams_get_each_token_as_it_comes(monkeypatch, streams, on_device, step):
    assert Crowd(monkeypatch, streams, on_device).gaps(step, 21) == pytest.approx([step] * 20 * streams)


@pytest.mark.parametrize(
    ("streams", "on_device", "step"), [(8, True, 0.001), (9, True, 0.005), (3, False, 0.005)]
)
def test_more_streams_or_faster_steps_gather(monkeypatch, streams, on_device, step):
    assert min(Crowd(monkeypatch, streams, on_device).gaps(step, 50)) > 5 * step


@pytest.mark.parametrize(("streams", "usual"), [(32, 0.05), (64, 0.1), (300, 0.25)])
def test_a_crowds_tokens_gather_for_longer_and_not_in_step(monkeypatch, streams, usual):
    gaps = Crowd(monkeypatch, streams).gaps(usual / 25, 100)
    assert len({round(gap, 6) for gap in gaps}) > 1
    assert all(0.7 * usual <= gap <= 1.25 * usual for gap in gaps)
    assert mean(gaps) == pytest.approx(usual, rel=0.15)


@pytest.mark.parametrize("step", [0.04, 1.0])
def test_tokens_go_with_the_last_step_before_they_are_due(monkeypatch, step):
    assert max(Crowd(monkeypatch, 32).gaps(step, 10)) <= max(step, 0.0625) + 1e-6


def test_the_first_token_and_the_last_go_at_once(monkeypatch):
    crowd = Crowd(monkeypatch, 32)
    assert [len(crowd.step(0.001, urgent=urgent)) for urgent in (False, False, True)] == [32, 0, 32]


def test_a_stream_that_stalls_still_gets_what_had_gathered(monkeypatch):
    crowd = Crowd(monkeypatch, 32)
    stalled, idle, *others = crowd.requests
    crowd.step(0.001)
    crowd.step(0.001)
    assert stalled in crowd.step(0.1, others)
    crowd.step(0.001, [idle])
    crowd.outbox.flush_all()
    assert crowd.woken() == [idle]


def test_a_grammar_is_woken_for_each_token_but_its_chunks_gather(monkeypatch):
    crowd = Crowd(monkeypatch, 32)
    crowd.step(0.001)
    (constrained := crowd.requests[0]).has_grammar = True
    for request in crowd.requests:
        crowd.outbox.post(request, TOKEN)
    crowd.outbox.flush_due()
    assert crowd.woken() == [constrained]
    assert constrained.channel.receive() == [TOKEN]


def test_no_more_gather_than_the_reader_may_fall_behind(monkeypatch):
    crowd = Crowd(monkeypatch, 32, max_gathered=3)
    assert [len(crowd.step(0.001)) for _ in range(7)] == [32, 0, 0, 32, 0, 0, 32]
