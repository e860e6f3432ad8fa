"""Finds cached prefixes, and chooses the state checkpoints at which a sequence leaves one behind.

Full attention can go on from any block boundary. A window or a recurrent state can only where the blocks
before that boundary, or the state at it, were kept. Keeping them everywhere would fill the cache.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable

from runner.engine.cache.hashes import hash_blocks
from runner.engine.cache.layout import CacheLayout, Held, Table
from runner.engine.cache.pool import BlockPool
from runner.engine.cache.states import RecurrentStates
from runner.engine.sequence import Sequence

_OPENING_TOKENS = 8  # a prompt's last ones open the reply, and the next turn may write them differently
_PARTINGS = 2  # in one span


class Prefixes:
    """Block `index` of `group` is found by `(group, block_hashes[index])`, and a state by the hash alone."""

    def __init__(
        self, layout: CacheLayout, blocks: BlockPool, states: RecurrentStates, *, shared: bool
    ) -> None:
        self._layout, self._blocks, self._states, self._shared = layout, blocks, states, shared
        self._full = [group for group, window in enumerate(layout.windows) if window is None]
        self._windowed = [group for group, window in enumerate(layout.windows) if window]
        self._needs_checkpoints = bool(self._windowed or layout.state_slots)

    def hashed(self, sequence: Sequence, length: int) -> int:
        """Work out the hashes of its full blocks within `length`, and return their number."""
        return hash_blocks(sequence, length, self._layout.block_size) if self._shared else 0

    def cached_blocks(self, sequence: Sequence) -> int:
        """About how many of its blocks have been computed, in time that hardly grows with the prompt."""
        hashes, count = sequence.block_hashes, self.hashed(sequence, sequence.first_output)
        return bisect_left(
            range(count), True, key=lambda index: self._blocks.find((0, hashes[index])) is None
        )

    def awaits(self, sequence: Sequence, prompts: list[Sequence]) -> bool:
        """Whether one of the running `prompts` is about to compute or keep something that it lacks."""
        size, own = self._layout.block_size, self.hashed(sequence, sequence.first_output)
        missing = self.cached_blocks(sequence)
        for prompt in prompts:
            coming = [position // size - 1 for position in prompt.checkpoints if position > prompt.computed]
            if prompt.published <= missing < self.hashed(prompt, prompt.known):
                coming.append(missing)
            if any(
                index < own and prompt.block_hashes[index] == sequence.block_hashes[index] for index in coming
            ):
                return True
        return False

    def find(self, sequence: Sequence, length: int) -> Held:
        """Its longest cached prefix within `length`. Marks where it ends, and where its full blocks do."""
        hashes, most = sequence.block_hashes, self.hashed(sequence, length)
        for group in self._full:
            most = next(
                (index for index in range(most) if self._blocks.find((group, hashes[index])) is None), most
            )
        count = most
        while count and (fewer := self._most_that_may_do(hashes, count)) < count:
            count = fewer
        length = count * self._layout.block_size
        self._mark(sequence, [length, most * self._layout.block_size])
        tables = []
        for group in range(len(self._layout.windows)):
            first = self._layout.first_needed(group, length)
            found = (self._blocks.find((group, block_hash)) for block_hash in hashes[first:count])
            tables.append(Table(tuple(block for block in found if block is not None), first))
        return Held(length, tuple(tables), self._states.find(hashes[count - 1]) if count else None)

    def forget(self, sequence: Sequence) -> None:
        """Take all that holds its tokens out of the prefix cache."""
        for block_hash in sequence.block_hashes[: self.hashed(sequence, len(sequence.tokens))]:
            self._states.pool.forget(block_hash)
            for group in range(len(self._layout.windows)):
                self._blocks.forget((group, block_hash))

    def mark_prompt(self, sequence: Sequence) -> None:
        """Its end is where the same prompt, or the conversation's next turn, will go on from."""
        sequence.checkpoints.clear()
        self._mark(sequence, [sequence.first_output, len(sequence.tokens) - _OPENING_TOKENS])

    def mark_partings(self, prompt: Sequence, stop: int, others: Iterable[Sequence]) -> None:
        """Mark where most of the `others` part from `prompt`, within its next span."""
        if not self._needs_checkpoints:
            return
        first, end = prompt.published, self.hashed(prompt, min(stop + self._layout.block_size, prompt.known))
        partings: Counter[int] = Counter()
        for other in others:
            if not other.computed and other is not prompt:
                own, theirs = prompt.block_hashes, other.block_hashes
                blocks = range(first, min(end, self.hashed(other, other.first_output)))
                common = first + bisect_left(blocks, True, key=lambda index: own[index] != theirs[index])
                if first < common and common * self._layout.block_size <= stop:
                    partings[common * self._layout.block_size] += 1
        self._mark(prompt, [position for position, _ in partings.most_common(_PARTINGS)])

    def is_wanted(self, sequence: Sequence, group: int, index: int) -> bool:
        """Whether a window needs that block to go on from one of the checkpoints."""
        layout = self._layout
        return any(
            layout.first_needed(group, at) <= index < at // layout.block_size for at in sequence.checkpoints
        )

    def _mark(self, sequence: Sequence, positions: list[int]) -> None:
        if self._needs_checkpoints:
            counts = (self.hashed(sequence, position) for position in positions if position > 0)
            sequence.checkpoints.update(count * self._layout.block_size for count in counts if count)

    def _most_that_may_do(self, hashes: list[bytes], count: int) -> int:
        """`count` if the states and windows can go on after that many blocks; else the next count to try."""
        if self._layout.state_slots and self._states.find(hashes[count - 1]) is None:
            return count - 1
        for group in self._windowed:
            for index in reversed(
                range(self._layout.first_needed(group, count * self._layout.block_size), count)
            ):
                if self._blocks.find((group, hashes[index])) is None:
                    return index
        return count
