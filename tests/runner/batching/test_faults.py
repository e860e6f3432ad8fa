"""Injected faults: one request's stays its own, and the engine's reaches everyone."""

import threading
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from runner import EngineError, GenerationError, LLMPipeline, Reply, SamplingParams
from runner.model.interface import StepOutput
from runner.sampling.grammar_state import GrammarState
from runner.sampling.state import SamplingState
from runner.text.reply.parser import ReplyParser
from tests.oracle import engine_held, engine_of, greedy, runtime_of, settled_stats, tiny_prompt

VICTIM = tiny_prompt(21, "victim")
OTHERS = [tiny_prompt(length) for length in (3, 40, 90)]


def wrap_forward(monkeypatch, llm, wrapper):
    executor = runtime_of(llm).model.executor
    forward = executor.forward
    monkeypatch.setattr(executor, "forward", lambda plan, drawn: wrapper(forward, plan))


def is_victim(span):
    """No other request's sequence is ever as long as the victim's."""
    return len(VICTIM) <= span.length <= len(VICTIM) + 12


@pytest.fixture
def only_the_victim_fails(tiny_llm, monkeypatch):
    """Takes what others get while all is well; the function returned checks that they still get it."""
    expected = [reply.choices for reply in tiny_llm.generate_batch(OTHERS, greedy(12, n=2))]

    def check(message, **settings):
        with engine_held(tiny_llm):
            streams = [tiny_llm.stream(prompt, greedy(12, n=2), cache_prompt=False) for prompt in OTHERS]
            victim = tiny_llm.stream(VICTIM, greedy(12, n=2, **settings), cache_prompt=False)
        with pytest.raises(GenerationError, match=message) as failure:
            list(victim)
        assert "secret" not in str(failure.value)
        assert [Reply.from_chunks(stream).choices for stream in streams] == expected
        assert (tiny_llm.failure, settled_stats(tiny_llm).blocks_used) == (None, 0)
        monkeypatch.undo()
        assert tiny_llm.generate(VICTIM, greedy(2)).finish_reason == "length"

    return check


def test_a_step_that_runs_out_of_memory_is_retried_smaller(tiny_llm, monkeypatch):
    def forward_with_little_memory(forward, plan):
        logits = forward(plan)  # the cache has been written by the time that memory runs out
        if sum(span.width for span in plan.spans) > 4:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return logits

    params = greedy(12, n=2, prompt_logprobs=0)
    expected = tiny_llm.generate_batch(OTHERS, params)
    wrap_forward(monkeypatch, tiny_llm, forward_with_little_memory)
    for reply, alone in zip(tiny_llm.generate_batch(OTHERS, params), expected, strict=True):
        assert reply.choices == alone.choices
        scores = [[entry.logprob for entry in each.prompt_logprobs] for each in (reply, alone)]
        assert scores[0] == pytest.approx(scores[1], abs=1e-3)


@pytest.mark.parametrize(
    ("error", "message"),
    [
        (torch.OutOfMemoryError("CUDA out of memory"), "out of memory"),
        (RuntimeError("DefaultCPUAllocator: can't allocate memory"), "out of memory"),
        (IndexError("/secret/path"), "model failed"),
    ],
)
def test_only_what_cannot_run_fails(tiny_llm, monkeypatch, only_the_victim_fails, error, message):
    def choke(forward, plan):
        if any(is_victim(span) and span.end > 24 for span in plan.spans):
            raise error
        return forward(plan)

    wrap_forward(monkeypatch, tiny_llm, choke)
    only_the_victim_fails(message)


@pytest.mark.parametrize("settings", [{}, {"prompt_logprobs": 1}])
def test_nan_logits_fail_their_row_alone(tiny_llm, monkeypatch, only_the_victim_fails, settings):
    def poison(forward, plan):
        logits = forward(plan).logits.clone()
        logits[[is_victim(span) for span in plan.spans for _ in range(span.outputs)]] = torch.nan
        return StepOutput(logits)

    wrap_forward(monkeypatch, tiny_llm, poison)
    only_the_victim_fails("NaN", **settings)


def test_running_out_of_memory_while_scoring_a_prompt_fails_that_request_alone(
    monkeypatch, only_the_victim_fails
):
    def no_memory(*_):
        raise torch.OutOfMemoryError("CUDA out of memory")

    monkeypatch.setattr("runner.batching.prompts.prompt_logprob_table", no_memory)
    only_the_victim_fails("OutOfMemoryError", prompt_logprobs=1)


def test_a_fault_in_one_sampler_fails_that_request_alone(monkeypatch, only_the_victim_fails, caplog):
    advance = SamplingState.advance

    def faulty(state, token, mu):
        if state.params.min_tokens and state.generated == 3:
            raise KeyError("sec" + "ret")
        advance(state, token, mu)

    monkeypatch.setattr(SamplingState, "advance", faulty)
    only_the_victim_fails("KeyError", min_tokens=5)
    assert "secret" not in caplog.text


def test_a_fault_in_one_parser_fails_that_request_alone(monkeypatch, only_the_victim_fails):
    feed = ReplyParser.feed

    def faulty(parser, text, *, may_stop, last):
        if not may_stop:
            raise ValueError("secret")
        return feed(parser, text, may_stop=may_stop, last=last)

    monkeypatch.setattr(ReplyParser, "feed", faulty)
    only_the_victim_fails("ValueError", min_tokens=5)


def test_a_fault_in_one_grammar_fails_that_request_alone(monkeypatch, only_the_victim_fails):
    advance = GrammarState.advance
    monkeypatch.setattr(GrammarState, "advance", lambda state, _: advance(state, 3))  # which it forbids
    only_the_victim_fails("grammar", regex="[a-z]{50}")


@pytest.mark.parametrize("fault", ["device", "thread", "hang"])
def test_a_dead_engine_tells_everyone_who_waits(tiny_model, monkeypatch, fault):
    entered, strike, over = threading.Event(), threading.Event(), threading.Event()

    def fail(forward, plan):
        entered.set()
        strike.wait()
        if fault == "hang":
            over.wait()
        raise RuntimeError("CUDA error: /secret/path") if fault == "device" else SystemExit

    with LLMPipeline(tiny_model, max_num_seqs=2) as llm, ThreadPoolExecutor(2) as pool:
        context = llm.context()
        wrap_forward(monkeypatch, llm, fail)
        streams = [llm.stream("a") for _ in range(4)]
        waiting = [pool.submit(context.eval, "a"), pool.submit(llm.slot().erase)]
        entered.wait()
        if fault == "hang":
            monkeypatch.setattr(engine_of(llm).loop, "_step_timeout", 0.01)
        strike.set()
        for wait in (*(stream.__next__ for stream in streams), waiting[0].result, lambda: llm.generate("a")):
            with pytest.raises(EngineError, match="engine has stopped"):
                wait()
        assert isinstance(waiting[1].exception(), EngineError | None)  # it may have run before the step
        assert "secret" not in llm.failure
        over.set()
        with LLMPipeline(tiny_model, max_num_seqs=2) as fresh:
            assert fresh.generate("a", greedy(2)).finish_reason == "length"


def test_a_block_copy_that_fails_is_made_up_for_by_computing(tiny_llm, monkeypatch):
    def no_memory(copies):
        raise torch.OutOfMemoryError("CUDA out of memory")

    params = SamplingParams(max_tokens=12, n=3, seed=1, ignore_eos=True)
    expected = tiny_llm.generate(VICTIM, params).choices
    monkeypatch.setattr(runtime_of(tiny_llm).model.executor, "copy_blocks", no_memory)
    assert tiny_llm.generate(VICTIM, params).choices == expected


def test_a_sequence_whose_mask_is_late_sits_out_while_others_go_on(tiny_llm, monkeypatch):
    params = SamplingParams(max_tokens=12, n=2, seed=1, regex="[a-z]{50}")
    expected, entered, go_on = tiny_llm.generate("a", params), threading.Event(), threading.Event()
    next_mask = GrammarState.next_mask

    def stuck(state):
        if state._length == 3:
            entered.set()
            go_on.wait()
        return next_mask(state)

    monkeypatch.setattr(GrammarState, "next_mask", stuck)
    slow = tiny_llm.stream("a", params)
    entered.wait()
    assert tiny_llm.generate("b", greedy(200)).finish_reason == "length"
    assert slow.usage.completion_tokens <= 2 * 4
    go_on.set()
    assert Reply.from_chunks(slow).choices == expected.choices
