"""The engine's step: schedule, launch, collect, draw."""

import time
from collections import Counter
from typing import Any

import torch
from torch import Tensor

from runner.batching.choice import RunningChoice
from runner.batching.drawing import Launched, Turn
from runner.batching.evaluation import Evaluation
from runner.batching.faults import Part, copied, forward_in_parts, request_failure
from runner.batching.masks import Masks
from runner.batching.tasks import Tasks
from runner.engine.cost import StepCost
from runner.engine.plan import Span
from runner.engine.scheduler import Scheduler
from runner.errors import EngineError, GenerationError
from runner.kernels.transfer import Mark
from runner.model.interface import Executor
from runner.sampling.sampler import Outcome

_LEAST_PATIENCE = 0.002  # seconds to wait for masks or contexts; otherwise half of the last step


class Batcher:
    """Runs on the engine's thread. On a device, one step is always queued behind the one that is running."""

    def __init__(
        self, executor: Executor, scheduler: Scheduler, tasks: Tasks, masks: Masks, cost: StepCost
    ) -> None:
        self.counts: Counter[str] = Counter()
        self.batch_size = 0
        self._executor = executor
        self._scheduler = scheduler
        self._tasks = tasks
        self._masks = masks
        self._cost = cost
        self._in_flight = Launched()
        self._late: dict[RunningChoice, Turn] = {}  # these sit out until their masks are ready
        self._device: torch.device | None = None  # where logits arrive
        self._latest: Mark | None = None  # the end of the last step, unless the engine has rested since
        self._patience = _LEAST_PATIENCE
        self._expected, self._expected_by = 0, 0.0

    def step(self) -> bool:
        """Launch the next forward pass, deliver the last step's tokens while it runs, then queue its draws.

        The draws come last so that penalties, grammars and mirostat see every token before theirs.
        Returns False if there was nothing to do.
        """
        was_busy = self._in_flight.ended is not None
        launched, parts = self._launch()
        self._collect()
        self._in_flight = self._draw(launched, parts)
        if not self._run_ahead():
            self._collect()
        return was_busy or bool(parts or launched.turns)

    def patience(self) -> float:
        """Threads that each drive a context come back one by one; wait briefly, so that they share a step."""
        tasks = self._tasks.by_key
        if 0 < len(tasks) < self._expected and all(isinstance(task, Evaluation) for task in tasks.values()):
            return max(0.0, self._expected_by - time.monotonic())
        return 0.0

    def abort(self, error: EngineError) -> None:
        self._tasks.abort(error)

    def _launch(self) -> tuple[Launched, list[Part]]:
        while not copied(self._executor, (plan := self._scheduler.plan()).copies):
            self._scheduler.lose({target for _, target in plan.copies})
        if not plan.spans or self._scheduler.ran_proposer:
            self._latest = None  # the time since then is not this step's
        if not plan.spans:
            return Launched(), []
        self._expected, self.batch_size = len(self._tasks.by_key), len(plan.spans)
        self.counts["steps"] += 1
        launched = Launched(began=self._latest or self._mark(), at=time.monotonic())
        parts = forward_in_parts(self._executor, plan.spans, self._in_flight.ids)
        if parts[0].spans is plan.spans and isinstance(parts[0].outcome, Tensor):  # not retried
            launched.work = self._executor.meter.step(plan.spans)
        return launched, parts

    def _draw(self, launched: Launched, parts: list[Part]) -> Launched:
        turns, self._late = self._late, {}
        for part in parts:
            turns.update((turn.choice, turn) for turn in self._advance(part, launched))
        live = [choice for choice in turns if not choice.retired]
        self._masks.wait(live, self._patience)
        ready = []
        for choice in live:
            if not choice.limit:
                launched.declined.append(choice)
            elif choice.state.lacks_mask:
                self._late[choice] = turns[choice].alone()
            else:
                ready.append(turns[choice])
        launched.draw(ready)
        launched.ended = self._mark() if parts or ready else None
        self._latest = launched.ended if parts else None
        return launched

    def _advance(self, part: Part, launched: Launched) -> list[Turn]:
        """Tell the scheduler what was launched, and return the turns that it gives logits to."""
        logits, turns, end = part.outcome, list[Turn](), 0
        if isinstance(logits, Tensor):
            self._device = logits.device
        for span in part.spans:
            end += span.outputs
            if (task := self._tasks.by_key.get(span.key)) is None:
                continue  # it ended in the step before, so this token is discarded
            if isinstance(logits, GenerationError):
                self._tasks.fail(task, logits)
            elif isinstance(task, Evaluation):
                self._evaluate(task, span, logits, end)
            elif self._read_prompt(task, span, logits, end, launched):
                self._scheduler.advance(task.sequence, span)
                if span.stop == span.length:
                    choices = (task, *self._tasks.fork(task.job)) if task.job.unforked else (task,)
                    turns += [Turn(each, logits, end - 1 - len(span.drafts), span.drafts) for each in choices]
        return turns

    def _evaluate(self, evaluation: Evaluation[Any], span: Span, logits: Tensor, end: int) -> None:
        self._scheduler.advance(evaluation.sequence, span)
        if span.stop == span.length:
            self._tasks.drop(evaluation)
            evaluation.complete(logits[end - 1])

    def _read_prompt(
        self, choice: RunningChoice, span: Span, logits: Tensor, end: int, launched: Launched
    ) -> bool:
        """Count a prompt at its first chunk, and score it if that is asked. False if that fails."""
        job = choice.job
        if job.queue_seconds is None:
            job.queue_seconds = max(0.0, launched.at - job.submitted_at)
            job.cached_tokens = choice.sequence.cached_tokens or 0
            self.counts.update(prompt_tokens=span.length, cached_tokens=job.cached_tokens)
            if choice.state.lacks_mask:
                job.delivery.wake()
        if choice.sequence.score_from is not None and span.outputs:
            try:
                job.delivery.scores.queue(logits[end - span.outputs : end], span.stop)
            except Exception as error:
                self._tasks.fail(choice, request_failure(error))
        return not choice.retired

    def _mark(self) -> Mark | None:
        return None if self._device is None else Mark(self._device)

    def _run_ahead(self) -> bool:
        """Let the next step be planned before this one's tokens are known, if it can take them unseen."""
        launched, on_card = self._in_flight, self._device and self._device.type == "cuda"
        if not on_card or self._scheduler.ran_proposer or (launched.turns and launched.ids is None):
            return False
        for index, (choice, *_) in enumerate(launched.turns):
            if choice.drawn + 1 < choice.limit:
                self._tasks.extend(choice, [~index])
        return True

    def _collect(self) -> None:
        launched, self._in_flight = self._in_flight, Launched()
        for turn, outcomes in launched.collect():
            self._record(turn, outcomes)
        for choice in launched.declined:
            self._tasks.retire(choice)
            choice.job.delivery.put(choice, None)
        if launched.work and launched.began and launched.ended:
            seconds = launched.ended.seconds_since(launched.began)
            self._cost.observe(launched.work, seconds)
            self._patience = max(_LEAST_PATIENCE, seconds / 2)
            self._expected_by = time.monotonic() + self._patience
        if not self._tasks.by_key:
            self._latest = None

    def _record(self, turn: Turn, outcomes: list[Outcome]) -> None:
        choice, draws, goes_on, failure = turn.choice, [], True, None
        if choice.retired:
            return
        try:
            for outcome in outcomes:
                if isinstance(outcome, Exception):
                    raise outcome
                goes_on = choice.commit(outcome)
                draws.append(outcome)
                if not goes_on:
                    break
        except Exception as error:
            failure = request_failure(error)
        if draws:
            self._tasks.extend(choice, [draw.token for draw in draws], len(turn.drafts))
        if turn.drafts:
            self.counts.update(guessed_tokens=len(turn.drafts), accepted_guesses=len(draws[1:]))
        if not goes_on:
            self._tasks.retire(choice)  # first, so that a reader who sees the end finds the blocks free
        for draw in draws:
            choice.job.delivery.put(choice, draw)
        if failure is not None:
            self._tasks.fail(choice, failure)
