"""Orders images' features from the tower as prompts need them, and keeps the latest (an encoder cache)."""

import threading
import time
from collections.abc import Callable, Hashable, Iterator
from dataclasses import dataclass, field
from functools import partial
from queue import SimpleQueue
from traceback import clear_frames

from torch import Tensor

from runner.engine.inputs import Embeddings
from runner.engine.pacing import Pacer
from runner.engine.sequence import Sequence
from runner.images.reader import InputImage
from runner.kernels.cpu.memory import trim_heap
from runner.model.vision.tower import Tower

# Of images that no prompt is reading. A new question about an image needs its last rows again, since they
# share a block with the question.
_CACHED_ROWS = 16_384
_CLOSING_SECONDS = 30.0
_LONGEST_REST = 1.0  # seconds; after it, the streams may have ended


class _CancelledError(Exception):
    pass


@dataclass(eq=False)
class _Job:
    """One image. The tower's thread sets `rows` or `error`, and the engine's thread all else."""

    key: Hashable
    image: InputImage | None  # until the tower takes it
    readers: set[int] = field(default_factory=set)  # the keys of sequences
    is_cancelled: bool = False
    rows: Tensor | None = None
    error: Exception | None = None


class TowerFeatures:
    """The scheduler's `ImageFeatures`. The tower has a thread of its own, which calls `wake` after an image.

    A sequence orders one image at a time, so requests take turns however many images each has.
    """

    def __init__(self, tower: Tower, pacer: Pacer, wake: Callable[[], None]) -> None:
        self._tower = tower
        self._pacer = pacer
        self._wake = wake
        self._jobs: dict[Hashable, _Job] = {}  # least recently used first
        self._held: dict[int, dict[int, _Job]] = {}  # by a sequence's key, then by an image's first position
        self._queue: SimpleQueue[_Job | None] = SimpleQueue()
        self._is_closed = False
        self._thread = threading.Thread(target=self._work, name="llm-tower", daemon=True)
        self._thread.start()

    def ready_until(self, sequence: Sequence) -> int:
        assert sequence.request_inputs is not None
        length = len(sequence.tokens)
        for run in sequence.request_inputs.between(sequence.computed, length).embeddings:
            held = self._held.setdefault(sequence.key, {})
            if run.start not in held:
                held[run.start] = self._hold(sequence, run)
            if held[run.start].rows is None:
                return max(run.start, sequence.computed)
        return length

    def rows(self, sequence: Sequence, run: Embeddings) -> Tensor | None:
        return self._held[sequence.key][run.start].rows

    def release(self, sequence: Sequence) -> None:
        if sequence.key not in self._held:
            return
        assert sequence.request_inputs is not None
        unread = sequence.request_inputs.between(sequence.computed, len(sequence.tokens)).embeddings
        self._keep_only(sequence, {run.start for run in unread})

    def forget(self, sequence: Sequence) -> None:
        self._keep_only(sequence, set())

    def uncache(self, sequence: Sequence) -> None:
        for run in sequence.request_inputs.embeddings if sequence.request_inputs else ():
            job = self._jobs.get(_job_key(sequence, run))
            if job is not None and not job.readers:
                del self._jobs[job.key]

    def failures(self) -> Iterator[tuple[int, Exception]]:
        """The keys of the sequences whose image the tower has failed on, each with the error."""
        for key, held in list(self._held.items()):
            error = next((job.error for job in held.values() if job.error), None)
            if error is not None:
                yield key, error

    def close(self) -> None:
        """From any thread. The tower stops at the end of its slice."""
        self._is_closed = True
        self._queue.put(None)
        if threading.current_thread() is not self._thread:
            self._thread.join(_CLOSING_SECONDS)

    def _hold(self, sequence: Sequence, run: Embeddings) -> _Job:
        key = _job_key(sequence, run)
        job = self._jobs.pop(key, None)
        if job is None:
            job = _Job(key, run.image)
            self._queue.put(job)
        self._jobs[key] = job
        job.readers.add(sequence.key)
        return job

    def _keep_only(self, sequence: Sequence, starts: set[int]) -> None:
        """Of the sequence's images, go on holding those that begin at `starts`."""
        held = self._held.pop(sequence.key, None)
        if held is None:
            return
        kept = {start: job for start, job in held.items() if start in starts}
        if kept:
            self._held[sequence.key] = kept
        for job in {*held.values()} - {*kept.values()}:  # A prompt may show one image twice.
            job.readers.remove(sequence.key)
            is_worth_keeping = job.rows is not None and sequence.salt is not None
            if not job.readers and not is_worth_keeping:
                job.is_cancelled = True
                del self._jobs[job.key]
        self._trim()

    def _trim(self) -> None:
        cached_rows = 0
        for job in reversed(list(self._jobs.values())):
            if job.readers or job.rows is None:
                continue
            cached_rows += len(job.rows)
            if cached_rows > _CACHED_ROWS:
                del self._jobs[job.key]

    def _work(self) -> None:
        for job in iter(self._queue.get, None):
            self._encode(job)
            self._wake()
            if self._queue.empty():
                trim_heap()  # or each thread's heap would stay as large as its largest photograph

    def _encode(self, job: _Job) -> None:
        image, job.image = job.image, None
        assert image is not None
        try:
            self._after_slice(job, 0.0)
            job.rows = self._tower.encode(image, partial(self._after_slice, job))
        except Exception as error:
            clear_frames(error.__traceback__)  # which hold the tower's activations
            job.error = error

    def _after_slice(self, job: _Job, seconds: float) -> None:
        """Give up an image that nobody waits for. Under a speed promise, leave the streams their time."""
        if job.is_cancelled or self._is_closed:
            raise _CancelledError
        share = self._pacer.spare_share
        if share < 1:
            time.sleep(min(seconds * (1 - share) / share, _LONGEST_REST))


def _job_key(sequence: Sequence, run: Embeddings) -> Hashable:
    """Features are shared as cached prefixes are, or a quick reply would show what another has sent."""
    return sequence.key if sequence.salt is None else sequence.salt, run.digest
