"""What a request brings to the forward pass besides its token ids. All of it changes the cached keys."""

from dataclasses import dataclass, replace
from typing import Any

import numpy as np


@dataclass(frozen=True, eq=False)
class Embeddings:
    """Input embeddings that replace those of the tokens from `start` on, as an image's do."""

    start: int
    rows: Any  # a tensor, [tokens, hidden]
    digest: bytes  # names the rows and their rotary offsets in the block hashes
    # [axes, tokens], counted from the rotary position of `start`. None counts on, as text does.
    rotary_offsets: np.ndarray | None = None

    @property
    def stop(self) -> int:
        return self.start + len(self.rows)

    @property
    def rotary_shift(self) -> int:
        """What it adds to the rotary position of every later token, which goes on from the largest offset."""
        if self.rotary_offsets is None:
            return 0
        return int(self.rotary_offsets.max()) + 1 - len(self.rows)


@dataclass(frozen=True, eq=False)
class RequestInputs:
    """One sequence's own inputs. Each of its spans carries the part that it needs."""

    embeddings: tuple[Embeddings, ...] = ()  # in order, and not overlapping
    rotary_shift: int = 0  # of all tokens, from embeddings that lie before these
    # Only for an encoder, which caches nothing.
    token_types: tuple[int, ...] = ()  # BERT's segment ids; none if all are 0
    unpooled_tokens: int = 0  # A prompt at the start may be left out of the pooling.

    def between(self, start: int, stop: int) -> "RequestInputs":
        """Without the embeddings that the positions from `start` to `stop` do not touch."""
        touched = tuple(run for run in self.embeddings if run.start < stop and start < run.stop)
        passed = sum(run.rotary_shift for run in self.embeddings if run.stop <= start)
        return replace(self, embeddings=touched, rotary_shift=self.rotary_shift + passed)

    def digest(self, start: int, stop: int) -> bytes:
        """What the hash of the block with these positions must cover."""
        touched = self.between(start, stop).embeddings
        return b"".join(run.start.to_bytes(8) + run.digest for run in touched)

    def rotary_positions(self, start: int, stop: int) -> np.ndarray:
        """[axes, tokens] for the positions from `start` to `stop`. Text has one axis."""
        positions = np.arange(start, stop)
        axes = [len(run.rotary_offsets) for run in self.embeddings if run.rotary_offsets is not None]
        rotary = np.tile(positions + self.rotary_shift, (max(axes, default=1), 1))
        shift = self.rotary_shift
        for run in self.embeddings:
            if run.rotary_offsets is None:
                continue
            inside = (run.start <= positions) & (positions < run.stop)
            rotary[:, inside] = run.start + shift + run.rotary_offsets[:, positions[inside] - run.start]
            rotary[:, positions >= run.stop] += run.rotary_shift
            shift += run.rotary_shift
        return rotary
