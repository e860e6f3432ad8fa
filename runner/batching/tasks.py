"""The work that the engine has taken on, and the scheduler's sequence for each part of it."""

from typing import Any

from runner.batching.choice import RunningChoice
from runner.batching.evaluation import Evaluation
from runner.batching.job import Job
from runner.engine.scheduler import Scheduler
from runner.errors import EngineError, GenerationError
from runner.sampling.state import SamplingState

Task = RunningChoice | Evaluation[Any]


class Tasks:
    """Runs on the engine's thread. Other threads only add to `active`, take from it, and call `abort`."""

    def __init__(self, scheduler: Scheduler, *, on_device: bool) -> None:
        self.active: set[Job | Evaluation[Any]] = set()
        self.by_key: dict[int, Task] = {}
        self._scheduler = scheduler
        self._on_device = on_device

    def start(self, work: Job | Evaluation[Any]) -> None:
        task = work.choices[0] if isinstance(work, Job) else work
        sequence, tokens = (
            task.sequence,
            work.request.prompt_token_ids if isinstance(work, Job) else work.tokens,
        )
        sequence.tokens += tokens[len(sequence.tokens) :]
        if isinstance(task, RunningChoice):
            sequence.cached_tokens = None
            sequence.score_from = None if task.recipe.params.prompt_logprobs is None or task.drawn else 0
            sequence.max_length = task.recipe.start + task.limit if self._may_draft(task) else 0
            task.queued = True
        self.by_key[sequence.key] = task
        self._scheduler.add(sequence)

    def fork(self, job: Job) -> list[RunningChoice]:
        """Put the job's other choices on the prompt that its first has read. Each is queued by `extend`."""
        forks, job.unforked = job.unforked, []
        for fork in forks:
            fork.sequence.tokens += job.request.prompt_token_ids
            self._scheduler.fork(job.choices[0].sequence, fork.sequence)
            self.by_key[fork.sequence.key] = fork
        return forks

    def state_of(self, key: int) -> SamplingState:
        """Of a sequence that may draft."""
        choice = self.by_key[key]
        assert isinstance(choice, RunningChoice)
        return choice.state

    def extend(self, choice: RunningChoice, tokens: list[int], drafted: int = 0) -> None:
        self._scheduler.extend(choice.sequence, tokens, drafted)
        if not choice.queued:
            choice.queued = True
            self._scheduler.add(choice.sequence)

    def retire(self, task: Task) -> None:
        """Stop running one sequence, which may have ended already."""
        sequence = task.sequence
        if isinstance(task, RunningChoice):
            task.retired = True
        if self.by_key.get(sequence.key) is not task:
            return
        del self.by_key[sequence.key]
        sequence.max_length, sequence.score_from = 0, None
        if isinstance(task, Evaluation) or task.job.keeps_sequence:
            self._scheduler.park(sequence)
        else:
            self._scheduler.remove(sequence)

    def drop(self, work: Job | Evaluation[Any]) -> None:
        for task in work.choices if isinstance(work, Job) else [work]:
            self.retire(task)
        self.active.discard(work)

    def fail(self, task: Task, error: GenerationError) -> None:
        if isinstance(task, Evaluation):
            self.drop(task)
            task.fail(error)
        else:  # Its request's thread ends the job, unless a stop string had ended this choice before.
            self.retire(task)
            task.job.delivery.put(task, error)

    def abort(self, error: EngineError) -> None:
        for work in list(self.active):
            work.fail(EngineError(*error.args))  # one each, as raising an error writes to it

    def _may_draft(self, choice: RunningChoice) -> bool:
        """A draft's row is drawn from before the host has seen the token ahead of it.

        So there is no mask for it, nor on a device a μ. Choices yet to fork need the prompt's last row.
        """
        params = choice.recipe.params
        needs_host = choice.state.rules.grammar is not None or (params.mirostat and self._on_device)
        return params.n == 1 and not needs_host
