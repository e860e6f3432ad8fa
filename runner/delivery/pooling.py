"""The own thread of a request to embed or rerank. It hands the engine a few texts at a time, and pools."""

import threading
from collections import defaultdict, deque
from concurrent.futures import Future

import numpy as np
import torch
from torch import Tensor

from runner.batching.channel import Channel
from runner.batching.client import EngineClient
from runner.batching.faults import report
from runner.batching.messages import (
    EngineRequest,
    Failed,
    FromEngine,
    HiddenStates,
    PromptOutput,
    PromptRead,
    Started,
)
from runner.checkpoint.pooling.modes import LAST_TOKEN, pool
from runner.checkpoint.pooling.pooler import Pooler
from runner.engine.inputs import RequestInputs
from runner.engine.loop import settle
from runner.errors import GenerationError
from runner.model.interface import ServedModel
from runner.replies import PoolingOutput, Usage
from runner.request import PoolingRequest, salt_bytes
from runner.status import ModelInfo

# The steps' worth of texts that large requests have in the engine between them: one whose results are on
# their way, one that runs, and the next. So a newcomer waits a few steps, however much work they have.
_STEPS_AHEAD = 3


class PoolingDelivery:
    """Each text is one `EngineRequest`. They go shortest first, so that a step's texts are of one length."""

    def __init__(
        self, request: PoolingRequest, model: ServedModel, engine: EngineClient, backlog: set[object]
    ) -> None:
        """`backlog` is common to the engine's requests. It holds those that have texts left to send."""
        assert model.pooler is not None
        self.future: Future[PoolingOutput] = Future()
        self._request = request
        self._pooler: Pooler = model.pooler
        self._info = model.info
        self._engine = engine
        self._backlog = backlog
        self._channel = Channel(self._run)
        self._output = _wanted_output(model.pooler, model.info)

        inputs = request._inputs
        self._unsent = deque(sorted(range(len(inputs)), key=lambda index: len(inputs[index].token_ids)))
        self._in_engine: dict[int, int] = {}  # the index of each text, by the id of its request
        self._tokens_in_engine = 0
        self._hidden_states: dict[int, list[Tensor]] = defaultdict(list)  # by the same id
        dimensions = request.params.dimensions or self._pooler.dimensions
        self._values = np.empty((len(inputs), dimensions), np.float32)
        self._cached_tokens = 0
        self._queue_seconds: float | None = None
        self._lock = threading.RLock()

    def start(self) -> None:
        self._backlog.add(self)
        self.future.add_done_callback(self._close)
        if not self._channel.start_thread():
            self.fail(GenerationError("the worker could not start a thread for this request"))

    def fail(self, error: GenerationError) -> None:
        """End the request, from any thread."""
        settle(self.future.set_exception, error)

    def _close(self, _: object) -> None:
        """The future has its result or its error, or was cancelled."""
        with self._lock:
            self._channel.close()
            self._backlog.discard(self)
            for request_id in self._in_engine:
                self._engine.cancel(request_id)

    def _run(self) -> None:
        try:
            while (self._unsent or self._in_engine) and not self._channel.closed:
                self._send_texts()
                self._take_results(self._channel.receive())
        except Exception as error:
            self.fail(error if isinstance(error, GenerationError) else report(error, "pooling a text"))
            return
        usage = Usage(prompt_tokens=self._request.prompt_tokens, cached_tokens=self._cached_tokens)
        settle(self.future.set_result, PoolingOutput(self._values, usage, self._queue_seconds or 0.0))

    def _send_texts(self) -> None:
        with self._lock:
            specs = []
            while self._unsent and self._has_room() and not self._channel.closed:
                index = self._unsent.popleft()
                spec = self._engine_request(index)
                self._in_engine[spec.id] = index
                self._tokens_in_engine += len(spec.prompt)
                specs.append(spec)
            if not self._unsent:
                self._backlog.discard(self)
            self._engine.read(specs, self._channel)

    def _has_room(self) -> bool:
        """Whether it is below its share, as it always is with no text in the engine."""
        steps = _STEPS_AHEAD / max(1, len(self._backlog))
        if len(self._in_engine) >= steps * self._info.max_num_seqs:
            return False
        return self._tokens_in_engine < steps * self._info.max_num_batched_tokens

    def _engine_request(self, index: int) -> EngineRequest:
        request = self._request
        text = request._inputs[index]
        own_inputs = None
        if not self._info.paged:
            own_inputs = RequestInputs(token_types=text.token_types, unpooled_tokens=request._unpooled_tokens)
        return EngineRequest(
            prompt=text.token_ids,
            salt=salt_bytes(request.cache_salt),
            block_hashes=request._block_hashes[index] if request._block_hashes else (),
            request_inputs=own_inputs,
            output=self._output,
        )

    def _take_results(self, messages: list[FromEngine]) -> None:
        rows: dict[int, Tensor] = {}  # by the index of the text
        for message in messages:
            match message:
                case Started():
                    self._cached_tokens += message.cached_tokens
                    if self._queue_seconds is None:
                        self._queue_seconds = message.queue_seconds
                case HiddenStates():
                    self._hidden_states[message.request_id].append(message.rows)
                case PromptRead():
                    rows[self._let_go(message.request_id)] = self._row(message)
                case Failed():
                    raise message.error
        if rows:
            self._values[list(rows)] = self._finish(torch.stack(list(rows.values())))

    def _let_go(self, request_id: int) -> int:
        """Returns the index of its text."""
        self._engine.cancel(request_id)
        with self._lock:
            index = self._in_engine.pop(request_id)
        self._tokens_in_engine -= len(self._request._inputs[index].token_ids)
        return index

    def _row(self, message: PromptRead) -> Tensor:
        """What the pooler's layers are given for one text."""
        if self._output == "logits":
            return message.tensors["logits"]
        chunks = self._hidden_states.pop(message.request_id)
        if self._output == "last_hidden_state":
            return chunks[-1][-1]
        hidden_states = torch.cat(chunks)
        is_pooled = torch.arange(len(hidden_states)) >= self._request._unpooled_tokens
        return pool(hidden_states[None], is_pooled[None], self._pooler.modes)[0]

    def _finish(self, rows: Tensor) -> np.ndarray:
        params = self._request.params
        with torch.inference_mode():
            values = self._pooler.finish(rows, params.dimensions, activate=params.use_activation).numpy()
        if not np.isfinite(values).all():
            raise GenerationError("the model's output for a text is not finite; DTYPE=float32 may cure that")
        return values


def _wanted_output(pooler: Pooler, info: ModelInfo) -> PromptOutput:
    """An encoder's one row is pooled already. A decoder's rows come in chunks, and are pooled here."""
    if not pooler.modes:
        return "logits"
    if not info.paged or pooler.modes == (LAST_TOKEN,):
        return "last_hidden_state"
    return "all_hidden_states"
