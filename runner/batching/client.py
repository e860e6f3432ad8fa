"""The engine as other threads see it."""

import threading
from collections.abc import Iterable, Iterator, Mapping
from functools import partial

from torch import Tensor

from runner.batching.channel import Channel
from runner.batching.contexts import ContextCaches
from runner.batching.draft_model import DraftModel
from runner.batching.images import TowerFeatures
from runner.batching.messages import EngineRequest, Failed, PromptRead
from runner.batching.outbox import Outbox
from runner.batching.requests import Requests
from runner.batching.running import RunningChoice, RunningRequest
from runner.batching.step import Batcher
from runner.engine.admission import Admission, Load
from runner.engine.cache.tables import BlockTables
from runner.engine.cost import StepCost
from runner.engine.inputs import LoadedAdapter, adapter_of
from runner.engine.loop import EngineLoop
from runner.engine.pacing import Pacer
from runner.engine.proposers import PromptLookups, Proposer
from runner.engine.scheduler import Scheduler
from runner.engine.sequence import Sequence
from runner.errors import OverloadedError
from runner.model.interface import ServedModel
from runner.options import LoadOptions
from runner.status import EngineStats

_SHORT_REQUEST = Load(length=16, unread=16, most=16)


class EngineClient:
    """Starts the engine's thread, and posts commands to it. Every method is safe from any thread."""

    def __init__(self, model: ServedModel, options: LoadOptions) -> None:
        info, executor = model.info, model.executor
        on_device = any(device.startswith("cuda") for device in info.device_map)
        cost = StepCost()
        pacer = Pacer(cost, executor.meter, info.max_num_batched_tokens, options.min_tokens_per_second)
        choices: dict[int, RunningChoice] = {}  # A draft model draws with their sampling states.
        self._images = TowerFeatures(model.tower, pacer, self._wake) if model.tower else None
        self._scheduler = Scheduler(
            BlockTables(model.layout, share_prefixes=info.paged),
            pacer,
            max_sequences=info.max_num_seqs,
            rope_switch=model.rope_switch,
            private=executor.private,
            proposers=_proposers(model, options, choices),
            images=self._images,
        )
        outbox = Outbox(on_device=on_device)
        self._requests = Requests(self._scheduler, outbox, choices, on_device=on_device)
        self._batcher = Batcher(executor, self._scheduler, self._requests, outbox, cost, self._images)
        self.loop = EngineLoop(self._batcher, options.step_timeout_seconds)
        self.contexts = ContextCaches(self.loop, executor, self._scheduler)

        self._has_cache = info.cache_tokens > 0
        self._promise = options.min_tokens_per_second if "generate" in info.tasks else None
        self._admission = Admission(pacer, max_sequences=info.max_num_seqs, layout=model.layout)
        self._admitting = threading.Lock()
        self._counting = threading.Lock()
        self._completion_tokens = 0

    @property
    def active_requests(self) -> int:
        return len(self._requests.active)

    def submit(self, submissions: Iterable[tuple[EngineRequest, Channel]]) -> None:
        """Admit all of these requests, or none. The engine answers each on its channel."""
        self.loop.check()
        requests = [self._running(spec, channel) for spec, channel in submissions]
        with self._admitting:
            if self._promise is not None and not self._admission.admits(self._loads(), _loads_of(requests)):
                message = f"the worker is too busy to give this request {self._promise:g} tokens a second"
                raise OverloadedError(message, self.retry_after())
            for request in requests:
                self._start(request)

    def read(self, specs: Iterable[EngineRequest], channel: Channel) -> None:
        """Start requests that draw no tokens, whatever the load. The pacer protects the streams."""
        for spec in specs:
            self._start(self._running(spec, channel))

    def evaluate(self, spec: EngineRequest) -> dict[str, Tensor]:
        """`read` one request, and wait for its output."""
        channel = Channel()
        self.read([spec], channel)
        try:
            while True:
                for message in channel.receive():
                    if isinstance(message, Failed):
                        raise message.error
                    if isinstance(message, PromptRead):
                        return message.tensors
        finally:
            self.cancel(spec.id)

    def stop(self, request_id: int, choice: int) -> None:
        """End one choice, as for a stop string, which the engine knows nothing of."""
        request = self._requests.active.get(request_id)
        if request is not None:
            self.loop.post(partial(self._requests.stop, request, choice))

    def cancel(self, request_id: int) -> None:
        """End a request, or let go of one that has ended. Takes no lock, so a finaliser may call it."""
        request = self._requests.active.get(request_id)
        if request is not None:
            self.loop.post(partial(self._requests.forget, request))
            self._requests.active.pop(request_id, None)  # at once, so that the next request finds the room

    def count_tokens(self, count: int) -> None:
        """Count tokens that were sent to a reader. Those drawn after a stop string never are."""
        with self._counting:
            self._completion_tokens += count

    def count_reply(self, length: int, *, cut_short: bool) -> None:
        """Teach admission how long replies are."""
        self._admission.observe(length, cut_short=cut_short)

    def adapters_in_use(self) -> set[LoadedAdapter | None]:
        """Those of the requests that are active, and of the contexts that are open."""
        inputs = [request.spec.request_inputs for request in list(self._requests.active.values())]
        inputs += [sequence.request_inputs for sequence in list(self.contexts.sequences.values())]
        return set(map(adapter_of, inputs))

    def has_room(self) -> bool:
        return self._promise is None or self._admission.admits(self._loads(), [_SHORT_REQUEST])

    def retry_after(self) -> float:
        return self._admission.retry_after(self._loads())

    def stats(self) -> EngineStats:
        scheduler, pool = self._scheduler, self._scheduler.tables.pool
        return EngineStats(
            running=len(scheduler.running),
            waiting=len(scheduler.waiting),
            batch_size=self._batcher.batch_size if self._requests.sequence_count else 0,
            blocks_total=pool.size if self._has_cache else 0,
            blocks_used=pool.size - pool.free if self._has_cache else 0,
            preemptions=scheduler.preemptions,
            completion_tokens=self._completion_tokens,
            **self._batcher.counts,
        )

    def reset_stats(self) -> None:
        """While no request is active."""
        self.loop.call(self._batcher.counts.clear)
        self._scheduler.preemptions = 0
        self._completion_tokens = 0

    def close(self) -> bool:
        """Stop the threads. False if the engine's is still inside a step, and may be using the model."""
        has_stopped = self.loop.close()
        if self._images is not None:
            self._images.close()
        return has_stopped

    def _wake(self) -> None:
        self.loop.wake()

    def _running(self, spec: EngineRequest, channel: Channel) -> RunningRequest:
        if spec.context is None:
            sequence = Sequence([], spec.salt, block_hashes=list(spec.block_hashes))
        else:
            sequence = self.contexts.sequences[spec.context]
        return RunningRequest(spec, channel, sequence)

    def _start(self, request: RunningRequest) -> None:
        # Added before the check: an engine that dies in between then fails it with all the rest.
        self._requests.active[request.spec.id] = request
        if self.loop.failure is not None:
            self.cancel(request.spec.id)
            self.loop.check()
        self.loop.post(partial(self._requests.start, request))

    def _loads(self) -> list[Load]:
        return _loads_of(list(self._requests.active.values()))


def _loads_of(requests: Iterable[RunningRequest]) -> list[Load]:
    return [load for request in requests for load in request.loads()]


def _proposers(
    model: ServedModel, options: LoadOptions, choices: Mapping[int, RunningChoice]
) -> Iterator[Proposer]:
    """For speculative decoding, in the order in which they are asked."""
    if model.info.paged and options.speculation == "auto":
        yield PromptLookups()
    if model.draft is not None:
        yield DraftModel(model.draft, choices)
