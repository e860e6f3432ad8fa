"""The kinds of cache that a model has, as far as the engine must know them."""

from bisect import bisect_right
from dataclasses import dataclass
from typing import NamedTuple

# A window gives a block up this many blocks late, so that a sequence can be cut back a little for free.
_WINDOW_SLACK = 2
_SLOTS_FOR_EACH_SPARE = 10


class Window(NamedTuple):
    """A token sees `size` positions, its own included; if `chunked`, only those of its own chunk."""

    size: int
    chunked: bool = False

    def first_seen(self, position: int) -> int:
        if self.chunked:
            return position - position % self.size
        return max(0, position + 1 - self.size)


@dataclass(frozen=True)
class CacheLayout:
    """Layers form groups. All groups take blocks from one pool, and each has a table for each sequence."""

    blocks: int
    block_size: int
    windows: tuple[Window | None, ...] = (None,)  # of each group; None sees the whole sequence
    state_slots: int = 0  # each holds all recurrent layers' states, before and after one token
    step_tokens: int = 256  # the most that one step adds to a sequence

    @property
    def padding_block(self) -> int:
        """One past the pool's. Tokens that only fill up a step write to it."""
        return self.blocks

    @property
    def seats(self) -> int | None:
        """The most sequences that can run. Each holds one slot, and prefill and checkpoints get the rest."""
        if not self.state_slots:
            return None
        spare = max(1, self.state_slots // _SLOTS_FOR_EACH_SPARE)
        return max(1, self.state_slots - spare)

    def blocks_for(self, length: int) -> int:
        return -(-length // self.block_size)

    def first_needed(self, group: int, position: int) -> int:
        """The first block of a group's table that a sequence needs to go on from `position`."""
        window = self.windows[group]
        return window.first_seen(position) // self.block_size if window else 0

    def first_kept(self, group: int, position: int) -> int:
        """The first block of a group's table that a sequence at `position` still holds."""
        lagging_blocks = max(0, position // self.block_size - _WINDOW_SLACK)
        return self.first_needed(group, lagging_blocks * self.block_size)

    def most_held(self, length: int, step_tokens: int = 1) -> int:
        """The most blocks that a sequence holds on its way to `length`, in steps of that size."""
        slack = (_WINDOW_SLACK + 2) * self.block_size  # with a part of a block at each end
        blocks = 0
        for window in self.windows:
            tokens = length if window is None else min(length, window.size + slack + step_tokens)
            blocks += self.blocks_for(tokens)
        return blocks

    def longest(self, limit: int) -> int:
        """The longest sequence, up to `limit`, that fits."""
        lengths = range(1, limit + 1)
        return bisect_right(lengths, self.blocks, key=lambda length: self.most_held(length, self.step_tokens))

    def tokens(self, length: int) -> int:
        """How many tokens fit, in sequences of `length`. Without windows the length makes no difference."""
        full_blocks = self.blocks * self.blocks_for(length) // self.most_held(length)
        return full_blocks * self.block_size


class Table(NamedTuple):
    """A sequence's blocks in one group. Those before number `first` have left the window."""

    blocks: tuple[int, ...] = ()
    first: int = 0

    @property
    def end(self) -> int:
        return self.first + len(self.blocks)

    def between(self, first: int, end: int) -> tuple[int, ...]:
        """Those that it has of the sequence's blocks from number `first` up to number `end`."""
        return self.blocks[max(0, first - self.first) : max(0, end - self.first)]


class StateSlots(NamedTuple):
    """The ids of the states that a span reads and writes; see `states.py`."""

    source: int | None  # None at the start of a sequence
    target: int  # after its last token
    kept: tuple[tuple[int, int], ...] = ()  # (position, state) of each checkpoint on the way


class Held(NamedTuple):
    """All that is cached of a sequence's first `length` tokens."""

    length: int
    tables: tuple[Table, ...]
    state: int | None = None
