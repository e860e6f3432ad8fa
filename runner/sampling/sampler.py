"""Turn a step's logits into tokens for each sequence, and verify its draft tokens on the way.

A draft only ever decides whether the next row's logits are valid, never what is drawn, so the output is
the one that the same seed gives without drafts.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from runner.kernels.transfer import Mark
from runner.sampling import device, host
from runner.sampling.state import Draw, SamplingState

Outcome = Draw | Exception  # a row that cannot be drawn from gets its exception in place of a draw


class Pick(NamedTuple):
    """Draw a token from `row`, and one from each next row for as long as they equal the draft tokens."""

    state: SamplingState
    row: int
    drafts: tuple[int, ...] = ()


class Draws:
    """Draws from `logits` ([rows, vocab], float32), changing no argument. On a device it only queues them."""

    def __init__(self, logits: Tensor, picks: Sequence[Pick], *, batched: bool | None = None) -> None:
        self.ids: Tensor | None = None  # [picks], on the device, if each pick draws exactly one token there
        self._picks = picks
        self._queued: device.QueuedDraws | None = None
        self._outcomes: list[list[Outcome]] = []
        if not picks:
            return
        if batched is None:
            batched = not logits.is_cpu
        if not batched:
            rows = logits.detach().numpy()
            with np.errstate(all="ignore"):
                self._outcomes = [_draw_on_host(rows, pick) for pick in picks]
            return
        error = self._queue(logits)
        if error is None:
            return
        if len(picks) == 1:
            self._outcomes = [[error]]
            return
        for pick in picks:  # If memory ran out, one at a time may work.
            self._outcomes += wait_for(Draws(logits, [pick], batched=True), logits)

    def read(self) -> list[list[Outcome]]:
        """Each pick's draws, of which only the last may be an exception. The device must be past them."""
        if self._queued is None:
            return self._outcomes
        rows = self._queued.read()
        if len(rows) == len(self._picks):
            return [[outcome] for outcome in rows]
        outcomes, start = [], 0
        for pick in self._picks:
            stop = start + len(pick.drafts) + 1
            outcomes.append(_verified(rows[start:stop], pick.drafts))
            start = stop
        return outcomes

    def _queue(self, logits: Tensor) -> Exception | None:
        """Every draft's row is drawn from too, as if the drafts before it had been accepted."""
        states: list[SamplingState] = []
        rows: list[int] = []
        for state, row, drafts in self._picks:
            states.append(state)
            for draft in drafts:
                states.append(states[-1].supposing(draft))
            rows += range(row, row + len(drafts) + 1)
        try:
            self._queued = device.QueuedDraws(logits[device.row_index(rows, logits.device)], states)
        except Exception as error:
            return error.with_traceback(None)  # which would keep the attempt's tensors
        if len(rows) == len(self._picks):
            self.ids = self._queued.ids
        return None


def sample(logits: Tensor, states: Sequence[SamplingState], *, batched: bool | None = None) -> list[Outcome]:
    """Draw a token from each row of `logits`, and wait for them."""
    draws = Draws(logits, [Pick(state, row) for row, state in enumerate(states)], batched=batched)
    return [outcome for (outcome,) in wait_for(draws, logits)]


def wait_for(draws: Draws, logits: Tensor) -> list[list[Outcome]]:
    Mark(logits.device).wait()
    return draws.read()


def _verified(outcomes: list[Outcome], drafts: tuple[int, ...]) -> list[Outcome]:
    """The draws up to the first that differs from its draft token. Later rows followed a wrong token."""
    for position, draft in enumerate(drafts):
        outcome = outcomes[position]
        if not isinstance(outcome, Draw) or outcome.token != draft:
            return outcomes[: position + 1]
    return outcomes


def _draw_on_host(logits: host.Floats, pick: Pick) -> list[Outcome]:
    state = pick.state
    outcomes: list[Outcome] = []
    try:
        for offset, draft in enumerate((*pick.drafts, None)):
            draw = host.draw(logits[pick.row + offset], state)
            outcomes.append(draw)
            if draw.token != draft:
                break
            state = state.supposing(draw.token, draw.mu)
    except Exception as error:
        outcomes.append(error)
    return outcomes
