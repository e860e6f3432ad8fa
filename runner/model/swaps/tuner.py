"""The one way that a swap is made, on any device: apply it, probe the model, and keep or undo it."""

from collections.abc import Callable
from contextlib import ExitStack

from runner.kernels.timing import Trial, raised, report

# Changes the model, and puts on the stack what undoes that. False if it found nothing to change.
Swap = Callable[[ExitStack], bool]


class Tuner:
    """`fault` probes the model as it now is. `kept` names the swaps that have stayed."""

    def __init__(self, fault: Callable[[], str | None]) -> None:
        self.kept: list[str] = []
        self._fault = fault

    def attempt(self, name: str, swap: Swap) -> bool:
        """Keep `swap` if the model is still right.

        It is not timed. A fusion does the same work in fewer launches, and a timing would only add the
        chance that another process on the card decides against it.
        """
        with ExitStack() as undo:
            try:
                if not swap(undo):
                    return False
                fault = self._fault()
            except Exception as error:  # A model's own code may trip over a swapped module in any way.
                fault = raised(error)
            if not report(Trial.judged(name, fault)):
                return False
            undo.pop_all()
        self.kept.append(name)
        return True
