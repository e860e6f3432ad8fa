"""Requests share steps, take turns, and end cleanly however they end."""

import threading

import pytest
from numpy.testing import assert_allclose

from runner import EngineError, GenerationError, LLMPipeline
from runner.engine.plan import Span
from runner.model.encoder.executor import sort_into_batches
from tests.e2e.worker import wait_until
from tests.oracle import engine_held, runtime_of
from tests.retrieval import TEXTS

MANY = [f"text number {number}" for number in range(2048)]


@pytest.fixture
def steps(embedder, monkeypatch):
    """The lengths of the texts in each step. A step runs only when the test releases `turns`."""
    executor, seen, turns = runtime_of(embedder).model.executor, [], threading.Semaphore(0)
    forward = executor.forward

    def watched(plan, drawn=None):
        seen.append([span.width for span in plan.spans])
        turns.acquire()
        return forward(plan, drawn)

    monkeypatch.setattr(executor, "forward", watched)
    yield seen, turns
    turns.release(10_000)
    wait_until(lambda: not runtime_of(embedder).engine.active_requests, "nothing is held")


def lengths_in_engine(llm):
    return [len(request.spec.prompt) for request in list(runtime_of(llm).engine._requests.active.values())]


def submit(llm, texts):
    return llm.submit_pooling(llm.prepare_embed(texts))


def test_texts_of_separate_requests_share_a_step(embedder):
    before = embedder.stats().steps
    with engine_held(embedder):
        futures = [submit(embedder, text) for text in TEXTS]
        wait_until(lambda: runtime_of(embedder).engine.active_requests == len(TEXTS), "all have arrived")
    together = [future.result().values[0] for future in futures]
    assert embedder.stats().steps == before + 1
    assert_allclose(together, [embedder.embed(text) for text in TEXTS], atol=1e-5)


def test_a_step_is_sorted_into_batches_with_little_padding():
    spans = [Span.of(key, [0] * length, 0, length, (), 1) for key, length in enumerate((5, 90, 7, 88, 6, 40))]
    batches = sort_into_batches(spans, most_padding=8)
    assert [[span.width for span in batch] for batch in batches] == [[90, 88], [40], [7, 6, 5]]


@pytest.mark.parametrize("length", [1, 90])
def test_a_small_request_waits_only_a_few_steps_behind_large_ones(embedder, steps, length):
    seen, turns = steps
    large = [submit(embedder, MANY) for _ in range(8)]
    small = submit(embedder, "a" * length)
    wait_until(lambda: length + 2 in lengths_in_engine(embedder), "the small one has arrived")
    # The large ones need over 500 steps. Their first shares fill 9, and the oldest text has every other step.
    turns.release(20)
    try:
        small.result(timeout=60)
    finally:
        cancelled = [future.cancel() for future in large]
    assert all(cancelled)
    assert max(map(sum, seen)) <= embedder.info.max_num_batched_tokens


def test_a_large_request_keeps_its_order(embedder):
    assert_allclose(embedder.embed(MANY[::-1])[[0, 2047]], embedder.embed([MANY[2047], MANY[0]]), atol=1e-5)


def test_a_cancelled_request_takes_no_more_steps(embedder, steps):
    seen, turns = steps
    future = submit(embedder, MANY)
    wait_until(lambda: seen, "a step has begun")
    assert future.cancel()
    turns.release(10_000)
    embedder.embed("a")
    assert seen[1:] == [[3]]


def test_a_text_that_fails_in_the_model_fails_only_its_own_request(embedder, monkeypatch):
    executor = runtime_of(embedder).model.executor
    forward = executor.forward

    def failing(plan, drawn=None):
        if any(span.length == 12 for span in plan.spans):
            raise MemoryError
        return forward(plan, drawn)

    monkeypatch.setattr(executor, "forward", failing)
    with engine_held(embedder):
        bad, good = submit(embedder, ["a", "0123456789"]), submit(embedder, TEXTS)
        wait_until(lambda: runtime_of(embedder).engine.active_requests == 8, "all have arrived")
    with pytest.raises(GenerationError, match="ran out of memory"):
        bad.result()
    assert len(good.result().values) == len(TEXTS)


def test_closing_a_pipeline_fails_its_own_requests(embedder, bert):
    with engine_held(embedder), LLMPipeline(bert) as other:
        closed, kept = submit(other, MANY), submit(embedder, TEXTS)
    with pytest.raises(EngineError, match="closed"):
        closed.result()
    assert len(kept.result().values) == len(TEXTS)
