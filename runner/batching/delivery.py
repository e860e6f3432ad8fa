"""A request's own thread. Whatever grows with the request's content is done here, not by the engine."""

import random
import threading
import time
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import TYPE_CHECKING

from runner.batching.choice import RunningChoice
from runner.batching.faults import reported
from runner.batching.masks import Masks
from runner.errors import GenerationError
from runner.replies import Chunk, FinishReason, TokenLogprob, Usage
from runner.sampling.logprobs import PromptScores
from runner.sampling.state import Draw

if TYPE_CHECKING:
    from runner.batching.job import Job

# Waking a thread and writing to a socket cost more than all else that a token does, and hold the GIL that the
# engine needs. So tokens gather for 50 ms, and for longer where that would make more writes than this.
_WRITES_PER_SECOND = 640
_LEAST_GATHER_SECONDS, _MOST_GATHER_SECONDS = 0.05, 0.25
_sending: set["Delivery"] = set()  # in the whole process, as the GIL is
_jitter = random.Random()  # not the caller's generator


@dataclass(frozen=True)
class Reports:
    """What a request's thread tells the engine. Each call returns at once."""

    masks: Masks
    masks_ready: Callable[[], None]
    tokens: Callable[[int], None]
    choice_finished: Callable[[RunningChoice, FinishReason], None]
    job_ended: Callable[["Job"], None]


class Delivery:
    """Sends a choice's first token and its last at once, and the others together within 50 to 250 ms."""

    def __init__(self, job: "Job", reports: Reports, max_unread: int | None) -> None:
        self.scores = PromptScores(job.request.prompt_token_ids, job.request.params.prompt_logprobs)
        self.completion_tokens = 0
        self.read = 0  # chunks; the reader counts them
        self._job = job
        self._reports = reports
        self._max_unread = max_unread
        self._put = self._discarded = 0
        self._open_choices = len(job.choices)
        # A choice with a token, with its error, or with None if it may write nothing.
        self._gathered: deque[tuple[RunningChoice, Draw | GenerationError | None]] = deque()
        self._error: GenerationError | None = None
        self._wakes: SimpleQueue[None] = SimpleQueue()
        self._lock = threading.RLock()  # the garbage collector may close a stream at any point
        self._started = self._closed = self._urgent = False
        self._asleep = True
        self._due = 0.0  # when what has gathered must be sent
        self._last_put, self._gap = time.monotonic(), 0.0

    @property
    def usage(self) -> Usage:
        return self._usage(self.completion_tokens)

    def start(self) -> None:
        """At the first read or the first token: a request that only waits in a long queue needs no thread."""
        with self._lock:
            if self._started or self._closed:
                return
            self._started = True
            try:
                threading.Thread(target=self._run, name="llm-request", daemon=True).start()
            except RuntimeError:
                self._end(GenerationError("the worker could not start a thread for this request"))

    def put(self, choice: RunningChoice, outcome: Draw | GenerationError | None) -> None:
        """From the engine's thread, after it has retired a choice that this ends."""
        self._gathered.append((choice, outcome))
        self._put += 1
        if (most := self._max_unread) is not None and (unread := self._put - self._discarded - self.read) > 1:
            if unread > most:
                self.fail(GenerationError(f"the reader fell more than {most} chunks behind"))
            self._urgent |= 2 * len(self._gathered) > most
        now = time.monotonic()
        self._last_put, self._gap = now, now - self._last_put
        # If they would fall due during the next step, send now: a thread that wakes then stalls the kernels.
        self._urgent |= choice.retired or not choice.draws or now + self._gap >= self._due
        if self._urgent or self._asleep or choice.state.lacks_mask:
            self.wake()

    def wake(self) -> None:
        self._asleep = False
        self._wakes.put(None)
        if not self._started:
            self.start()

    def fail(self, error: GenerationError) -> None:
        with self._lock:
            self._error = self._error or error
            if not (self._started or self._gathered):
                self._end(self._error)
            self.wake()

    def close(self) -> None:
        """Send nothing more. From here on the usage does not change."""
        self._end(None)

    def replay(self, choice: RunningChoice, draw: Draw) -> bool:
        """Decode a token that an earlier stream has sent. False if it ends the reply."""
        return self._chunk(choice, draw, 0).finish_reason is None

    def _run(self) -> None:
        self._asleep = False
        try:
            while not self._closed:
                error = self._error  # read first: all that came before it has been gathered
                if self._gathered and (self._urgent or error or time.monotonic() >= self._due):
                    self._due = time.monotonic() + _gather_seconds()
                    _sending.add(self)
                    self._send()
                if error:
                    raise error
                if lacking := [
                    each for each in self._job.choices if each.state.lacks_mask and not each.retired
                ]:
                    self._reports.masks.compute(lacking)
                    self._reports.masks_ready()
                self._sleep()
        except Exception as error:
            self._end(error if isinstance(error, GenerationError) else reported(error))
        finally:
            _sending.discard(self)

    def _sleep(self) -> None:
        """Until tokens are due; or until the next one, if that will be sent at once."""
        if (left := self._due - time.monotonic()) > (0 if self._gathered else 2 * self._gap):
            with suppress(Empty):
                self._wakes.get(timeout=left)
            return
        self._asleep = True
        if not self._gathered:
            self._wakes.get()
        self._asleep = False

    def _send(self) -> None:
        self._urgent = False
        chunks: list[Chunk] = []
        tokens = 0
        try:
            for _ in range(len(self._gathered)):
                choice, outcome = self._gathered.popleft()
                if choice.finished:
                    self._discarded += 1  # drawn after a stop string, before the engine had heard of it
                elif isinstance(outcome, GenerationError):
                    raise outcome
                else:
                    count = tokens + (outcome is not None)
                    chunks.append(chunk := self._chunk(choice, outcome, self.completion_tokens + count))
                    tokens = count
                    if chunk.finish_reason:
                        self._open_choices -= 1
                        self._reports.choice_finished(choice, chunk.finish_reason)
        finally:
            self._hand_over(chunks, tokens)

    def _hand_over(self, chunks: list[Chunk], tokens: int) -> None:
        with self._lock:
            if self._closed or not chunks:
                return
            self.completion_tokens += tokens
            self._reports.tokens(tokens)
            if not self._open_choices:
                self._reports.job_ended(self._job)  # first, so that the reader's next request finds the room
            self._job.streamer.send(chunks)
            if not self._open_choices:
                self._end(None)

    def _end(self, error: GenerationError | None) -> None:
        with self._lock:
            if not self._closed:
                self._closed = True
                if error is not None:
                    self._reports.job_ended(self._job)
                self._job.streamer.end(error)
                self._wakes.put(None)

    def _chunk(self, choice: RunningChoice, draw: Draw | None, completion_tokens: int) -> Chunk:
        recipe, token = choice.recipe, None
        reason: FinishReason | None = "length"
        prompt_logprobs: tuple[TokenLogprob, ...] = () if choice.draws else self.scores.read()
        if draw is not None:
            choice.draws.append(draw)
            if draw.token in choice.state.rules.end_tokens:
                reason = "stop"
            else:
                token, reason = draw.token, None if len(choice.draws) < choice.limit else "length"
        may_stop = len(choice.draws) > recipe.params.min_tokens
        parsed = self._job.streamer.put(token, recipe.index, may_stop=may_stop, last=reason is not None)
        if reason == "stop" or parsed.stop_sequence is not None:
            reason = "tool_calls" if parsed.called_tools else "stop"
        choice.finished = reason is not None
        return Chunk(
            index=recipe.index,
            text=parsed.text,
            reasoning=parsed.reasoning,
            tool_calls=parsed.tool_calls,
            token_ids=() if draw is None else (draw.token,),
            logprobs=(draw.logprob,) if draw is not None and draw.logprob else (),
            prompt_logprobs=prompt_logprobs,
            finish_reason=reason,
            stop_sequence=parsed.stop_sequence,
            usage=self._usage(completion_tokens),
        )

    def _usage(self, completion_tokens: int) -> Usage:
        return Usage(
            prompt_tokens=len(self._job.request.prompt_token_ids),
            completion_tokens=completion_tokens,
            cached_tokens=self._job.cached_tokens,
        )


def _gather_seconds() -> float:
    """With jitter: requests that began in one step would otherwise all wake at once, and stall the engine."""
    seconds = min(max(len(_sending) / _WRITES_PER_SECOND, _LEAST_GATHER_SECONDS), _MOST_GATHER_SECONDS)
    return seconds * _jitter.uniform(0.75, 1.25)
