"""The requests that the engine has taken on, and their sequences in the scheduler."""

from runner.batching.messages import Failed
from runner.batching.outbox import Outbox
from runner.batching.running import RunningChoice, RunningRequest
from runner.engine.scheduler import Scheduler
from runner.engine.sequence import Sequence
from runner.errors import EngineError, GenerationError


class Requests:
    """A request is in `prompts` while its prompt is read. Then its choices, if it has any, are in `choices`.

    Runs on the engine's thread. Other threads only add to `active`, take from it, and call `abort`.
    """

    def __init__(
        self, scheduler: Scheduler, outbox: Outbox, choices: dict[int, RunningChoice], *, on_device: bool
    ) -> None:
        self.active: dict[int, RunningRequest] = {}  # by id, until the request's own half lets it go
        self.prompts: dict[int, RunningRequest] = {}  # by the key of the sequence
        self.choices = choices  # likewise
        self._scheduler = scheduler
        self._outbox = outbox
        self._on_device = on_device

    @property
    def sequence_count(self) -> int:
        return len(self.prompts) + len(self.choices)

    def start(self, request: RunningRequest) -> None:
        """Queue its prompt, of which a context's sequence may hold the start already."""
        spec, sequence = request.spec, request.sequence
        sequence.tokens += spec.prompt[len(sequence.tokens) :]
        sequence.request_inputs = spec.request_inputs
        sequence.cached_tokens = None
        wants_every_row = spec.prompt_logprobs is not None or spec.output == "all_hidden_states"
        sequence.score_from = 0 if wants_every_row else None
        sequence.wants_hidden_states = spec.wants_hidden_states
        self.prompts[sequence.key] = request
        self._scheduler.add(sequence)

    def start_choices(self, request: RunningRequest) -> None:
        """Once the prompt's last chunk has been launched."""
        del self.prompts[request.sequence.key]
        first, *forks = request.choices
        if self._may_draft(first):
            first.sequence.max_length = first.generation.start + first.generation.limit
        for fork in forks:
            fork.sequence.tokens += request.spec.prompt
            fork.sequence.request_inputs = request.spec.request_inputs
            self._scheduler.fork(first.sequence, fork.sequence)
        for choice in request.choices:
            self.choices[choice.sequence.key] = choice

    def extend(self, choice: RunningChoice, tokens: list[int], drafted: int = 0) -> None:
        """Give a choice's sequence its drawn tokens, or a placeholder for one."""
        self._scheduler.extend(choice.sequence, tokens, drafted)
        if not choice.queued:
            choice.queued = True
            self._scheduler.add(choice.sequence)

    def retire(self, choice: RunningChoice) -> None:
        """Stop running a choice, which may have ended already."""
        choice.retired = True
        if self.choices.get(choice.sequence.key) is choice:
            del self.choices[choice.sequence.key]
            self._release(choice.request, choice.sequence)

    def drop(self, request: RunningRequest) -> None:
        """Stop running all of a request, which may have ended already."""
        if self.prompts.get(request.sequence.key) is request:
            del self.prompts[request.sequence.key]
            self._release(request, request.sequence)
        for choice in request.choices:
            self.retire(choice)

    def stop(self, request: RunningRequest, number: int) -> None:
        """Retire a choice, unless its request has been forgotten."""
        if request.choices:
            self.retire(request.choices[number])

    def forget(self, request: RunningRequest) -> None:
        """Drop it for good. In a cycle with its choices, its images would wait for the garbage collector."""
        self.drop(request)
        request.choices = []

    def fail_prompt(self, request: RunningRequest, error: GenerationError) -> None:
        self.drop(request)
        self._outbox.post(request, Failed(error), urgent=True)

    def fail_choice(self, choice: RunningChoice, error: GenerationError) -> None:
        """The request's half cancels the other choices, unless a stop string had ended this one before."""
        self.retire(choice)
        self._outbox.post(choice.request, Failed(error, choice.number), urgent=True)

    def abort(self, error: EngineError) -> None:
        for request in list(self.active.values()):
            request.channel.fail(EngineError(*error.args))  # one each, as raising an error writes to it

    def _release(self, request: RunningRequest, sequence: Sequence) -> None:
        sequence.max_length = 0
        sequence.score_from = None
        if request.spec.context is None:
            self._scheduler.remove(sequence)
        else:
            self._scheduler.park(sequence)

    def _may_draft(self, choice: RunningChoice) -> bool:
        """Speculative decoding draws from a draft's row before the host has seen the token ahead of it.

        So no grammar mask can be made for that row, nor on a device mirostat's μ.
        """
        params = choice.state.params
        needs_host = choice.request.has_grammar or (params.mirostat and self._on_device)
        return params.n == 1 and not needs_host
