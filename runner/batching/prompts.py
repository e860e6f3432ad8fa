"""What a step does for a request whose prompt it reads (chunked prefill)."""

from collections import Counter

from torch import Tensor

from runner.batching.contexts import read_cache
from runner.batching.faults import request_failure
from runner.batching.launched import LaunchedStep
from runner.batching.messages import HiddenStates, PromptRead, PromptScored, Started
from runner.batching.requests import Requests
from runner.batching.running import RunningChoice, RunningRequest
from runner.engine.plan import Span
from runner.engine.scheduler import Scheduler
from runner.kernels.transfer import download
from runner.model.interface import Executor, StepOutput
from runner.sampling.logprobs import prompt_logprob_table


class Prompts:
    """Runs on the engine's thread."""

    def __init__(
        self, executor: Executor, scheduler: Scheduler, requests: Requests, counts: Counter[str]
    ) -> None:
        self._executor = executor
        self._scheduler = scheduler
        self._requests = requests
        self._counts = counts

    def advance(
        self, request: RunningRequest, span: Span, output: StepOutput, step: LaunchedStep
    ) -> list[RunningChoice]:
        """Note a launched chunk, whose own rows `output` holds. Returns the choices that can now draw."""
        if not request.has_started:
            self._announce(request, step)
        self._scheduler.advance(request.sequence, span)
        is_last_chunk = span.stop == span.length
        try:
            self._score(request, span, output.logits, step)
            self._send_hidden_states(request, output, step)
            if is_last_chunk and not request.choices:
                tensors = self._output(request, output.logits)
                step.prompt_messages.append((request, PromptRead(tensors, request.spec.id)))
        except Exception as error:
            self._requests.fail_prompt(request, request_failure(error, "reading the prompt's results"))
            return []
        if not is_last_chunk:
            return []
        if request.choices:
            self._requests.start_choices(request)
        else:
            self._requests.drop(request)
        return request.choices

    def _announce(self, request: RunningRequest, step: LaunchedStep) -> None:
        request.has_started = True
        if request.spec.is_context_call:
            return
        cached = request.sequence.cached_tokens or 0
        self._counts.update(prompt_tokens=len(request.spec.prompt), cached_tokens=cached)
        queue_seconds = max(0.0, step.at - request.submitted_at)
        request.channel.post(Started(queue_seconds, cached))
        request.channel.wake()  # With a grammar, its thread now computes the first masks.

    def _score(self, request: RunningRequest, span: Span, logits: Tensor, step: LaunchedStep) -> None:
        top = request.spec.prompt_logprobs
        if top is None:
            return
        targets = request.spec.prompt[span.stop - span.outputs + 1 : span.stop + 1]
        if targets:
            table = prompt_logprob_table(logits, targets, top)
            step.prompt_messages.append((request, PromptScored(table)))

    def _send_hidden_states(self, request: RunningRequest, output: StepOutput, step: LaunchedStep) -> None:
        if request.spec.wants_hidden_states and len(output.logits):
            assert output.hidden_states is not None
            step.prompt_messages.append(
                (request, HiddenStates(download(output.hidden_states), request.spec.id))
            )

    def _output(self, request: RunningRequest, logits: Tensor) -> dict[str, Tensor]:
        """Read while the sequence still holds its blocks."""
        match request.spec.output:
            case "logits":
                return {"logits": download(logits[-1].clone())}
            case "cache":
                return read_cache(self._executor, self._scheduler, request.sequence)
            case _:
                return {}
