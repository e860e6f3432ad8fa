"""A step from its launch until the host has its results."""

from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

import torch
from torch import Tensor

from runner.batching.messages import FromEngine
from runner.batching.running import RunningChoice, RunningRequest
from runner.engine.cost import Work
from runner.kernels.transfer import Mark
from runner.sampling.sampler import Draws, Outcome, Pick


class NextLogits(NamedTuple):
    """Where a choice's next token is drawn from: `logits[row]`, and a further row for each draft token."""

    choice: RunningChoice
    logits: Tensor
    row: int
    drafts: tuple[int, ...] = ()

    def copied(self) -> "NextLogits":
        """With a copy of its own row, so that waiting for a mask does not keep the whole step's logits."""
        if len(self.logits) > 1:
            with suppress(torch.OutOfMemoryError):
                return NextLogits(self.choice, self.logits[self.row : self.row + 1].clone(), 0)
        return self


@dataclass
class LaunchedStep:
    """A step that the device may still be running."""

    at: float  # when it was launched, by the host's clock
    work: Work | None = None  # None if its time says nothing about other steps
    began: Mark | None = None
    ended: Mark | None = None
    sampled: list[NextLogits] = field(default_factory=list)
    # Their tensors are on the way from the device, so they are posted when the step has ended.
    prompt_messages: list[tuple[RunningRequest, FromEngine]] = field(default_factory=list)
    _draws: list[Draws] = field(default_factory=list)

    def sample(self, rows: Sequence[NextLogits]) -> None:
        """Launch the draws. Their logits are one tensor, unless a pass was split or a mask was late."""
        by_tensor: dict[int, list[NextLogits]] = {}
        for row in rows:
            by_tensor.setdefault(id(row.logits), []).append(row)
        for group in by_tensor.values():
            picks = [Pick(each.choice.state, each.row, each.drafts) for each in group]
            self._draws.append(Draws(group[0].logits, picks))
            self.sampled += group

    @property
    def ids(self) -> Tensor | None:
        """The drawn ids, in the order of `sampled`, if the next step can take them from the device."""
        return self._draws[0].ids if len(self._draws) == 1 else None

    def wait(self) -> list[list[Outcome]]:
        """The draws for each of `sampled`. This is a step's one synchronisation with the device."""
        if self.ended is not None:
            self.ended.wait()
        return [outcomes for draws in self._draws for outcomes in draws.read()]
