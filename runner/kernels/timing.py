"""Where there are two ways to compute something: check each on the operator's device, and time it."""

import logging
import math
import time
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from contextvars import ContextVar
from dataclasses import dataclass

import torch
from torch import Tensor

from runner.kernels.capture import GraphRecorder, Work

logger = logging.getLogger(__name__)

_ROUNDS = 3  # timed calls in a row
_TURNS = 3  # that rivals take, so that a busy moment on the card harms each alike
_TIE = 1.05  # Times within this ratio are a tie, or noise would choose.


@dataclass(frozen=True)
class Trial:
    """What became of one way to compute something."""

    name: str
    kept: bool
    fault: str | None = None
    seconds: float | None = None
    rival_seconds: float | None = None  # of what runs without it

    @classmethod
    def judged(cls, name: str, fault: str | None) -> "Trial":
        """Kept if it is right."""
        return cls(name, not fault, fault)

    def __str__(self) -> str:
        if self.fault or not (self.seconds and self.rival_seconds):
            return self.fault or "right"
        times = f"{self.seconds * 1000:.3g} ms against {self.rival_seconds * 1000:.3g} ms"
        return f"right, {times}" if self.kept else f"right but not the fastest, {times}"


_trials: ContextVar[list[Trial] | None] = ContextVar("trials", default=None)


@contextmanager
def gathered_trials() -> Iterator[list[Trial]]:
    """The trials that this thread reports inside the block."""
    trials: list[Trial] = []
    token = _trials.set(trials)
    try:
        yield trials
    finally:
        _trials.reset(token)


def report(trial: Trial) -> bool:
    """Log `trial`, and return whether it is kept."""
    level = logging.WARNING if trial.fault else logging.DEBUG
    logger.log(level, "Running %s %s: %s", "with" if trial.kept else "without", trial.name, trial)
    trials = _trials.get()
    if trials is not None:
        trials.append(trial)
    return trial.kept


def mismatch(run: Callable[[], Tensor], expected: Tensor, tolerance: float) -> str | None:
    """Why `run` does not give `expected`; None if its error is within `tolerance` of their spread."""
    try:
        actual, expected = run().float().to(expected.device), expected.float()
        if actual.shape != expected.shape:
            return f"it gave the shape {tuple(actual.shape)}, not {tuple(expected.shape)}"
        error = float((actual - expected).norm() / expected.norm().clamp(min=1e-12))
    except Exception as failure:
        return raised(failure)
    return None if error <= tolerance else f"it is off by {error:.2g}, over the limit of {tolerance:g}"


def raised(error: Exception) -> str:
    return f"it raised {type(error).__name__}: {next(iter(str(error).strip().splitlines()), '')[:300]}"


def fastest(
    candidates: Mapping[str, Callable[[], Tensor]],
    expected: Tensor,
    tolerance: float,
    *,
    replayed: bool = True,
) -> str | None:
    """The winner of their `race`."""
    return race(candidates, expected, tolerance, replayed=replayed)[0]


@torch.inference_mode()
def race(
    candidates: Mapping[str, Callable[[], Tensor]],
    expected: Tensor,
    tolerance: float,
    *,
    replayed: bool = True,
) -> tuple[str | None, dict[str, float]]:
    """The fastest candidate that gives `expected`, or the earlier one in a tie, and the seconds of each.

    With `replayed`, a card's candidates are timed in a CUDA graph, as a step runs them.
    """
    faults = {name: mismatch(run, expected, tolerance) for name, run in candidates.items()}
    right: dict[str, Work] = {name: run for name, run in candidates.items() if not faults[name]}
    times: dict[str, float] = {}
    for turn in range(_TURNS if len(right) > 1 else 0):
        for name in list(right):
            try:
                if turn == 0 and replayed and expected.is_cuda:
                    right[name] = GraphRecorder(expected.device)(right[name])
                times[name] = min(times.get(name, math.inf), seconds(right[name], expected.device))
            except Exception as error:
                faults[name] = raised(error)
                del right[name]
                times.pop(name, None)

    good_enough = _TIE * min(times.values(), default=0)
    best = next((name for name in right if times.get(name, 0) <= good_enough), None)
    for name, fault in faults.items():
        rival = min((each for other, each in times.items() if other != name), default=None)
        report(Trial(name, name == best, fault, times.get(name), rival))
    return best, times


def seconds(work: Work, device: torch.device, first: torch.device | None = None) -> float:
    """The least time of a few calls of `work`, which ends on `device` and may start on another card.

    A card times them itself, with nothing left in its L2. They are queued together, so it need not wait.
    """
    work()
    if device.type != "cuda":
        return min(_host_seconds(work) for _ in range(_ROUNDS))
    stream = torch.cuda.current_stream(device)
    filler = torch.empty(
        torch.cuda.get_device_properties(device).L2_cache_size, dtype=torch.int16, device=device
    )
    pairs = [[torch.cuda.Event(enable_timing=True) for _ in range(2)] for _ in range(_ROUNDS)]
    for start, end in pairs:
        filler.zero_()
        start.record(stream)
        start.wait(torch.cuda.current_stream(first or device))
        work()
        end.record(stream)
    stream.synchronize()
    return float(min(start.elapsed_time(end) for start, end in pairs)) / 1000


def _host_seconds(work: Work) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start
