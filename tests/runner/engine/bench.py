"""The scheduler over a pretend cache, in which each position holds the tokens that led up to it."""

from collections import Counter

from runner.engine.cache.tables import BlockTables
from runner.engine.cost import Meter, StepCost
from runner.engine.layout import CacheLayout
from runner.engine.pacing import Pacer
from runner.engine.proposers import PromptLookups
from runner.engine.scheduler import Scheduler

BLOCK = 4


class Bench:
    """Plays the model: checks that every span finds its own past in the cache, and answers with tokens."""

    def __init__(self, blocks=16, budget=8, seats=4, rope_switch=None, windows=(None,), slots=0):
        self.tables = BlockTables(CacheLayout(blocks, BLOCK, windows, slots, budget))
        self.scheduler = Scheduler(
            self.tables,
            Pacer(StepCost(), Meter(), budget),
            max_sequences=seats,
            rope_switch=rope_switch,
            proposers=[PromptLookups()],
        )
        self.budget, self.seats, self.rope_switch = budget, seats, rope_switch
        self.windows, self.cache, self.states = windows, {}, {}
        self.goals = {}  # scheduled sequence → the length at which it is done
        self.parked = []

    def add(self, sequence, new_tokens, guess=False):
        self.goals[sequence] = len(sequence.tokens) + new_tokens
        sequence.max_length = self.goals[sequence] if guess else 0
        self.scheduler.add(sequence)
        return sequence

    def step(self, narrow=False, discard=False):
        """`narrow` runs prompts smaller, as after a failure. `discard` ends streams one token back."""
        plan = self.scheduler.plan()
        assert plan.spans, "there is work, and none was planned"
        assert sum(span.width for span in plan.spans) <= self.budget
        assert len(plan.spans) <= self.seats
        for source, target in plan.copies:
            for offset in range(BLOCK):
                self.cache[target, offset] = self.cache.get((source, offset))
        sequences = {sequence.key: sequence for sequence in self.goals}
        spans = [span.narrowed() if narrow and span.width > 1 else span for span in plan.spans]
        writes = [
            (self._slot(table, at), (group, self._content(sequences[span.key], span, at)))
            for span in spans
            for group, table in enumerate(span.tables)
            for at in range(span.start, span.end)
        ]
        assert max(Counter(slot for slot, _ in writes).values()) == 1
        self.cache.update(writes)
        if self.tables.layout.state_slots:
            self._write_states(sequences, spans)
        for span in spans:
            self._check_past(sequences[span.key], span)
            if discard and span.width == 1 == span.outputs:
                self._finish(sequences[span.key])
            else:
                self._answer(sequences[span.key], span)
        return plan

    def run(self, sequence, new_tokens=1):
        """Run it to its end and remove it. Returns how many of its tokens were cached."""
        self.add(sequence, new_tokens)
        self.drain()
        self.scheduler.remove(sequence)
        self.parked.remove(sequence)
        return sequence.cached_tokens

    def drain(self):
        # Even at one token a step, with every sequence read again after each neighbour, this is enough.
        for _ in range(sum(self.goals.values()) * (len(self.goals) + 1)):
            if self.goals:
                self.step()
        assert not self.goals, "a sequence starved"

    def _slot(self, table, at):
        assert table.first <= at // BLOCK
        return table.blocks[at // BLOCK - table.first], at % BLOCK

    def _write_states(self, sequences, spans):
        """As the kernels do: a state that is written spoils the other of its slot, unless it follows that."""
        slot_of = self.tables.states.slot_of
        read = Counter(slot_of(span.states.source) for span in spans if span.start)
        for span in spans:
            source, target, kept = span.states
            for position, state in (*kept, (span.end, target)):
                if slot_of(state) in read:
                    assert (slot_of(source), read[slot_of(state)], span.width) == (slot_of(state), 1, 1)
                else:
                    self.states = {
                        it: held for it, held in self.states.items() if slot_of(it) != slot_of(state)
                    }
                self.states[state] = self._content(sequences[span.key], span, min(position, span.end) - 1)

    def _check_past(self, sequence, span):
        for group, (window, table) in enumerate(zip(self.windows, span.tables, strict=True)):
            for at in range(window.first_seen(span.start) if window else 0, span.end):
                assert self.cache[self._slot(table, at)] == (group, self._content(sequence, span, at))
        if span.states and span.start:
            assert self.states[span.states.source] == self._content(sequence, span, span.start - 1)
        assert not span.states or (span.states.source is None) == (span.start == 0)

    def _content(self, sequence, span, at):
        is_long = self.rope_switch is not None and span.length > self.rope_switch
        return sequence.salt, is_long, (*sequence.tokens[: span.start], *span.inputs)[: at + 1]

    def _answer(self, sequence, span):
        new = []
        if span.stop == len(sequence.tokens):
            assert span.outputs == 1 + len(span.drafts)
            for guess in (*span.drafts, None):
                new.append(int((len(sequence.tokens) + len(new)) % 11 == 0))
                if new[-1] != guess:
                    break
        self.scheduler.advance(sequence, span)
        if new:
            self.scheduler.extend(sequence, new, len(span.drafts))
        assert len(sequence.tokens) <= self.goals[sequence]
        if len(sequence.tokens) == self.goals[sequence]:
            self._finish(sequence)

    def _finish(self, sequence):
        del self.goals[sequence]
        self.scheduler.park(sequence)
        self.parked.append(sequence)
