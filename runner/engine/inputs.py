"""What a request brings to the forward pass besides its token ids. All of it changes the cached keys."""

from bisect import bisect_left, bisect_right
from dataclasses import dataclass, replace
from functools import cached_property
from itertools import accumulate
from operator import attrgetter
from typing import Any, Literal

import numpy as np

# The layers in which an image's tokens also attend to its later ones, as Gemma's do.
Bidirectional = Literal["none", "sliding", "all"]


@dataclass(frozen=True, eq=False)
class Embeddings:
    """An image's features, which replace the input embeddings of its placeholder tokens."""

    positions: np.ndarray  # of the placeholders, ascending. Other tokens may lie between them.
    digest: bytes  # names the image in the block hashes
    # M-RoPE: [axes, tokens], counted from the rotary position of `start`. None counts on, as text does.
    rotary_offsets: np.ndarray | None = None
    bidirectional: Bidirectional = "none"
    input_id: int | None = None  # what the model is given in place of the placeholder's own id
    image: Any = None  # In a sequence: what the tower computes the features from.
    rows: Any = None  # In a span: the features that it reads, [placeholders, 1 + deepstack layers, hidden].

    @cached_property
    def start(self) -> int:
        return int(self.positions[0])

    @cached_property
    def stop(self) -> int:
        return int(self.positions[-1]) + 1

    @property
    def rotary_shift(self) -> int:
        """What it adds to the rotary position of every later token, which goes on from the largest offset."""
        if self.rotary_offsets is None:
            return 0
        return int(self.rotary_offsets.max()) + 1 - len(self.positions)

    def within(self, start: int, stop: int) -> slice:
        """Which of its placeholders lie from position `start` to `stop`."""
        first, end = self.positions.searchsorted([start, stop]).tolist()
        return slice(first, end)


@dataclass(frozen=True)
class LoadedAdapter:
    """A LoRA adapter whose weights are beside the model's."""

    index: int  # among those that the model has room for
    digest: bytes  # names its content in the block hashes


@dataclass(frozen=True, eq=False)
class RequestInputs:
    """One sequence's own inputs. Each of its spans carries the part that it needs."""

    embeddings: tuple[Embeddings, ...] = ()  # in order, and not overlapping
    rotary_shift: int = 0  # of all tokens, from embeddings that lie before these
    adapter: LoadedAdapter | None = None
    # Only for an encoder, which caches nothing.
    token_types: tuple[int, ...] = ()  # BERT's segment ids; none if all are 0
    unpooled_tokens: int = 0  # A prompt at the start may be left out of the pooling.

    def between(self, start: int, stop: int) -> "RequestInputs":
        """Without the embeddings that the positions from `start` to `stop` do not touch."""
        if not self.embeddings:
            return self
        touched = self._touched(start, stop)
        shift = self._rotary_shifts[touched.start]
        return replace(self, embeddings=self.embeddings[touched], rotary_shift=shift)

    def without_files(self) -> "RequestInputs":
        """Enough to find the cached blocks, but not to compute them again."""
        return replace(self, embeddings=tuple(replace(run, image=None) for run in self.embeddings))

    def digest(self, start: int, stop: int) -> bytes:
        """What the hash of the block with these positions must cover."""
        touched = self.embeddings[self._touched(start, stop)]
        images = b"".join(run.start.to_bytes(8) + run.digest for run in touched)
        return images if self.adapter is None else images + self.adapter.digest

    def indivisible_at(self, position: int) -> Embeddings | None:
        """The image that a chunk may not end in, if `position` would cut one: its tokens see each other."""
        for run in self.embeddings[self._touched(position, position)]:
            if run.bidirectional != "none":
                return run
        return None

    def rotary_positions(self, start: int, stop: int) -> np.ndarray:
        """[axes, tokens] for the positions from `start` to `stop`. Text has one axis."""
        positions = np.arange(start, stop)
        rotary = positions[None] + self.rotary_shift
        for run, shift in zip(self.embeddings, self._rotary_shifts, strict=False):
            if run.rotary_offsets is None:
                continue
            if len(rotary) == 1:
                rotary = rotary.repeat(len(run.rotary_offsets), axis=0)
            inside = run.within(start, stop)
            rotary[:, run.positions[inside] - start] = run.start + shift + run.rotary_offsets[:, inside]
            rotary[:, positions >= run.stop] += run.rotary_shift
        return rotary

    @cached_property
    def _rotary_shifts(self) -> list[int]:
        """Before each of the embeddings, and after the last."""
        return list(accumulate((run.rotary_shift for run in self.embeddings), initial=self.rotary_shift))

    def _touched(self, start: int, stop: int) -> slice:
        """The embeddings that end after `start` and begin before `stop`."""
        first = bisect_right(self.embeddings, start, key=attrgetter("stop"))
        end = bisect_left(self.embeddings, stop, key=attrgetter("start"))
        return slice(first, end)


def adapter_of(inputs: RequestInputs | None) -> LoadedAdapter | None:
    return None if inputs is None else inputs.adapter


def with_adapter(inputs: RequestInputs | None, adapter: LoadedAdapter | None) -> RequestInputs | None:
    """A request with neither keeps no inputs of its own."""
    if adapter is None:
        return inputs
    return replace(inputs or RequestInputs(), adapter=adapter)
