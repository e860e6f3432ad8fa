"""Which recurrent states each sequence holds.

A state cannot be rewound, so a step reads one state and writes another, and leaves the first as it was.
A step that fails can then be run again, and a fork or the prefix cache can share a state without a copy.

A slot holds two states that are one token apart, in little more memory than one takes. Their ids are `slot`
and `slot + slots`. A stream writes them by turns, and so stays in its slot. A prefill chunk takes a new slot,
and so does a stream whose slot is shared.
"""

from runner.engine.cache.pool import BlockPool
from runner.engine.layout import StateSlots
from runner.engine.sequence import Sequence


class RecurrentStates:
    """Between steps a sequence holds the states from before and after its latest span."""

    def __init__(self, slots: int, block_size: int) -> None:
        self.pool = BlockPool(slots)  # a slot is held once for each entry of a sequence's `states`
        self._block_size = block_size
        self._hashed_states: dict[int, int] = {}  # which of a slot's two states its hash stands for

    def slot_of(self, state: int) -> int:
        return state % self.pool.size

    def find(self, block_hash: bytes) -> int | None:
        """The cached state after that block."""
        slot = self.pool.find(block_hash)
        return None if slot is None else self._hashed_states[slot]

    def keep_only_latest(self, sequence: Sequence) -> None:
        """Release all its states but the one that its next span goes on from."""
        self._release(sequence, [position for position in sequence.states if position != sequence.computed])

    def has_room(self, sequence: Sequence) -> bool:
        """Whether its next span has somewhere to write."""
        return bool(self.pool.free) or (sequence.pending == 1 and self._own_slot(sequence) is not None)

    def plan(self, sequence: Sequence, stop: int) -> StateSlots:
        """The states of its span up to `stop`. It saves the checkpoints on the way while slots are free."""
        source = sequence.states.get(sequence.computed)
        if stop == sequence.computed + 1:
            sequence.states[stop] = self._state_after_one_token(sequence)
            return StateSlots(source, sequence.states[stop])
        sequence.states[stop] = self.pool.allocate()
        kept = []
        for position in sequence.checkpoints:
            if sequence.computed < position < stop and self.pool.free:
                sequence.states[position] = self.pool.allocate()
                kept.append((position, sequence.states[position]))
        return StateSlots(source, sequence.states[stop], tuple(kept))

    def advance(self, sequence: Sequence, slots: StateSlots) -> None:
        """Its span has been launched. After a failure it ends at a lower `computed` than was planned."""
        for position, state in slots.kept:
            if position < sequence.computed:
                self._set_hash(state, sequence.block_hashes[position // self._block_size - 1])
        self._release(sequence, [position for position, _ in slots.kept])
        planned_stop = max(sequence.states)
        sequence.states[sequence.computed] = sequence.states.pop(planned_stop)

    def publish(self, sequence: Sequence, blocks: int) -> None:
        """Offer its state at the end of that many blocks to the prefix cache, if it has that state."""
        position, block_hash = blocks * self._block_size, sequence.block_hashes[blocks - 1]
        state = sequence.states.get(position)
        if state is None or self.pool.find(block_hash) is not None:
            return
        if position in sequence.checkpoints:
            self._set_hash(state, block_hash)
            return
        # A reply passes a block boundary every few steps. Those states would crowd out all others, so only
        # its last two stay, and none is added while half of the slots are held.
        if 2 * self.pool.free <= self.pool.size:
            return
        self._set_hash(state, block_hash)
        for older, drop in zip(sequence.reply_states, (self.pool.demote, self.pool.forget), strict=False):
            drop(older)
        sequence.reply_states = (block_hash, *sequence.reply_states[:1])

    def take(self, sequence: Sequence, states: dict[int, int]) -> None:
        """Let a sequence that holds none hold these states, by position."""
        sequence.states = dict(states)
        self.pool.hold(map(self.slot_of, states.values()))

    def rewind(self, sequence: Sequence) -> None:
        """Release whatever lies past its `computed`."""
        self._release(sequence, [position for position in sequence.states if position > sequence.computed])

    def _state_after_one_token(self, sequence: Sequence) -> int:
        """The other state of its own slot. A slot in the prefix cache is left there, if another is free."""
        slot = self._own_slot(sequence)
        if slot is None or (self.pool.has_hash(slot) and self.pool.free):
            return self.pool.allocate()
        self.pool.forget_hash(slot)
        self.pool.hold([slot])
        is_first = sequence.states[sequence.computed] == slot
        return slot + self.pool.size if is_first else slot

    def _own_slot(self, sequence: Sequence) -> int | None:
        """The slot of its latest state, unless something else holds that too."""
        state = sequence.states.get(sequence.computed)
        if state is None or self.pool.holders(self.slot_of(state)) > 1:
            return None
        return self.slot_of(state)

    def _set_hash(self, state: int, block_hash: bytes) -> None:
        slot = self.slot_of(state)
        if not self.pool.has_hash(slot):
            self._hashed_states[slot] = state
            self.pool.set_hash(slot, block_hash)

    def _release(self, sequence: Sequence, positions: list[int]) -> None:
        self.pool.release([self.slot_of(sequence.states.pop(position)) for position in positions])
