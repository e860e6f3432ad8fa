"""The speed promise, with the real scheduler on a simulated machine and clock."""

import random
from dataclasses import dataclass
from itertools import pairwise
from statistics import median

import pytest

from runner.engine.admission import Admission, Load
from runner.engine.cache.tables import BlockTables
from runner.engine.cost import Meter, StepCost, Work
from runner.engine.layout import CacheLayout
from runner.engine.pacing import Pacer
from runner.engine.scheduler import Scheduler
from runner.engine.sequence import Sequence

METER = Meter()
MACHINE = Work(steps=8e-3, outputs=4e-4, tokens=1.2e-3, context=1.5e-6, pairs=5e-7)


def true_seconds(work):
    return sum(rate * amount for rate, amount in zip(MACHINE, work, strict=True))


@dataclass
class Client:
    goal: int
    arrived: float
    times: list

    @property
    def speed(self):
        return (len(self.times) - 1) / (self.times[-1] - self.times[0])


class Simulation:
    def __init__(self, promise, cache_tokens=200_000, seats=128, hidden_lengths=False):
        self.hidden_lengths = hidden_lengths  # clients send no max_tokens
        self.cost, self.now, self.slowdown = StepCost(), 0.0, 1.0
        pacer = Pacer(self.cost, METER, 256, promise)
        layout = CacheLayout(cache_tokens // 16, 16)
        self.scheduler = Scheduler(BlockTables(layout), pacer, max_sequences=seats)
        self.admission = Admission(pacer, max_sequences=seats, layout=layout)
        self.random = random.Random(0)
        self.clients, self.done = {}, []
        for prompt, count in ((2, 1), (32, 4), (16, 16), (768, 1), (128, 8)):
            for _ in range(count):
                self.start(prompt, 3)
            self.drain()
        self.done.clear()

    def loads(self):
        return [
            self.load(len(each.tokens), 0 if client.times else each.pending, client.goal, len(client.times))
            for each, client in self.clients.items()
        ]

    def load(self, length, unread, goal, written=0):
        if self.hidden_lengths:
            return Load(length, unread, 30_000 - length, 0, written)
        return Load(length, unread, goal - written, goal - written, written)

    def offer(self, prompt, new):
        admitted = self.admission.admits(self.loads(), [self.load(prompt, prompt, new)])
        return self.start(prompt, new) if admitted else None

    def start(self, prompt, new):
        sequence = Sequence([self.random.randrange(10**6)] * prompt)
        self.clients[sequence] = Client(new, self.now, [])
        self.scheduler.add(sequence)
        return self.clients[sequence]

    def step(self):
        spans = self.scheduler.plan().spans
        work = METER.step(spans)
        seconds = true_seconds(work) * self.slowdown * self.random.uniform(0.9, 1.1)
        self.now += seconds
        self.cost.observe(work, seconds)
        sequences = {sequence.key: sequence for sequence in self.clients}
        for span in spans:
            sequence = sequences[span.key]
            self.scheduler.advance(sequence, span)
            self.scheduler.extend(sequence, [0] * span.outputs)
            client = self.clients[sequence]
            client.times += [self.now] * span.outputs
            if len(client.times) == client.goal:
                self.scheduler.remove(sequence)
                self.admission.observe(client.goal, cut_short=not (self.hidden_lengths and client.goal > 3))
                self.done.append(self.clients.pop(sequence))

    def drain(self):
        while self.clients:
            self.step()

    def flood(self, seconds, rate, prompts=(32, 64, 128, 1000), new=(48, 144)):
        """Poisson arrivals; returns how many were refused."""
        end, arrival, refused = self.now + seconds, self.now, 0
        while (arrival := arrival + self.random.expovariate(rate)) < end:
            while self.clients and self.now < arrival:
                self.step()
            self.now = max(self.now, arrival)
            refused += not self.offer(self.random.choice(prompts), self.random.randint(*new))
        self.drain()
        return refused


def test_the_cost_of_unseen_steps_is_learnt():
    simulation = Simulation(promise=10)
    simulation.flood(30, rate=5)
    for work in (METER.decode(1, 100), METER.decode(48, 30_000), METER.chunk(3000, 200)):
        assert simulation.cost.seconds(work) == pytest.approx(true_seconds(work), rel=0.15)


def test_long_decoding_does_not_erase_the_cost_of_prompts():
    simulation = Simulation(promise=10)
    simulation.start(8, 3000)
    simulation.drain()
    assert simulation.cost.seconds(METER.chunk(0, 200)) == pytest.approx(
        true_seconds(METER.chunk(0, 200)), 0.15
    )


@pytest.mark.parametrize("promise", [8, 25])
def test_under_overload_every_admitted_stream_keeps_the_promise_and_the_machine_stays_busy(promise):
    simulation = Simulation(promise)
    began = simulation.now
    assert simulation.flood(60, rate=6) > 100
    assert min(client.speed for client in simulation.done) >= promise
    assert max(client.times[0] - client.arrived for client in simulation.done) < 12
    tokens_per_second = sum(client.goal for client in simulation.done) / (simulation.now - began)
    assert tokens_per_second > 90


def test_growing_contexts_are_allowed_for():
    def admitted(new):
        simulation = Simulation(promise=20)
        simulation.flood(20, rate=5)
        simulation.done.clear()
        for _ in range(40):
            simulation.offer(8, new)
            simulation.step()
        simulation.drain()
        assert min(client.speed for client in simulation.done) >= 20
        return len(simulation.done)

    assert 1 < admitted(2000) < admitted(100)


def test_a_machine_that_slows_down_admits_fewer():
    simulation = Simulation(promise=15)
    simulation.slowdown = 2
    simulation.flood(15, rate=6)
    simulation.done.clear()
    simulation.flood(30, rate=6)
    assert min(client.speed for client in simulation.done) >= 0.9 * 15


def test_an_idle_worker_admits_a_request_that_it_cannot_serve_fast_enough():
    simulation = Simulation(promise=10_000)
    assert simulation.offer(100, 100)
    assert not simulation.offer(1, 1)


def test_nothing_is_admitted_that_would_lead_to_a_preemption():
    simulation = Simulation(promise=1, cache_tokens=2048)
    before = simulation.scheduler.preemptions
    assert simulation.flood(20, rate=10, prompts=(100,), new=(300, 400))
    assert simulation.scheduler.preemptions == before


def test_retry_after_is_when_the_first_stream_ends():
    simulation = Simulation(promise=10)
    first = simulation.start(50, 200)
    simulation.start(50, 900)
    for _ in range(5):
        simulation.step()
    expected = simulation.now + simulation.admission.retry_after(simulation.loads())
    simulation.drain()
    assert first.times[-1] - first.arrived == pytest.approx(expected - first.arrived, rel=0.2)


def test_without_a_promise_a_long_prompt_stretches_other_streams_gaps_less_than_four_times():
    simulation = Simulation(promise=None)
    streams = [simulation.start(100, 600) for _ in range(4)]
    for _ in range(100):
        simulation.step()
    simulation.start(4000, 1)
    simulation.drain()
    times = streams[-1].times
    gaps = [later - earlier for earlier, later in pairwise(times)]
    assert max(gaps[100:]) < 4 * median(gaps[20:80])


def served_a_second(simulation, seconds, **traffic):
    simulation.done.clear()
    began = simulation.now
    simulation.flood(seconds, **traffic)
    return sum(client.goal for client in simulation.done) / (simulation.now - began)


def test_clients_that_send_no_max_tokens_fill_the_worker_and_keep_the_promise():
    stated, hidden = Simulation(promise=15), Simulation(promise=15, hidden_lengths=True)
    assert served_a_second(hidden, 120, rate=6) > 0.9 * served_a_second(stated, 120, rate=6)
    assert min(client.speed for client in hidden.done) >= 15


def test_when_replies_turn_ten_times_as_long_those_admitted_keep_their_speed():
    simulation = Simulation(promise=15, hidden_lengths=True)
    simulation.flood(60, rate=6)
    assert served_a_second(simulation, 200, rate=6, new=(480, 1440)) > 90
    assert min(client.speed for client in simulation.done) >= 0.9 * 15


def test_retry_after_goes_by_recent_replies_and_is_never_over_30_seconds():
    simulation = Simulation(promise=15, hidden_lengths=True)
    simulation.flood(60, rate=6)
    assert simulation.admission.retry_after([simulation.load(50, 0, None)]) < 2
    assert simulation.admission.retry_after([Load(50, 0, 30_000, 30_000)]) == 30
