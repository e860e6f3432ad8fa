"""Which blocks and states each sequence holds: growth, windows, forks and copy on write."""

from runner.engine.cache.pool import BlockPool
from runner.engine.cache.prefixes import Prefixes
from runner.engine.cache.states import RecurrentStates
from runner.engine.layout import CacheLayout, Held, StateSlots, Table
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
        """Give a sequence that holds nothing its longest cached prefix before the first logits it wants."""
        self._take(sequence, self.prefixes.find(sequence, sequence.first_output))

    def is_ready(self, sequence: Sequence) -> bool:
        """Whether it needs no `reserve` for the tokens that it has, as in most of a stream's steps."""
        length = len(sequence.tokens)
        return length == sequence.computed or length <= sequence.writable

    def reserve(self, sequence: Sequence, length: int, *, neighbours: int = 0) -> bool:
        """Take the blocks for its next step towards `length`, if that many neighbours can still grow by one.

        Full attention takes all its blocks at once, and a window those of one step.
        """
        if length <= sequence.writable and not neighbours:
            return True
        layout = self.layout
        self._slide_windows(sequence)
        step_end = min(length, sequence.computed + layout.step_tokens)
        ends = [layout.blocks_for(step_end if window else length) for window in layout.windows]
        spare = neighbours * len(ends)
        if neighbours and step_end < length:  # it should not start what it has no room to finish
            held = 0
            for end, table in zip(ends, self._tables(sequence), strict=True):
                held += max(end, table.end) - table.first
            spare += max(0, layout.most_held(length, layout.step_tokens) - held)
        return self._grow(sequence, ends, spare)

    def reserve_saved(self, sequence: Sequence, length: int) -> bool:
        """Give a sequence that holds nothing the room for a saved cache of its first `length` tokens."""
        layout = self.layout
        if layout.state_slots and not self.states.pool.free:
            return False
        boundary = min(length, sequence.first_output) // self.block_size * self.block_size
        groups = range(len(layout.windows))
        sequence.tables = tuple(Table(first=layout.first_needed(group, boundary)) for group in groups)
        if not self._grow(sequence, [layout.blocks_for(length)] * len(groups), spare=0):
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
        checkpoint = self.states.find(sequence.block_hashes[count - 1]) if count else None
        if checkpoint is not None:
            return Held(count * self.block_size, sequence.tables, checkpoint)
        length = self._resumable(sequence, sequence.computed - 1)
        return Held(length, sequence.tables, sequence.states.get(length))

    def take_copies(self) -> list[tuple[int, int]]:
        """The (source, target) copies that `reserve` has asked for since the last call."""
        copies, self._copies = self._copies, []
        return copies

    def advance(self, sequence: Sequence, stop: int, slots: StateSlots | None) -> None:
        sequence.computed = stop
        if slots:
            self.states.advance(sequence, slots)
        self.publish(sequence)

    def publish(self, sequence: Sequence) -> None:
        """Offer its newly filled blocks, and its state after them, to the prefix cache."""
        if sequence.computed // self.block_size <= sequence.published:
            return
        count = self.prefixes.hashed(sequence, min(sequence.computed, sequence.known))
        for group, table in enumerate(sequence.tables):
            for index in range(max(sequence.published, table.first), count):
                block = table.blocks[index - table.first]
                self.pool.set_hash(block, (group, sequence.block_hashes[index]))
        if sequence.states and count > sequence.published:
            self.states.publish(sequence, count)
        sequence.published = count

    def share(self, parent: Sequence, child: Sequence) -> None:
        """Let `child`, which holds nothing and begins with the same tokens, use what `parent` computed."""
        # The padded backend's blocks only count memory, and there the child's copy needs blocks of its own.
        if self._share_prefixes:
            end = self.layout.blocks_for(parent.computed)
            self._hold(child, tuple(Table(table.between(0, end), table.first) for table in parent.tables))
        self.states.take(child, {at: state for at, state in parent.states.items() if at <= parent.computed})
        child.block_hashes = list(parent.block_hashes)
        child.checkpoints = set(parent.checkpoints)
        child.computed = parent.computed
        child.published = parent.published
        child.long_rope = parent.long_rope
        parent.writable = 0  # its last block is shared now, and must be copied before it is written

    def rewind(self, sequence: Sequence, length: int) -> None:
        """Forget what was computed from position `length` on.

        Windows and states cannot go on from everywhere. It then goes further back, to the latest position
        from which it can, by itself or from the prefix cache.
        """
        length = min(sequence.computed, length)
        own = self._resumable(sequence, length)
        if own < length:
            cached = self.prefixes.find(sequence, length)
            if cached.length > own:
                self._cut(sequence, 0)
                self._take(sequence, cached)
                return
        self._cut(sequence, own)

    def truncate(self, sequence: Sequence, length: int) -> None:
        del sequence.tokens[length:]
        del sequence.block_hashes[length // self.block_size :]
        sequence.checkpoints = {position for position in sequence.checkpoints if position <= length}
        self.rewind(sequence, length)

    def _tables(self, sequence: Sequence) -> tuple[Table, ...]:
        return sequence.tables or (Table(),) * len(self.layout.windows)

    def _resumable(self, sequence: Sequence, length: int) -> int:
        """The latest position, up to `length`, from which it can go on with what it holds itself."""
        if self.layout.state_slots:
            length = max((position for position in sequence.states if position <= length), default=0)
        for group, table in enumerate(sequence.tables):
            if table.first > self.layout.first_needed(group, length):
                return 0  # the window has slid past
        return length

    def _cut(self, sequence: Sequence, length: int) -> None:
        """Release all that it holds past `length`."""
        end = self.layout.blocks_for(length)
        dropped: list[tuple[int, int]] = []
        for table in sequence.tables:
            dropped += enumerate(table.between(end, table.end), start=max(end, table.first))
        # In the order of their positions, so that all groups of a prefix outlast its tail.
        self.pool.release([block for _, block in sorted(dropped)])
        if length:
            sequence.tables = tuple(Table(table.between(0, end), table.first) for table in sequence.tables)
        else:
            sequence.tables = ()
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

    def _slide_windows(self, sequence: Sequence) -> None:
        """Release the blocks that its windows have left. Those that no checkpoint needs are reused first."""
        tables = list(sequence.tables)
        for group, table in enumerate(tables):
            first = self.layout.first_kept(group, sequence.computed)
            if first <= table.first:
                continue
            self.pool.release(table.between(0, first))
            tables[group] = Table(table.between(first, table.end), first)
            for index in range(table.first, min(first, sequence.published)):
                if not self.prefixes.checkpoint_needs(sequence, group, index):
                    self.pool.demote((group, sequence.block_hashes[index]))
        sequence.tables = tuple(tables)

    def _grow(self, sequence: Sequence, ends: list[int], spare: int) -> bool:
        """Make each table writable from `computed` to its end, if `spare` blocks stay free."""
        tables = self._tables(sequence)
        current = sequence.computed // self.block_size  # the block that its next token goes to
        missing = [max(0, end - table.end) for end, table in zip(ends, tables, strict=True)]
        current_blocks = [block for table in tables for block in table.between(current, current + 1)]
        copies = sum(self.pool.holders(block) > 1 for block in current_blocks)
        if sum(missing) + copies + spare > self.pool.free:
            return False
        grown = []
        for table, count in zip(tables, missing, strict=True):
            blocks = list(table.between(0, current))
            blocks += map(self._copy_on_write, table.between(current, current + 1))
            blocks += table.between(current + 1, table.end)
            blocks += (self.pool.allocate() for _ in range(count))
            grown.append(Table(tuple(blocks), table.first))
        sequence.tables = tuple(grown)
        sequence.writable = min(table.end for table in grown) * self.block_size
        return True

    def _copy_on_write(self, block: int) -> int:
        """The block itself if nobody else holds it, and otherwise a copy."""
        if self.pool.holders(block) == 1:
            self.pool.forget_hash(block)  # a truncated sequence writes into a block that was once full
            return block
        copy = self.pool.allocate()
        self._copies.append((block, copy))
        self.pool.release([block])
        return copy
