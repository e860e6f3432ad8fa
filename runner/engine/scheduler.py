"""Chooses the sequences and tokens of each step."""

import itertools
from collections.abc import Callable, Iterable
from dataclasses import replace
from functools import partial
from operator import attrgetter

from runner.engine.cache.private import PrivateCaches
from runner.engine.cache.tables import BlockTables
from runner.engine.features import ImageFeatures
from runner.engine.inputs import RequestInputs
from runner.engine.layout import Held
from runner.engine.pacing import Budget, Pacer
from runner.engine.plan import Plan, Span
from runner.engine.proposers import Drafts, Proposer
from runner.engine.sequence import Sequence

_LOOK_AHEAD = 256  # waiting sequences that a step considers; the library may queue thousands


class Scheduler:
    """Each decoding stream gets a token, and chunked prefill gets the rest of the step's budget.

    Short of KV cache blocks, it evicts idle sequences, and then preempts the one that started last.
    """

    def __init__(
        self,
        tables: BlockTables,
        pacer: Pacer,
        *,
        max_sequences: int,
        rope_switch: int | None = None,
        private: PrivateCaches | None = None,
        proposers: Iterable[Proposer] = (),
        images: ImageFeatures | None = None,
    ) -> None:
        self.tables = tables
        self.running: list[Sequence] = []  # in the order in which they started
        self.waiting: list[Sequence] = []
        self.preemptions = 0
        self.ran_proposer = False  # for the last plan, on a device
        self._pacer = pacer
        self._max_sequences = min(max_sequences, pacer.max_tokens, tables.layout.seats or max_sequences)
        self._has_states = bool(tables.layout.state_slots)
        self._rope_switch = rope_switch
        self._private = private or PrivateCaches()
        self._idle: dict[Sequence, None] = {}  # hold blocks but do not run; least recently used first
        self._proposers = tuple(proposers)  # each is offered the streams that those before it passed over
        self._proposed_by: dict[int, Proposer] = {}
        self._images = images
        self._arrivals = itertools.count()
        self._short_of_blocks = False
        self._overtaken: Sequence | None = None  # the oldest prompt, until it has had its turn

    def add(self, sequence: Sequence) -> None:
        """Queue a sequence to run until its last token has logits."""
        sequence.arrival = next(self._arrivals)
        self.tables.prefixes.mark_prompt(sequence)
        self.tables.rewind(sequence, sequence.first_output)
        resumable = self._private.resume(sequence.key, sequence.computed)
        self.tables.rewind(sequence, resumable)
        has_seat = len(self.running) + len(self.waiting) < self._max_sequences
        only_decodes = sequence.computed > 0 and sequence.pending == 1
        if only_decodes and has_seat and not self._short_of_blocks:
            # One token from a fork or a context delays nobody, so it need not wait behind prompts.
            self._start(sequence)
        else:
            self.waiting.append(sequence)

    def park(self, sequence: Sequence) -> None:
        """Stop running it, and discard a token being drawn. It keeps its blocks until others need them."""
        if sequence in self.running:
            self.running.remove(sequence)
        elif sequence in self.waiting:
            self.waiting.remove(sequence)
        if sequence.known < len(sequence.tokens):
            self.tables.truncate(sequence, sequence.known)
        self._proposed_by.pop(sequence.key, None)
        for proposer in self._proposers:
            proposer.forget(sequence.key)
        if self._images is not None:
            self._images.forget(sequence)
        self._idle.pop(sequence, None)
        self._idle[sequence] = None

    def remove(self, sequence: Sequence) -> None:
        self.park(sequence)
        self._evict(sequence)

    def lose(self, blocks: set[int]) -> None:
        """These blocks do not hold what they should, so their sequences are computed again."""
        for sequence in self.running:
            if not blocks.isdisjoint(sequence.blocks):
                self._evict(sequence)

    def fork(self, parent: Sequence, child: Sequence) -> None:
        """Park `child` on the blocks that `parent` has computed."""
        self.tables.share(parent, child)
        self._private.fork(parent.key, child.key)
        self._idle[child] = None

    def restore(self, sequence: Sequence, length: int, write: Callable[[Held], bool]) -> None:
        """Park a new sequence on a cache of its first `length` tokens, which `write` fills.

        Without room, or if `write` declines, it is computed when next used.
        """
        self._follow_rope(sequence)
        if not self._evict_idle_until(partial(self.tables.reserve_saved, sequence, length), sparing=sequence):
            return
        self._idle[sequence] = None
        if write(Held(length, sequence.tables, sequence.states.get(length))):
            self.tables.publish(sequence)
        else:
            self._evict(sequence)

    def uncache(self, sequence: Sequence) -> None:
        """Take whatever holds the tokens of a sequence that is not scheduled out of the prefix cache."""
        self._follow_rope(sequence)
        self.tables.prefixes.forget(sequence)
        if self._images is not None:
            self._images.uncache(sequence)

    def plan(self) -> Plan:
        """The next step. Draft tokens are proposed only while no prompt waits."""
        self._short_of_blocks = not self._make_room()
        streams: list[Sequence] = []
        prompts: list[Sequence] = []
        context = 0
        for sequence in self.running:
            pending = sequence.pending
            if pending == 1:
                streams.append(sequence)
                context += len(sequence.tokens)
            elif pending:
                prompts.append(sequence)
        budget = self._pacer.budget(len(streams), context)
        self.ran_proposer = False
        has_prompts = bool(prompts or self.waiting)
        drafts = {} if has_prompts else self._drafts(streams, budget)
        spans = []
        for sequence in streams:
            if not self._has_states or self._find_state_slot(sequence):
                spans.append(self._span(sequence, 1, drafts.get(sequence, ())))
        if has_prompts:
            spans += self._prefill(prompts, budget)
        return Plan(tuple(spans), tuple(self.tables.take_copies()))

    def advance(self, sequence: Sequence, span: Span) -> None:
        """Note that `span` has been launched. A device runs steps in order, so later ones can rely on it."""
        self.tables.advance(sequence, span.stop, span.states)
        if self._images is not None and span.request_inputs is not None:
            self._images.release(sequence)
        if sequence.score_from is not None:
            sequence.score_from = max(sequence.score_from, span.stop) if sequence.pending else None

    def extend(self, sequence: Sequence, tokens: list[int], drafted: int = 0) -> None:
        """Add drawn tokens, or a placeholder for one. All but the last confirm one of `drafted` drafts."""
        sequence.tokens[sequence.known :] = tokens
        if drafted:
            sequence.computed += len(tokens) - 1
            self._proposed_by[sequence.key].record(sequence.key, drafted, len(tokens) - 1)
        self.tables.publish(sequence)

    def _make_room(self) -> bool:
        """Give each running sequence blocks for all its tokens. False if that took a preemption."""
        before, index = self.preemptions, 0
        while index < len(self.running):
            sequence = self.running[index]
            if self._rope_switch is not None:
                self._follow_rope(sequence)
            if sequence.states and sequence.pending:
                self.tables.states.keep_only_latest(sequence)
            if self.tables.is_ready(sequence) or self._reserve(sequence):
                index += 1
            else:
                self._preempt_youngest()
        return self.preemptions == before

    def _preempt_youngest(self) -> None:
        youngest = self.running.pop()
        self.preemptions += 1
        self.waiting.insert(0, youngest)
        self._evict(youngest)

    def _prefill(self, prompts: list[Sequence], budget: Budget) -> list[Span]:
        """The prompts' chunks, shortest prompt first.

        If the oldest was overtaken in the last step, it goes first in this one. So it gets half of the steps.
        """
        readable = list(filter(self._readable_tokens, prompts))  # The others wait for the tower.
        queue = sorted(readable + self.waiting[:_LOOK_AHEAD], key=attrgetter("arrival"))
        if not queue:
            return []
        oldest = queue[0]
        if len(queue) > 1 and self._overtaken is not oldest:
            queue.sort(key=self._uncached_tokens)
        spans = []
        for sequence in queue:
            if not budget.tokens:
                break
            if sequence not in prompts and not self._admit(sequence, prompts):
                continue
            if self._has_states and not self._find_state_slot(sequence):
                break
            width = self._chunk_width(sequence, budget)
            if width:
                self.tables.prefixes.mark_branch_points(sequence, sequence.computed + width, queue)
                spans.append(self._span(sequence, width))
        oldest_went_first = bool(spans) and spans[0].key == oldest.key
        self._overtaken = None if oldest_went_first else oldest
        return spans

    def _readable_tokens(self, sequence: Sequence) -> int:
        """Those that are left of a running sequence, up to the first image whose features are not ready."""
        if self._images is None or sequence.request_inputs is None:
            return sequence.pending
        return self._images.ready_until(sequence) - sequence.computed

    def _chunk_width(self, sequence: Sequence, budget: Budget) -> int:
        """An image whose tokens see each other is read whole: as a step's first chunk, whatever it costs."""
        start, wanted = sequence.computed, self._readable_tokens(sequence)
        if not wanted:
            return 0
        is_first_chunk = budget.least > 0
        width = budget.take(start, wanted, scored=sequence.score_from is not None)
        image = sequence.request_inputs and sequence.request_inputs.indivisible_at(start + width)
        if not image:
            return width
        if image.start > start:
            return image.start - start
        return image.stop - start if is_first_chunk else 0

    def _uncached_tokens(self, sequence: Sequence) -> int:
        """The tokens that are left to compute for it."""
        if sequence.computed:
            return sequence.pending
        return sequence.pending - self.tables.prefixes.cached_blocks(sequence) * self.tables.block_size

    def _admit(self, sequence: Sequence, prompts: list[Sequence]) -> bool:
        """Start a waiting sequence and add it to `prompts`, if there is room and no reason to wait."""
        if self._short_of_blocks or len(self.running) >= self._max_sequences:
            return False
        self._follow_rope(sequence)
        if not sequence.computed:
            if self.tables.prefixes.should_wait(sequence, prompts):
                return False  # before long, that part of its prompt is in the cache
            self.tables.adopt_prefix(sequence)
        # A spare block for each neighbour, or the newcomer would be preempted at their next token.
        if not self._reserve(sequence, neighbours=len(self.running)):
            self._short_of_blocks = True
            self._evict(sequence)
            return False
        self.tables.states.keep_only_latest(sequence)
        self.waiting.remove(sequence)
        self._start(sequence)
        prompts.append(sequence)
        return True

    def _start(self, sequence: Sequence) -> None:
        self._idle.pop(sequence, None)
        self.running.append(sequence)
        if sequence.cached_tokens is None:
            sequence.cached_tokens = sequence.computed

    def _reserve(self, sequence: Sequence, neighbours: int = 0) -> bool:
        reserve = partial(self.tables.reserve, sequence, len(sequence.tokens), neighbours=neighbours)
        return self._evict_idle_until(reserve, sparing=sequence)

    def _find_state_slot(self, sequence: Sequence) -> bool:
        """Whether its next span has somewhere to write its recurrent state. If not, it sits this step out.

        There are more slots than seats, so at least one sequence in each step gets a new slot.
        """
        return self._evict_idle_until(partial(self.tables.states.has_room, sequence), sparing=sequence)

    def _evict_idle_until(self, succeeds: Callable[[], bool], *, sparing: Sequence) -> bool:
        """Least recently used first. False if it still fails when none is left."""
        while not succeeds():
            idle = next((other for other in self._idle if other is not sparing), None)
            if idle is None:
                return False
            self._evict(idle)
        return True

    def _evict(self, sequence: Sequence) -> None:
        self._idle.pop(sequence, None)
        self.tables.rewind(sequence, 0)
        self._private.forget(sequence.key)
        if self._images is not None:
            self._images.forget(sequence)

    def _follow_rope(self, sequence: Sequence) -> None:
        """Past LongRoPE's switch every key is rotated differently, so nothing computed before holds."""
        is_long = self._rope_switch is not None and len(sequence.tokens) > self._rope_switch
        if is_long != sequence.long_rope:
            self._evict(sequence)
            sequence.long_rope = is_long
            sequence.block_hashes.clear()
            self.tables.prefixes.mark_prompt(sequence)

    def _drafts(self, streams: list[Sequence], budget: Budget) -> Drafts:
        """Draft tokens for speculative decoding, for the streams that have room for them."""
        drafts: Drafts = {}
        proposers = [proposer for proposer in self._proposers if proposer.may_propose(budget)]
        if not proposers:
            return drafts
        limits = {sequence: self._most_drafts(sequence) for sequence in streams}
        offers = {sequence: most for sequence, most in limits.items() if most > 0}
        for proposer in proposers:
            for sequence, tokens in proposer.propose(offers, budget).items():
                del offers[sequence]
                if self.tables.reserve(sequence, len(sequence.tokens) + len(tokens), neighbours=len(streams)):
                    drafts[sequence] = tokens
                    self._proposed_by[sequence.key] = proposer
                    budget.tokens -= len(tokens)
            self.ran_proposer |= proposer.is_running
        return drafts

    def _most_drafts(self, sequence: Sequence) -> int:
        if sequence.score_from is not None or self._has_states:
            return 0  # A recurrent state could not go back to before a draft that is rejected.
        end = sequence.max_length - 1
        if self._rope_switch is not None and not sequence.long_rope:
            end = min(end, self._rope_switch)
        return end - len(sequence.tokens)

    def _span(self, sequence: Sequence, width: int, drafts: tuple[int, ...] = ()) -> Span:
        start, stop, tokens = sequence.computed, sequence.computed + width, sequence.tokens
        outputs = max(0, stop - max(start, sequence.first_output)) + len(drafts)
        states = self.tables.states.plan(sequence, stop) if self._has_states else None
        request_inputs = sequence.request_inputs and self._span_inputs(sequence, start, stop)
        return Span(
            sequence.key,
            start,
            tuple(tokens[start:stop]),
            sequence.tables,
            outputs,
            len(tokens),
            drafts,
            states,
            request_inputs,
            sequence.wants_hidden_states,
        )

    def _span_inputs(self, sequence: Sequence, start: int, stop: int) -> RequestInputs:
        """Each of the images that the span touches has the rows that it reads."""
        assert sequence.request_inputs is not None
        inputs = sequence.request_inputs.between(start, stop)
        if not inputs.embeddings:
            return inputs
        assert self._images is not None
        runs = []
        for run in inputs.embeddings:
            rows = self._images.rows(sequence, run)[run.within(start, stop)]
            runs.append(replace(run, image=None, rows=rows))
        return replace(inputs, embeddings=tuple(runs))
