"""One loaded model with its engine: what pipelines on the same model have in common."""

import random
import threading
from collections.abc import Callable, Iterable, Iterator
from dataclasses import replace
from functools import cached_property, partial
from typing import Any, TypeVar

from torch import Tensor

from runner.batching.choice import RunningChoice
from runner.batching.delivery import Reports
from runner.batching.draft_model import DraftModel
from runner.batching.evaluation import Evaluation
from runner.batching.job import Job
from runner.batching.masks import Masks
from runner.batching.step import Batcher
from runner.batching.tasks import Tasks
from runner.engine.admission import Admission, Load
from runner.engine.cache.tables import BlockTables
from runner.engine.cost import StepCost
from runner.engine.loop import EngineLoop
from runner.engine.pacing import Pacer
from runner.engine.proposers import PromptLookups, Proposer
from runner.engine.scheduler import Scheduler
from runner.engine.sequence import Sequence
from runner.errors import GenerationError, ModelLoadError, OverloadedError
from runner.model.fingerprint import fingerprint
from runner.model.interface import ServedModel
from runner.options import LoadOptions
from runner.params import SamplingParams
from runner.replies import FinishReason
from runner.request import Recipe, Request
from runner.runtime.preparer import Preparer
from runner.status import EngineStats

T = TypeVar("T")

_SHORT_REQUEST = Load(length=16, unread=16, most=16)


class Runtime:
    """Every method is safe from any thread."""

    def __init__(self, model: ServedModel, options: LoadOptions, chat_template: str | None = None) -> None:
        info, executor = model.info, model.executor
        cost = StepCost()
        pacer = Pacer(cost, executor.meter, info.max_num_batched_tokens, options.min_tokens_per_second)
        tables = BlockTables(model.layout, share_prefixes=info.paged)
        self.preparer = Preparer(model, options, chat_template)
        calls, reasoning = self.preparer.encoder.template.describe()
        self.model = replace(model, info=replace(info, tool_call_format=calls, reasoning_format=reasoning))
        self.scheduler = Scheduler(
            tables,
            pacer,
            max_sequences=info.max_num_seqs,
            rope_switch=model.rope_switch,
            private=executor.private,
            proposers=self._proposers(options),
        )
        on_device = any(device.startswith("cuda") for device in info.device_map)
        self._tasks: Tasks = Tasks(self.scheduler, on_device=on_device)
        tasks = self._tasks
        masks = Masks(lambda: len(tasks.active), options.max_grammar_seconds)
        self._batcher = Batcher(executor, self.scheduler, tasks, masks, cost)
        self.loop = EngineLoop(self._batcher, options.step_timeout_seconds)
        self._reports = Reports(masks, self.loop.wake, self._count_tokens, self._finish_choice, self.cancel)
        self._promise = options.min_tokens_per_second
        self._admission = Admission(pacer, max_sequences=info.max_num_seqs, layout=model.layout)
        self._door, self._counting = threading.Lock(), threading.Lock()
        self._completion_tokens = 0
        if model.lost:
            fail = self.loop.fail
            model.lost.add_done_callback(lambda it: fail(f"the engine has stopped: {it.result()}"))
        try:
            self._warm_up()
        except BaseException:
            self.close()
            raise
        self._hf_overrides = options.hf_overrides

    @cached_property
    def fingerprint(self) -> dict[str, str]:
        return fingerprint(self.model, self._hf_overrides)

    def job(
        self,
        request: Request,
        recipe: Recipe,
        *,
        sequence: Sequence | None = None,
        max_unread: int | None = None,
    ) -> Job:
        return Job(self.model, request, recipe, self._reports, sequence=sequence, max_unread=max_unread)

    def submit(self, *jobs: Job) -> None:
        """Admit all of them, or none."""
        self.loop.check()
        with self._door:
            if self._promise is not None and not self._admission.admits(self._loads(), _loads_of(jobs)):
                message = f"the worker is too busy to give this request {self._promise:g} tokens a second"
                raise OverloadedError(message, self.retry_after())
            for job in jobs:
                self._take(job)

    def cancel(self, work: Job | Evaluation[Any]) -> None:
        self._tasks.active.discard(work)  # at once, so that the next request finds the room
        self.loop.post(partial(self._tasks.drop, work))

    def evaluate(self, sequence: Sequence, tokens: list[int], then: Callable[[Tensor], T]) -> T:
        """Extend `sequence` to `tokens` in the coming steps, and wait for `then(last logits)`."""
        self._take(evaluation := Evaluation(sequence, tokens, then))
        try:
            return evaluation.future.result()
        except BaseException:
            self.cancel(evaluation)
            raise

    def has_room(self) -> bool:
        return self._promise is None or self._admission.admits(self._loads(), [_SHORT_REQUEST])

    def retry_after(self) -> float:
        return self._admission.retry_after(self._loads())

    def stats(self) -> EngineStats:
        scheduler, pool = self.scheduler, self.scheduler.tables.pool
        return EngineStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            batch_size=self._batcher.batch_size if self._tasks.by_key else 0,
            blocks_total=pool.size,
            blocks_used=pool.size - pool.free,
            preemptions=scheduler.preemptions,
            completion_tokens=self._completion_tokens,
            **self._batcher.counts,
        )

    def close(self) -> None:
        if self.loop.close():
            for model in filter(None, (self.model.draft, self.model)):
                model.executor.close()

    def _proposers(self, options: LoadOptions) -> Iterator[Proposer]:
        if self.model.info.paged and options.speculation == "auto":
            yield PromptLookups()
        if self.model.draft:
            yield DraftModel(self.model.draft, lambda key: self._tasks.state_of(key))

    def _take(self, work: Job | Evaluation[Any]) -> None:
        # Added before the check: an engine that dies in between then fails it with all the rest.
        self._tasks.active.add(work)
        if self.loop.failure is not None:
            self._tasks.active.discard(work)
            self.loop.check()
        self.loop.post(partial(self._tasks.start, work))

    def _loads(self) -> list[Load]:
        return _loads_of(work for work in list(self._tasks.active) if isinstance(work, Job))

    def _count_tokens(self, count: int) -> None:
        with self._counting:
            self._completion_tokens += count

    def _finish_choice(self, choice: RunningChoice, reason: FinishReason) -> None:
        self._admission.observe(len(choice.draws), cut_short=reason == "length")
        if not choice.retired:  # a stop string, which the engine knows nothing of
            self.loop.post(partial(self._tasks.retire, choice))

    def _warm_up(self) -> None:
        """Run steps of several shapes, which seeds the step cost. A promise needs more of them."""
        shapes = [(2, 1), (32, 4), (4, 1)]  # (prompt tokens, choices)
        if self._promise is not None:
            shapes += [(16, 16), (768, 1), (128, 8)]
        for length, n in shapes:
            length = min(length, self.model.info.max_model_len - 1)
            prompt = random.Random(length).choices(range(self.model.token_limit), k=length)
            params = SamplingParams(max_tokens=3, n=n, seed=0, ignore_eos=True)
            request = self.preparer.prepare(prompt, params, cache_prompt=False)
            job = self.job(request, request._recipe)
            self._take(job)
            try:
                list(job.streamer)
            except GenerationError as error:
                raise ModelLoadError(f"The model failed its warm-up: {error}.") from error
        self.loop.call(self._batcher.counts.clear)
        self.scheduler.preemptions = self._completion_tokens = 0


def _loads_of(jobs: Iterable[Job]) -> list[Load]:
    return [load for job in jobs for load in job.loads()]
