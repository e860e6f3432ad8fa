"""The engine's thread, and the watchdog that notices when it is stuck."""

import logging
import os
import threading
from collections.abc import Callable
from concurrent.futures import Future, InvalidStateError
from contextlib import suppress
from queue import Empty, SimpleQueue
from typing import Any, Protocol, TypeVar

from runner.errors import EngineError

logger = logging.getLogger(__name__)

T = TypeVar("T")

CLOSED = "the pipeline is closed"
_FORKED = (
    "the pipeline's engine did not survive the fork of this process; "
    "open the pipeline in the child, or use multiprocessing's 'spawn' method"
)


class Stepper(Protocol):
    """The work that the thread repeats."""

    def step(self) -> bool:
        """False if there was nothing to do, and will be nothing until a command comes."""

    def patience(self) -> float:
        """Seconds to wait for more commands before the next step."""

    def abort(self, error: EngineError) -> None:
        """End all active work. May be called from any thread."""


class EngineLoop:
    """Runs steps, and between them the commands of other threads, so the engine's state needs no lock."""

    def __init__(self, stepper: Stepper, step_timeout: float) -> None:
        self._failure: str | None = None
        self._process = os.getpid()
        self._stepper = stepper
        self._step_timeout = step_timeout
        self._commands: SimpleQueue[Callable[[], object]] = SimpleQueue()
        self._task: object = None  # a new object for each step or command, while it runs
        self._stuck = False
        self._ended = threading.Event()
        self._calls: set[Future[Any]] = set()  # that other threads are waiting for
        self._lock = threading.Lock()
        self._thread = threading.Thread(target=self._run, name="llm-engine", daemon=True)
        self._thread.start()
        threading.Thread(target=self._watch, name="llm-watchdog", daemon=True).start()

    @property
    def failure(self) -> str | None:
        """Why no more steps will run."""
        return self._failure if os.getpid() == self._process else _FORKED

    def check(self) -> None:
        if self.failure is not None:
            raise EngineError(self.failure)

    def post(self, command: Callable[[], object]) -> None:
        """Run `command` before the next step. Takes no lock, so a finaliser may call it."""
        if self.failure is None:
            self._commands.put(command)

    def wake(self) -> None:
        """Have the thread try a step, if it is asleep."""
        self._commands.put(lambda: None)

    def call(self, command: Callable[[], T]) -> T:
        """Run `command` before the next step, and wait for its result or its exception."""
        future: Future[T] = Future()
        self.check()  # after a fork the lock may be held for good
        with self._lock:
            self.check()
            self._calls.add(future)
        self.post(lambda: fulfil(future, command))
        try:
            return future.result()
        finally:
            with self._lock:
                self._calls.discard(future)

    def close(self) -> bool:
        """Stop the thread. False if it is still inside a step, and so may still be using the model."""
        if self.failure == _FORKED:
            return False
        self.fail(CLOSED)
        if not self._stuck and threading.current_thread() is not self._thread:
            self._thread.join(self._step_timeout)
        return not self._thread.is_alive()

    def _run(self) -> None:
        try:
            while self.failure is None:
                self._run_commands(timeout=None)  # The engine sleeps here when it is idle.
                while self._step():
                    self._run_commands(timeout=0)
        except BaseException as error:
            logger.exception("The engine has stopped")
            self.fail(f"the engine has stopped after a fatal error ({type(error).__name__})")

    def _step(self) -> bool:
        while self.failure is None:
            patience = self._stepper.patience()
            if not patience:
                break
            self._run_commands(timeout=patience)
        return bool(self._watched(self._stepper.step))

    def _run_commands(self, timeout: float | None) -> None:
        """Wait for one, and run those that are then here: a stream of new ones must not hold up the step."""
        try:
            commands = [self._commands.get(timeout=timeout)]
        except Empty:
            return
        commands += [self._commands.get() for _ in range(self._commands.qsize())]
        for command in commands:
            self._watched(command)

    def _watched(self, work: Callable[[], T]) -> T | None:
        """Do `work` under the watchdog's eye, unless the engine has failed."""
        if self.failure is not None:
            return None
        self._task = object()
        result = work()
        self._task = None
        return result

    def _watch(self) -> None:
        """Adds up its own ticks, so that time in which the whole process was paused does not count."""
        last_task, seconds = None, 0.0
        while True:
            tick = min(1.0, self._step_timeout / 4)
            if self._ended.wait(tick):
                return
            task = self._task
            is_same_task = task is not None and task is last_task
            seconds = seconds + tick if is_same_task else 0.0
            last_task = task
            if seconds >= self._step_timeout:
                self._stuck = True
                message = f"the engine has stopped: a step took over {self._step_timeout:g} seconds"
                logger.error("%s; if that is normal here, raise STEP_TIMEOUT_SECONDS", message.capitalize())
                self.fail(message)

    def fail(self, message: str) -> None:
        """End all work with this error, from any thread. Only the first call counts."""
        with self._lock:
            if self.failure is not None:
                return
            self._failure = message
            calls = list(self._calls)
        for future in calls:
            settle(future.set_exception, EngineError(message))
        self._stepper.abort(EngineError(message))
        self._ended.set()
        self.wake()


def fulfil(future: Future[T], work: Callable[[], T]) -> None:
    """Do `work`, and give `future` its result or its exception."""
    try:
        result = work()
    except Exception as error:
        settle(future.set_exception, error)
    else:
        settle(future.set_result, result)


def settle(setter: Callable[[T], None], value: T) -> None:
    """Give a future its outcome, unless the watchdog or the engine has got there first."""
    with suppress(InvalidStateError):
        setter(value)
