"""Which recurrent states each sequence holds.

A state cannot be rewound, so it is never changed: a step reads one slot and writes another. A fork then
shares its parent's slot, and a state at a block boundary joins the prefix cache as it is.
"""

from runner.engine.cache.layout import StateSlots
from runner.engine.cache.pool import BlockPool
from runner.engine.sequence import Sequence


class RecurrentStates:
    """Between steps a sequence holds the states from before and after its latest span."""

    def __init__(self, slots: int, block_size: int) -> None:
        self.pool = BlockPool(slots)
        self._block_size = block_size

    def reserve(self, sequence: Sequence) -> bool:
        """Find a slot for the end of its next span."""
        if sequence.next_state is None:
            self._release(sequence, [at for at in sequence.states if at != sequence.computed])
            if self.pool.free:
                sequence.next_state = self.pool.allocate()
        return sequence.next_state is not None

    def plan(self, sequence: Sequence, stop: int) -> StateSlots:
        """The slots of its span up to `stop`. It keeps the checkpoints on the way while slots are free."""
        assert sequence.next_state is not None
        kept = []
        for position in sequence.checkpoints if stop > sequence.computed + 1 else ():
            if sequence.computed < position < stop and self.pool.free:
                sequence.states[position] = self.pool.allocate()
                kept.append((position, sequence.states[position]))
        return StateSlots(sequence.states.get(sequence.computed), sequence.next_state, tuple(kept))

    def advance(self, sequence: Sequence, slots: StateSlots) -> None:
        """Its span has been launched. After a failure it ends at a lower `computed` than was planned."""
        for position, slot in slots.kept:
            if position < sequence.computed:
                self.pool.set_hash(slot, sequence.block_hashes[position // self._block_size - 1])
        self._release(sequence, [position for position, _ in slots.kept])
        sequence.states[sequence.computed], sequence.next_state = slots.target, None

    def publish(self, sequence: Sequence, blocks: int) -> None:
        """Offer its state at the end of that many blocks, if it has it.

        A reply passes a boundary every few steps. Only the last two stay, or they would crowd out all others.
        """
        position, block_hash = blocks * self._block_size, sequence.block_hashes[blocks - 1]
        if (slot := sequence.states.get(position)) is None or self.pool.find(block_hash) is not None:
            return
        self.pool.set_hash(slot, block_hash)
        if position not in sequence.checkpoints:
            for passed, drop in zip(
                sequence.reply_states, (self.pool.demote, self.pool.forget), strict=False
            ):
                drop(passed)
            sequence.reply_states = (block_hash, *sequence.reply_states[:1])

    def take(self, sequence: Sequence, states: dict[int, int]) -> None:
        """Let a sequence that holds none hold these slots, by position."""
        sequence.states = dict(states)
        self.pool.hold(states.values())

    def rewind(self, sequence: Sequence) -> None:
        """Give up whatever lies past its `computed`."""
        self._release(sequence, [position for position in sequence.states if position > sequence.computed])
        if sequence.next_state is not None:
            self.pool.release([sequence.next_state])
            sequence.next_state = None

    def _release(self, sequence: Sequence, positions: list[int]) -> None:
        self.pool.release([sequence.states.pop(position) for position in positions])
