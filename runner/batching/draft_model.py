"""Proposes draft tokens by running a small model, which follows each stream in a cache of its own."""

import math
import time
from collections.abc import Mapping
from dataclasses import dataclass, field

from torch import Tensor

from runner.batching.faults import forward_in_parts, try_copy_blocks
from runner.batching.running import RunningChoice
from runner.engine.cache.tables import BlockTables
from runner.engine.cost import StepCost
from runner.engine.draft_length import FIRST_RATE, Acceptance, DraftLength, best_length
from runner.engine.pacing import Budget, Pacer
from runner.engine.plan import Span
from runner.engine.proposers import Drafts
from runner.engine.sequence import Sequence
from runner.model.interface import ServedModel
from runner.sampling.sampler import Draws, Pick, wait_for
from runner.sampling.state import Draw, SamplingState

_STREAM_MEMORY, _MODEL_MEMORY = 32, 1024  # steps
_LONGEST_REST = 256  # steps
_IN_STEP = 2  # the tokens that a follower lacks when all its drafts were kept


@dataclass(eq=False)
class _Follower:
    """The draft model's copy of a stream. Past its first `agreed` tokens it may hold drafts."""

    sequence: Sequence
    can_follow: bool  # False if the prompt has an id past the draft model's embedding table
    agreed: int = 0
    acceptance: Acceptance = field(default_factory=lambda: Acceptance(_STREAM_MEMORY))


class DraftModel:
    """It reads a prompt only once drafting pays, so a crowd costs it nothing.

    It draws with the stream's own settings and noise: where both models agree, so do their tokens.
    """

    def __init__(self, model: ServedModel, choices: Mapping[int, RunningChoice]) -> None:
        self.is_running = False
        self._executor, self._choices = model.executor, choices
        self._tables = BlockTables(model.layout)
        self._pacer = Pacer(StepCost(), model.executor.meter, model.info.max_num_batched_tokens)
        self._most_streams = model.info.max_num_seqs
        self._longest = model.rope_switch or model.info.max_model_len
        self._vocab_size = model.info.vocab_size
        self._followers: dict[int, _Follower] = {}
        self._acceptance = Acceptance(_MODEL_MEMORY)
        self._idle_steps = self._rest = 0

    def may_propose(self, budget: Budget) -> bool:
        return True  # `propose` weighs the cost, and must be asked in order to stop running

    def propose(self, offers: Mapping[Sequence, int], budget: Budget) -> Drafts:
        streams = [each for each in offers if self._can_follow(each)]
        length = self._length(streams, budget) if 0 < len(streams) <= self._most_streams else DraftLength()
        self.is_running = length.tokens > 0
        if not self.is_running or any(each.known < len(each.tokens) for each in streams):
            return {}
        self._idle_steps = 0
        states = {each: self._choices[each.key].state for each in streams}
        drafts: Drafts = {}
        widths = self._catch_up(streams, budget, length.saving)
        self.is_running = bool(widths)
        while widths:
            draws, widths = self._run(widths, states), {}
            for stream, draw in draws.items():
                drafts[stream] = (*drafts.get(stream, ()), draw.token)
                most = min(length.tokens, offers[stream], self._longest - len(stream.tokens))
                if len(drafts[stream]) < most and draw.token not in states[stream].rules.end_tokens:
                    states[stream] = states[stream].supposing(draw.token, draw.mu)
                    own = self._followers[stream.key].sequence
                    own.tokens.append(draw.token)
                    if self._tables.reserve(own, len(own.tokens)):
                        widths[stream] = 1
        return drafts

    def record(self, key: int, drafted: int, accepted: int) -> None:
        self._acceptance.record(drafted, accepted)
        self._followers[key].acceptance.record(drafted, accepted)

    def forget(self, key: int) -> None:
        if follower := self._followers.pop(key, None):
            self._tables.rewind(follower.sequence, 0)

    def _can_follow(self, stream: Sequence) -> bool:
        if len(stream.tokens) >= self._longest:
            return False
        if stream.key not in self._followers:
            # Drawn tokens need no check: a draft model must cover all of the tokenizer's ids.
            can_follow = max(stream.tokens) < self._vocab_size
            self._followers[stream.key] = _Follower(Sequence([], stream.salt), can_follow)
        return self._followers[stream.key].can_follow

    def _length(self, streams: list[Sequence], budget: Budget) -> DraftLength:
        self._acceptance.fade()
        usual, rates = self._acceptance.rate(FIRST_RATE), []
        for stream in streams:
            acceptance = self._followers[stream.key].acceptance
            acceptance.fade()
            rates.append(acceptance.rate(usual))
        length = best_length(budget, self._pacer, rates)
        self._idle_steps += 1
        if length.tokens or self._idle_steps <= self._rest or budget.drafts < len(streams):
            return length
        # Only running shows a misjudged cost, which at first is likely. So it tries, ever less often.
        self._rest = min(2 * self._rest + 1, _LONGEST_REST)
        return DraftLength(2, math.inf)

    def _catch_up(self, streams: list[Sequence], step: Budget, saving: float) -> dict[Sequence, int]:
        """How many tokens each follower reads now. Prompts share about one plain step's time."""
        plain = step.pacer.decode_seconds(step.streams, step.context)
        seconds = min(plain, step.pacer.step_limit - plain) if step.pacer.step_limit else plain
        budget = Budget(self._pacer, self._pacer.max_tokens - _IN_STEP * len(streams), seconds, least=8)
        widths = {}
        for stream in streams:
            own = self._follow(stream)
            width = own.pending
            if width > _IN_STEP:
                to_gain = saving * (stream.max_length - len(stream.tokens))
                pays = self._pacer.chunk_seconds(own.computed, width) < to_gain
                width = budget.take(own.computed, width) if pays and budget.tokens else 0
            if width and self._tables.reserve(own, len(own.tokens)):
                widths[stream] = width
            elif width:
                self._tables.rewind(own, 0)  # The cache is full, and others can use its blocks.
        return widths

    def _follow(self, stream: Sequence) -> Sequence:
        """Give its follower the stream's tokens, in place of the drafts that were not kept."""
        follower = self._followers[stream.key]
        own, same = follower.sequence, follower.agreed
        while same < min(len(own.tokens), len(stream.tokens) - 1) and own.tokens[same] == stream.tokens[same]:
            same += 1
        self._tables.truncate(own, same)
        own.tokens += stream.tokens[same:]
        follower.agreed = len(own.tokens) - 1
        if not own.computed:
            self._tables.rewind(own, 0)
            if not stream.long_rope:  # The hashes are the same, and a long prompt's take time.
                own.block_hashes = list(stream.block_hashes)
            self._tables.prefixes.mark_prompt(own)
            self._tables.adopt_prefix(own)
        return own

    def _run(
        self, widths: Mapping[Sequence, int], states: Mapping[Sequence, SamplingState]
    ) -> dict[Sequence, Draw]:
        """One pass, and a draw for each follower that it brings up to date. A failure only costs drafts."""
        if not try_copy_blocks(self._executor, self._tables.take_copies()):
            self._start_afresh()
            return {}
        streams = {stream.key: stream for stream in widths}
        spans = [self._span(stream.key, width) for stream, width in widths.items()]
        began, draws = time.perf_counter(), dict[Sequence, Draw]()
        parts = forward_in_parts(self._executor, spans, None)
        for done, logits in parts:
            if not isinstance(logits, Tensor):
                continue
            picks, end = dict[Sequence, Pick](), 0
            for span in done:
                end += span.outputs
                self._tables.advance(self._followers[span.key].sequence, span.stop, None)
                if span.stop == span.length:
                    picks[streams[span.key]] = Pick(states[streams[span.key]], end - 1)
            outcomes = wait_for(Draws(logits, list(picks.values())), logits)
            draws |= {each: it for each, (it,) in zip(picks, outcomes, strict=True) if isinstance(it, Draw)}
        if parts[0].spans is spans:
            self._pacer.cost.observe(self._executor.meter.step(spans), time.perf_counter() - began)
        return draws

    def _span(self, key: int, width: int) -> Span:
        own = self._followers[key].sequence
        start, stop = own.computed, own.computed + width
        # A graph can replay only a step that asks for every token's logits.
        outputs = 0 if stop < len(own.tokens) else width if width <= _IN_STEP else 1
        return Span(key, start, tuple(own.tokens[start:stop]), own.tables, outputs, len(own.tokens))

    def _start_afresh(self) -> None:
        self._tables = BlockTables(self._tables.layout)
        for follower in self._followers.values():
            follower.sequence, follower.agreed = Sequence([], follower.sequence.salt), 0
