"""Runs `grammar_trial.py` in a child process: a thread could not be stopped, nor survive a crash."""

import signal
import subprocess
import sys
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import psutil

from runner.sampling.grammar import GrammarSource

POLL_SECONDS = 0.02
_SCRIPT = Path(__file__).with_name("grammar_trial.py")
# How a process dies of its own work, as when its stack or its memory runs out. Any other signal was sent.
_CRASH_SIGNALS = {
    getattr(signal, name) for name in ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL") if hasattr(signal, name)
}


@dataclass(frozen=True)
class Exited:
    status: int  # negative for a signal
    output: bytes

    @property
    def was_killed(self) -> bool:
        """From outside, which says nothing about the grammar."""
        return self.status < 0 and -self.status not in _CRASH_SIGNALS


@dataclass(frozen=True)
class TimedOut:
    processor_seconds: float  # that the child had used; few if it was paused or starved


def run_trial(source: GrammarSource, has_time: Callable[[], bool]) -> Exited | TimedOut:
    """The child does not outlive the call. Raises OSError if it cannot be started."""
    command = [sys.executable, "-P", str(_SCRIPT), source.kind]
    pipe = subprocess.PIPE
    with (
        subprocess.Popen(command, stdin=pipe, stdout=pipe, stderr=subprocess.DEVNULL) as child,
        ThreadPoolExecutor(1, "llm-grammar") as thread,  # `communicate` cannot write on after a time-out
    ):
        exchange = thread.submit(child.communicate, source.text.encode())
        try:
            while not exchange.done():
                if not has_time():
                    return TimedOut(_processor_seconds(child.pid))
                wait([exchange], POLL_SECONDS)
        finally:
            child.kill()
    output, _ = exchange.result()
    return Exited(child.returncode, output)


def _processor_seconds(pid: int) -> float:
    with suppress(psutil.Error):  # It has only just exited.
        times = psutil.Process(pid).cpu_times()
        return times.user + times.system
    return 0.0
