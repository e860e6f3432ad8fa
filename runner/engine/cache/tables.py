"""Which blocks and states each sequence holds: growth, windows, forks and copy on write."""

from runner.engine.cache.layout import CacheLayout, Held, StateSlots, Table
from runner.engine.cache.pool import BlockPool
from runner.engine.cache.prefixes import Prefixes
from runner.engine.cache.states import RecurrentStates
from runner.engine.sequence import Sequence


class BlockTables:
    """Keeps every sequence's `tables` and `states` in step with its tokens."""

    def __init__(self, layout: CacheLayout, *, share_prefixes: bool = True) -> None:
        self.layout = layout
        self.block_size = layout.block_size
        self.pool = BlockPool(layout.blocks)
        self.states = RecurrentStates(layout.state_slots, layout.block_size)
        self.prefixes = Prefixes(layout, self.pool, self.states, shared=share_prefixes)
        self._share_prefixes = share_prefixes
        self._copies: list[tuple[int, int]] = []

    def adopt_prefix(self, sequence: Sequence) -> None:
        """Give a sequence that holds nothing the longest cached prefix whose logits it can spare."""
        self._take(sequence, self.prefixes.find(sequence, sequence.first_output))

    def is_ready(self, sequence: Sequence) -> bool:
        """Whether it needs no `reserve` for the tokens that it has, as in most of a stream's steps."""
        length = len(sequence.tokens)
        return length == sequence.computed or length <= sequence.writable

    def reserve(self, sequence: Sequence, length: int, *, neighbours: int = 0) -> bool:
        """Make room for its next step towards `length`, if that many neighbours can still grow by a block.

        Full attention takes all its blocks at once, and a window those of one step.
        """
        layout = self.layout
        if length > sequence.writable or neighbours:
            self._leave_windows(sequence)
            step_end = min(length, sequence.computed + layout.step_tokens)
            ends = [layout.blocks_for(step_end if window else length) for window in layout.windows]
            spare = neighbours * len(ends)
            if neighbours and step_end < length:  # it should not start what it has no room to finish
                held = sum(
                    max(end, table.end) - table.first
                    for end, table in zip(ends, self._tables(sequence), strict=True)
                )
                spare += max(0, layout.most_held(length, layout.step_tokens) - held)
            if not self._grow(sequence, ends, spare):
                return False
        return True

    def reserve_saved(self, sequence: Sequence, length: int) -> bool:
        """Give a sequence that holds nothing the room for a saved cache of its first `length` tokens."""
        layout = self.layout
        if layout.state_slots and not self.states.pool.free:
            return False
        boundary = min(length, sequence.first_output) // self.block_size * self.block_size
        sequence.tables = tuple(
            Table(first=layout.first_needed(group, boundary)) for group in range(len(layout.windows))
        )
        if not self._grow(sequence, [layout.blocks_for(length)] * len(layout.windows), 0):
            sequence.tables = ()
            return False
        self.prefixes.mark_prompt(sequence)
        sequence.computed, sequence.writable = length, 0
        if layout.state_slots:
            sequence.states[length] = self.states.pool.allocate()
        return True

    def to_save(self, sequence: Sequence) -> Held:
        """What a sequence that has just been computed needs, to give its last token's logits again."""
        if not self.layout.state_slots:
            return Held(sequence.computed, sequence.tables)
        # A block boundary is better, because other sequences can then go on from there too.
        count = self.prefixes.hashed(sequence, sequence.computed - 1)
        if count and (slot := self.states.find(sequence.block_hashes[count - 1])) is not None:
            return Held(count * self.block_size, sequence.tables, slot)
        length = self._resumable(sequence, sequence.computed - 1)
        return Held(length, sequence.tables, sequence.states.get(length))

    def take_copies(self) -> list[tuple[int, int]]:
        """The (source, target) copies that `reserve` has asked for since the last call."""
        copies, self._copies = self._copies, []
        return copies

    def state_slots(self, sequence: Sequence, stop: int) -> StateSlots | None:
        return self.states.plan(sequence, stop) if self.layout.state_slots else None

    def advance(self, sequence: Sequence, stop: int, slots: StateSlots | None) -> None:
        sequence.computed = stop
        if slots:
            self.states.advance(sequence, slots)
        self.publish(sequence)

    def publish(self, sequence: Sequence) -> None:
        """Offer its newly filled blocks to later sequences."""
        if sequence.computed // self.block_size > sequence.published:
            count = self.prefixes.hashed(sequence, min(sequence.computed, sequence.known))
            for group, table in enumerate(sequence.tables):
                for index in range(max(sequence.published, table.first), count):
                    self.pool.set_hash(
                        table.blocks[index - table.first], (group, sequence.block_hashes[index])
                    )
            if sequence.states and count > sequence.published:
                self.states.publish(sequence, count)
            sequence.published = count

    def share(self, parent: Sequence, child: Sequence) -> None:
        """Let `child`, which holds nothing and begins with the same tokens, use what `parent` computed."""
        # Where blocks only count memory, the child's copy will need a count of its own.
        if self._share_prefixes:
            end = self.layout.blocks_for(parent.computed)
            self._hold(child, tuple(Table(table.between(0, end), table.first) for table in parent.tables))
        self.states.take(child, {at: slot for at, slot in parent.states.items() if at <= parent.computed})
        child.block_hashes, child.checkpoints = list(parent.block_hashes), set(parent.checkpoints)
        child.computed, child.published, child.long_rope = parent.computed, parent.published, parent.long_rope
        parent.writable = 0

    def rewind(self, sequence: Sequence, length: int) -> None:
        """Forget what was computed from position `length` on.

        Windows and states cannot go on from everywhere. It then goes further back, to the latest position
        from which it can, by itself or from the prefix cache.
        """
        length = min(sequence.computed, length)
        own = self._resumable(sequence, length)
        if own < length and (cached := self.prefixes.find(sequence, length)).length > own:
            self._cut(sequence, 0)
            self._take(sequence, cached)
        else:
            self._cut(sequence, own)

    def truncate(self, sequence: Sequence, length: int) -> None:
        del sequence.tokens[length:]
        del sequence.block_hashes[length // self.block_size :]
        sequence.checkpoints = {position for position in sequence.checkpoints if position <= length}
        self.rewind(sequence, length)

    def _tables(self, sequence: Sequence) -> tuple[Table, ...]:
        return sequence.tables or (Table(),) * len(self.layout.windows)

    def _resumable(self, sequence: Sequence, length: int) -> int:
        if self.layout.state_slots:
            length = max((position for position in sequence.states if position <= length), default=0)
        left = (
            table.first > self.layout.first_needed(group, length)
            for group, table in enumerate(sequence.tables)
        )
        return 0 if any(left) else length

    def _cut(self, sequence: Sequence, length: int) -> None:
        end = self.layout.blocks_for(length)
        # Position by position, so that all groups of a prefix outlast its tail.
        dropped = [
            (index, block)
            for table in sequence.tables
            for index, block in enumerate(table.between(end, table.end), max(end, table.first))
        ]
        self.pool.release([block for _, block in sorted(dropped)])
        sequence.tables = tuple(
            Table(table.between(0, end), table.first) for table in sequence.tables if length
        )
        sequence.computed, sequence.writable = length, 0
        sequence.published = min(sequence.published, length // self.block_size)
        self.states.rewind(sequence)

    def _take(self, sequence: Sequence, held: Held) -> None:
        self._hold(sequence, held.tables)
        self.states.take(sequence, {} if held.state is None else {held.length: held.state})
        sequence.computed, sequence.published = held.length, held.length // self.block_size

    def _hold(self, sequence: Sequence, tables: tuple[Table, ...]) -> None:
        sequence.tables = tables
        for table in tables:
            self.pool.hold(table.blocks)

    def _leave_windows(self, sequence: Sequence) -> None:
        tables = list(sequence.tables)
        for group, table in enumerate(tables):
            if (first := self.layout.first_kept(group, sequence.computed)) > table.first:
                self.pool.release(table.between(0, first))
                tables[group] = Table(table.between(first, table.end), first)
                for index in range(table.first, min(first, sequence.published)):
                    if not self.prefixes.is_wanted(sequence, group, index):
                        self.pool.demote((group, sequence.block_hashes[index]))
        sequence.tables = tuple(tables)

    def _grow(self, sequence: Sequence, ends: list[int], spare: int) -> bool:
        """Make each table writable from `computed` up to its end, or change nothing."""
        tables, index = self._tables(sequence), sequence.computed // self.block_size
        missing = [max(0, end - table.end) for end, table in zip(ends, tables, strict=True)]
        begun = (block for table in tables for block in table.between(index, index + 1))
        if sum(missing) + sum(self.pool.holders(block) > 1 for block in begun) + spare > self.pool.free:
            return False
        sequence.tables = tuple(
            Table(
                (
                    *table.between(0, index),
                    *map(self._own, table.between(index, index + 1)),
                    *table.between(index + 1, table.end),
                    *(self.pool.allocate() for _ in range(count)),
                ),
                table.first,
            )
            for table, count in zip(tables, missing, strict=True)
        )
        sequence.writable = min(table.end for table in sequence.tables) * self.block_size
        return True

    def _own(self, block: int) -> int:
        if self.pool.holders(block) == 1:
            self.pool.forget_hash(block)  # a truncated sequence writes into a block that was once full
            return block
        self._copies.append((block, copy := self.pool.allocate()))
        self.pool.release([block])
        return copy
