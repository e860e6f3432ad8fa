"""Turn a step's logits into tokens for each sequence, and verify its draft tokens on the way.

A draft only ever decides whether the next row's logits are valid, never what is drawn, so the output is
the one that the same seed gives without drafts.
"""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from torch import Tensor

from runner.kernels.transfer import Mark, upload
from runner.sampling import device, host
from runner.sampling.state import Draw, SamplingState

Outcome = Draw | Exception  # a row that cannot be drawn from gets its exception in place of a draw


class Pick(NamedTuple):
    """One sequence's wish: a token from `row`, and one from each next row while its drafts come true."""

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
        if logits.is_cpu if batched is None else not batched:
            rows = logits.detach().numpy()
            with np.errstate(all="ignore"):
                self._outcomes = [_draw_on_host(rows, pick) for pick in picks]
        elif (error := self._queue(logits)) and len(picks) == 1:
            self._outcomes = [[error]]
        elif error:  # as for want of memory; one at a time may work
            self._outcomes = [wait_for(Draws(logits, [pick], batched=True), logits)[0] for pick in picks]

    def read(self) -> list[list[Outcome]]:
        """Each pick's draws, of which only the last may be an exception. The device must be past them."""
        if self._queued is None:
            return self._outcomes
        if self.ids is not None:
            return [[outcome] for outcome in self._queued.read()]
        rows, outcomes = iter(self._queued.read()), []
        for pick in self._picks:
            own = [next(rows)]
            for position, draft in enumerate(pick.drafts, start=1):
                following = next(rows)
                if len(own) == position and isinstance(own[-1], Draw) and own[-1].token == draft:
                    own.append(following)
            outcomes.append(own)
        return outcomes

    def _queue(self, logits: Tensor) -> Exception | None:
        """Every draft's row is drawn from too, as if the drafts before it had come true."""
        states, rows = list[SamplingState](), list[int]()
        for state, row, drafts in self._picks:
            states.append(state)
            for draft in drafts:
                states.append(states[-1].supposing(draft))
            rows += range(row, row + len(drafts) + 1)
        try:
            in_order = rows == list(range(rows[0], rows[0] + len(rows)))
            picked = logits[rows[0] : rows[-1] + 1] if in_order else logits[upload(rows, logits.device)]
            self._queued = device.QueuedDraws(picked, states)
        except Exception as error:
            return error.with_traceback(None)  # which would keep the attempt's tensors
        self.ids = self._queued.ids if len(rows) == len(self._picks) else None
        return None


def sample(logits: Tensor, states: Sequence[SamplingState], *, batched: bool | None = None) -> list[Outcome]:
    """Draw a token from each row of `logits`, and wait for them."""
    draws = Draws(logits, [Pick(state, row) for row, state in enumerate(states)], batched=batched)
    return [outcome for (outcome,) in wait_for(draws, logits)]


def wait_for(draws: Draws, logits: Tensor) -> list[list[Outcome]]:
    Mark(logits.device).wait()
    return draws.read()


def _draw_on_host(logits: host.Floats, pick: Pick) -> list[Outcome]:
    state, outcomes = pick.state, list[Outcome]()
    try:
        for offset, draft in enumerate((*pick.drafts, None)):
            outcomes.append(draw := host.draw(logits[pick.row + offset], state))
            if draw.token != draft:
                break
            state = state.supposing(draw.token, draw.mu)
    except Exception as error:
        outcomes.append(error)
    return outcomes
