"""The one way that a swap is made, on any device: apply it, probe the model, time it, and keep or undo it."""

from collections.abc import Callable
from contextlib import ExitStack, suppress

from runner.kernels.timing import Trial, raised, report

# Changes the model, and puts on the stack what undoes that. False if it found nothing to change.
Swap = Callable[[ExitStack], bool]


class Tuner:
    """`fault` probes the model as it now is. `kept` names the swaps that have stayed."""

    def __init__(self, fault: Callable[[], str | None]) -> None:
        self.kept: list[str] = []
        self._fault = fault
        self._seconds: Callable[[], float] | None = None
        self._latest: float | None = None

    def time_with(self, seconds: Callable[[], float]) -> None:
        """From now on `seconds` times a step with each swap, unless it fails even without one."""
        with suppress(Exception):
            self._latest, self._seconds = seconds(), seconds

    def attempt(self, name: str, swap: Swap) -> bool:
        """Keep `swap` if the model is still right, and no slower."""
        with ExitStack() as undo:
            try:
                if not swap(undo):
                    return False
                fault = self._fault()
                seconds = self._seconds() if self._seconds and not fault else None
            except Exception as error:  # A model's own code may trip over a swapped module in any way.
                fault, seconds = raised(error), None
            if not report(Trial.judged(name, fault, seconds, self._latest)):
                return False
            undo.pop_all()
        self.kept.append(name)
        self._latest = seconds
        return True
