"""Times each step by the device's own clock, for the cost model."""

import time

import torch

from runner.batching.launched import LaunchedStep
from runner.engine.cost import StepCost
from runner.kernels.transfer import Mark

_LEAST_PATIENCE = 0.002  # seconds


class StepTimer:
    """In an unbroken run of steps, each is timed from the end of the one before, host's work included."""

    def __init__(self, cost: StepCost) -> None:
        self.device: torch.device | None = None  # where logits arrive, once some have
        self.patience = _LEAST_PATIENCE  # seconds that it is worth waiting for a mask or a context
        self.patient_until = 0.0
        self._cost = cost
        self._last_end: Mark | None = None

    def begin(self, step: LaunchedStep) -> None:
        step.began = self._last_end or self._mark()

    def end(self, step: LaunchedStep) -> None:
        """Once all of the step's work is queued."""
        step.ended = self._mark()
        self._last_end = step.ended

    def pause(self) -> None:
        """The time since the last step's end is no part of the next step."""
        self._last_end = None

    def observe(self, step: LaunchedStep) -> None:
        """Once the device has finished the step."""
        if step.work is None or step.began is None or step.ended is None:
            return
        seconds = step.ended.seconds_since(step.began)
        self._cost.observe(step.work, seconds)
        self.patience = max(_LEAST_PATIENCE, seconds / 2)
        self.patient_until = time.monotonic() + self.patience

    def _mark(self) -> Mark | None:
        return None if self.device is None else Mark(self.device)
