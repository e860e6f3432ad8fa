import random

import pytest

from runner.engine.cost import StepCost, Work
from runner.engine.pacing import Pacer
from runner.engine.plan import Span
from runner.model.graphs.buckets import Buckets, GraphLimits, GraphMeter

CONTEXT = 9000


def spans(*parts):
    return [Span(0, start, (0,) * width, (), 1, CONTEXT) for start, width in parts]


def meter(*limits, sequences=64):
    return GraphMeter(Buckets(GraphLimits(*limits), sequences, CONTEXT))


@pytest.mark.parametrize(
    ("parts", "tokens", "eager"),
    [
        ([(50, 1)] * 5, 8, 0),
        ([(50, 1)] * 8 + [(0, 100)], 128, 0),
        ([(50, 5)], 8, 0),
        ([(0, 1024)], 1024, 0),
        ([(0, 1025)], 1025, 1),
        ([(8000, 500)], 512, 0),
        ([(8000, 600)], 600, 1),
    ],
)
def test_a_step_costs_its_padding_or_else_its_launch(parts, tokens, eager):
    work = meter(1024, 512, 2_000_000).step(spans(*parts))
    assert (work.tokens, work.eager) == (tokens, eager)


@pytest.mark.parametrize("limits", [(1024, 512, 2_000_000), (0,)])
def test_the_forecast_of_streams_and_a_chunk_is_the_steps_own_work(limits):
    own, draw = meter(*limits), random.Random(0)
    for _ in range(200):
        streams, start, width = draw.randint(1, 63), draw.randrange(7000), draw.randint(2, 1500)
        parts = own.decode(streams, 51 * streams), own.prefill_overhead, own.chunk(start, width, 1, streams)
        forecast = Work(*map(sum, zip(*parts, strict=True)))
        work = own.step(spans(*[(50, 1)] * streams, (start, width)))
        assert forecast._replace(tokens=0) == work._replace(tokens=0)
        assert forecast.tokens == work.tokens or (work.eager and 0 <= forecast.tokens - work.tokens < 8)


@pytest.mark.parametrize("most_tokens", [0, 512, 2048])
@pytest.mark.parametrize(("noise", "most_steps"), [(0, 3), (0.2, 10), (0.5, 32)])
def test_a_prompt_beside_a_stream_is_read_in_few_steps(most_tokens, noise, most_steps):
    """On a pretend clock: a replay takes 7 ms, a launch from Python 44 ms, and a token 25 µs."""

    def run(*parts):
        work = own.step(spans(*parts))
        seconds = max(0.044 * work.eager, 0.007 + 25e-6 * work.tokens)
        pacer.cost.observe(work, seconds * draw.lognormvariate(0, noise))

    for seed in range(30):
        own, draw = meter(most_tokens), random.Random(seed)
        pacer, done, chunks = Pacer(StepCost(), own, 2048), 0, []
        for length in (2, 32, 4, 16):
            run((0, length))
            for position in range(length, length + 10):
                run((position, 1))
        while done < 4000:
            chunks.append(pacer.budget(1, 100).take(done, 4000 - done))
            run((100, 1), (done, chunks[-1]))
            done += chunks[-1]
        assert len(chunks) <= most_steps, chunks
