"""The prefix cache: finds a sequence's cached prefix, and chooses where it leaves state checkpoints.

Full attention can resume from any block boundary. A recurrent layer needs its state at that boundary, and a
sliding window the blocks just before it. Keeping those for every boundary would fill the cache, so they are
kept at a few checkpoints: a prompt's end, and the branch points where prompts stop sharing a prefix.
"""

from bisect import bisect_left
from collections import Counter
from collections.abc import Iterable

from runner.engine.cache.hashes import hash_blocks
from runner.engine.cache.pool import BlockPool
from runner.engine.cache.states import RecurrentStates
from runner.engine.layout import CacheLayout, Held, Table
from runner.engine.sequence import Sequence

_OPENING_TOKENS = 8  # a prompt's last ones open the reply, and the next turn may write them differently
_MOST_BRANCH_POINTS = 2  # in one span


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

        def is_missing(index: int) -> bool:
            return self._blocks.find((0, sequence.block_hashes[index])) is None

        count = self.hashed(sequence, sequence.first_output)
        return bisect_left(range(count), True, key=is_missing)

    def should_wait(self, sequence: Sequence, prompts: list[Sequence]) -> bool:
        """Whether one of the running `prompts` is about to cache a block or a checkpoint that it can use."""
        count = self.hashed(sequence, sequence.first_output)
        if not count:
            return False
        first_missing = self.cached_blocks(sequence)
        for prompt in prompts:
            # The blocks after which `prompt` has yet to leave something in the cache.
            coming = [at // self._layout.block_size - 1 for at in prompt.checkpoints if at > prompt.computed]
            if prompt.published <= first_missing < self.hashed(prompt, prompt.known):
                coming.append(first_missing)
            for index in coming:
                if index < count and prompt.block_hashes[index] == sequence.block_hashes[index]:
                    return True
        return False

    def find(self, sequence: Sequence, length: int) -> Held:
        """Its longest cached prefix within `length`.

        Where full attention has more of it than the other layers do, an earlier prompt branched off. That
        point becomes a checkpoint, and so does the prefix's own end.
        """
        hashes, block_size = sequence.block_hashes, self._layout.block_size
        matched = self.hashed(sequence, length)
        for group in self._full:
            matched = self._leading_blocks(group, hashes, matched)
        count = self._longest_resumable(hashes, matched)
        length = count * block_size
        self._add_checkpoints(sequence, [length, matched * block_size])

        tables = []
        for group in range(len(self._layout.windows)):
            first = self._layout.first_needed(group, length)
            found = (self._blocks.find((group, block_hash)) for block_hash in hashes[first:count])
            tables.append(Table(tuple(block for block in found if block is not None), first))
        state = self._states.find(hashes[count - 1]) if count else None
        return Held(length, tuple(tables), state)

    def forget(self, sequence: Sequence) -> None:
        """Take all that holds its tokens out of the prefix cache."""
        count = self.hashed(sequence, len(sequence.tokens))
        for block_hash in sequence.block_hashes[:count]:
            self._states.pool.forget(block_hash)
            for group in range(len(self._layout.windows)):
                self._blocks.forget((group, block_hash))

    def mark_prompt(self, sequence: Sequence) -> None:
        """Put checkpoints at its end, where the same prompt or the conversation's next turn will resume."""
        sequence.checkpoints.clear()
        self._add_checkpoints(sequence, [sequence.first_output, len(sequence.tokens) - _OPENING_TOKENS])

    def mark_branch_points(self, prompt: Sequence, stop: int, others: Iterable[Sequence]) -> None:
        """Put checkpoints where most of the `others` branch off from `prompt`, in its span up to `stop`."""
        if not self._needs_checkpoints:
            return
        block_size = self._layout.block_size
        end = self.hashed(prompt, min(stop + block_size, prompt.known))
        branch_points: Counter[int] = Counter()
        for other in others:
            if other.computed or other is prompt:
                continue
            common = self._common_blocks(prompt, other, prompt.published, end)
            if common > prompt.published and common * block_size <= stop:
                branch_points[common * block_size] += 1
        commonest = branch_points.most_common(_MOST_BRANCH_POINTS)
        self._add_checkpoints(prompt, [position for position, _ in commonest])

    def checkpoint_needs(self, sequence: Sequence, group: int, index: int) -> bool:
        """Whether a window needs that block to resume from one of the sequence's checkpoints."""
        layout = self._layout
        return any(
            layout.first_needed(group, at) <= index < at // layout.block_size for at in sequence.checkpoints
        )

    def _add_checkpoints(self, sequence: Sequence, positions: list[int]) -> None:
        """Each is rounded down to a block boundary."""
        if not self._needs_checkpoints:
            return
        for position in positions:
            count = self.hashed(sequence, max(0, position))
            if count:
                sequence.checkpoints.add(count * self._layout.block_size)

    def _common_blocks(self, prompt: Sequence, other: Sequence, first: int, end: int) -> int:
        """The first block from `first` on in which the two differ, or `end`."""

        def differs(index: int) -> bool:
            return prompt.block_hashes[index] != other.block_hashes[index]

        end = min(end, self.hashed(other, other.first_output))
        return first + bisect_left(range(first, end), True, key=differs)

    def _leading_blocks(self, group: int, hashes: list[bytes], most: int) -> int:
        """How many of the first `most` blocks the group has cached, without a gap."""
        for index in range(most):
            if self._blocks.find((group, hashes[index])) is None:
                return index
        return most

    def _longest_resumable(self, hashes: list[bytes], count: int) -> int:
        """The most blocks, up to `count`, after which the recurrent states and all windows can resume."""
        while count:
            if self._layout.state_slots and self._states.find(hashes[count - 1]) is None:
                count -= 1
                continue
            missing = self._missing_window_block(hashes, count)
            if missing is None:
                break
            count = missing
        return count

    def _missing_window_block(self, hashes: list[bytes], count: int) -> int | None:
        """The last block that a window would need to resume after `count` blocks, and that is not cached."""
        for group in self._windowed:
            first = self._layout.first_needed(group, count * self._layout.block_size)
            for index in reversed(range(first, count)):
                if self._blocks.find((group, hashes[index])) is None:
                    return index
        return None
