"""The engine's step: schedule, run the model, sample, record."""

import time
from collections import Counter

from runner.batching.faults import Part, forward_in_parts, request_failure, try_copy_blocks
from runner.batching.images import TowerFeatures
from runner.batching.launched import LaunchedStep, NextLogits
from runner.batching.masks import receive_masks
from runner.batching.messages import Token
from runner.batching.outbox import Outbox
from runner.batching.prompts import Prompts
from runner.batching.requests import Requests
from runner.batching.running import RunningChoice
from runner.batching.timer import StepTimer
from runner.engine.cost import StepCost
from runner.engine.plan import Plan, Span
from runner.engine.scheduler import Scheduler
from runner.errors import EngineError, GenerationError
from runner.model.interface import Executor, StepOutput
from runner.sampling.sampler import Outcome


class Batcher:
    """Runs on the engine's thread. On a GPU, one step is always queued behind the one that is running."""

    def __init__(
        self,
        executor: Executor,
        scheduler: Scheduler,
        requests: Requests,
        outbox: Outbox,
        cost: StepCost,
        images: TowerFeatures | None = None,
    ) -> None:
        self.counts: Counter[str] = Counter()
        self.batch_size = 0
        self._executor = executor
        self._scheduler = scheduler
        self._requests = requests
        self._outbox = outbox
        self._images = images
        self._prompts = Prompts(executor, scheduler, requests, self.counts)
        self._timer = StepTimer(cost)
        self._in_flight: LaunchedStep | None = None
        self._awaiting_masks: list[NextLogits] = []  # These sit out until their grammars have answered.
        self._sequences_last_step = 0

    def step(self) -> bool:
        """Launch a forward pass, record the last step's tokens while it runs, then queue its draws.

        The draws come last so that penalties, grammars and mirostat see every token before theirs.
        Returns False if there was nothing to do.
        """
        was_busy = self._in_flight is not None
        plan = self._schedule()
        step, parts = self._forward(plan)
        self._collect()
        self._sample(step, self._advance(step, parts))
        if not plan.spans and not step.sampled:
            self._outbox.flush_all()
            return was_busy
        self._timer.end(step)
        self._in_flight = step
        if self._can_run_ahead(step):
            self._add_placeholders(step)
        else:
            self._collect()
        return True

    def patience(self) -> float:
        """Threads that each drive a context come back one by one; wait briefly, so that they share a step."""
        prompts = self._requests.prompts
        if self._requests.choices or not 0 < len(prompts) < self._sequences_last_step:
            return 0.0
        if not all(request.spec.is_context_call for request in prompts.values()):
            return 0.0
        return max(0.0, self._timer.patient_until - time.monotonic())

    def abort(self, error: EngineError) -> None:
        self._requests.abort(error)

    def _schedule(self) -> Plan:
        for key, error in self._images.failures() if self._images else ():
            self._fail(key, request_failure(error, "reading an image"))
        plan = self._scheduler.plan()
        while not try_copy_blocks(self._executor, plan.copies):
            self._scheduler.lose({target for _, target in plan.copies})
            plan = self._scheduler.plan()
        return plan

    def _forward(self, plan: Plan) -> tuple[LaunchedStep, list[Part]]:
        step = LaunchedStep(at=time.monotonic())
        if not plan.spans or self._scheduler.ran_proposer:
            self._timer.pause()
        if not plan.spans:
            return step, []
        self.counts["steps"] += 1
        self.batch_size = len(plan.spans)
        self._sequences_last_step = self._requests.sequence_count
        self._timer.begin(step)
        drawn_ids = None if self._in_flight is None else self._in_flight.ids
        parts = forward_in_parts(self._executor, plan.spans, drawn_ids)
        if parts[0].is_whole(plan.spans):
            step.work = self._executor.meter.step(plan.spans)
        return step, parts

    def _advance(self, step: LaunchedStep, parts: list[Part]) -> list[NextLogits]:
        """Tell the scheduler what was launched, and return the logits that choices can draw from."""
        rows = []
        for spans, output in parts:
            if isinstance(output, GenerationError):
                self._fail(spans[0].key, output)
                continue
            self._timer.device = output.logits.device
            end = 0
            for span in spans:
                end += span.outputs
                for choice in self._advance_span(step, span, output, end):
                    rows.append(NextLogits(choice, output.logits, end - 1 - len(span.drafts), span.drafts))
        return rows

    def _advance_span(
        self, step: LaunchedStep, span: Span, output: StepOutput, end: int
    ) -> list[RunningChoice]:
        """The span's rows of `output` stop at `end`. Returns the choices whose next token they give."""
        choice = self._requests.choices.get(span.key)
        if choice is not None:
            self._scheduler.advance(choice.sequence, span)
            return [choice] if span.stop == span.length else []  # A preempted one is read again in chunks.
        request = self._requests.prompts.get(span.key)
        if request is not None:
            return self._prompts.advance(request, span, output.rows(end - span.outputs, end), step)
        return []  # It ended in the step before, so this token is discarded.

    def _fail(self, key: int, error: GenerationError) -> None:
        if key in self._requests.choices:
            self._requests.fail_choice(self._requests.choices[key], error)
        elif key in self._requests.prompts:
            self._requests.fail_prompt(self._requests.prompts[key], error)

    def _sample(self, step: LaunchedStep, rows: list[NextLogits]) -> None:
        rows = [row for row in self._awaiting_masks + rows if not row.choice.retired]
        lacking = [row.choice for row in rows if row.choice.state.lacks_mask]
        receive_masks(lacking, self._timer.patience)
        self._awaiting_masks = [row.copied() for row in rows if row.choice.state.lacks_mask]
        step.sample([row for row in rows if not row.choice.state.lacks_mask])

    def _can_run_ahead(self, step: LaunchedStep) -> bool:
        """Whether the next step can be planned before the host has seen this one's tokens."""
        device = self._timer.device
        if device is None or device.type != "cuda" or self._scheduler.ran_proposer:
            return False
        if self._executor.meter.waits_for_host:
            return False  # The next launch would hold this step's tokens back until it had nearly ended.
        return step.ids is not None or not step.sampled

    def _add_placeholders(self, step: LaunchedStep) -> None:
        """The device replaces the placeholder `~i` with the i-th id that it draws."""
        for index, row in enumerate(step.sampled):
            if row.choice.drawn + 1 < row.choice.generation.limit:
                self._requests.extend(row.choice, [~index])

    def _collect(self) -> None:
        """Wait for the step in flight, and send its results to their requests."""
        step, self._in_flight = self._in_flight, None
        if step is None:
            return
        outcomes = step.wait()
        for request, message in step.prompt_messages:
            self._outbox.post(request, message, urgent=True)
        for row, draws in zip(step.sampled, outcomes, strict=True):
            if not row.choice.retired:
                self._record(row.choice, draws, len(row.drafts))
        self._timer.observe(step)
        if not self._requests.sequence_count:
            self._timer.pause()
        self._outbox.flush_due()

    def _record(self, choice: RunningChoice, outcomes: list[Outcome], drafted: int) -> None:
        """Commit a choice's tokens: one, and one more for each draft token that was accepted."""
        tokens: list[Token] = []
        ending = failure = None
        try:
            for draw in outcomes:
                if isinstance(draw, Exception):
                    raise draw
                ending = choice.commit(draw)
                tokens.append(Token(choice.number, draw, ending))
                if ending is not None:
                    break
        except Exception as error:
            failure = request_failure(error, "choosing a token")
        if drafted:
            self.counts.update(guessed_tokens=drafted, accepted_guesses=len(tokens[1:]))
        if tokens:
            self._requests.extend(choice, [token.draw.token for token in tokens], drafted)
        if ending is not None:
            self._requests.retire(choice)  # first, so that a reader who sees the end finds the blocks free
        for token in tokens:
            self._outbox.post(choice.request, token, urgent=ending is not None)
        if failure is not None:
            self._requests.fail_choice(choice, failure)
