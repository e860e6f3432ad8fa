"""Speculative decoding with a small draft model, which follows each stream in a KV cache of its own."""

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
from runner.errors import GenerationError
from runner.model.interface import ServedModel
from runner.sampling.sampler import Draws, Pick, wait_for
from runner.sampling.state import Draw, SamplingState

_STREAM_MEMORY, _MODEL_MEMORY = 32, 1024  # steps over which an acceptance rate is averaged
_LONGEST_REST = 256  # steps without drafting, before it is tried again whatever the cost model says
_USUAL_LAG = 2  # the tokens that a follower lacks when all its drafts were accepted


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
        self._executor = model.executor
        self._choices = choices
        self._tables = BlockTables(model.layout)
        self._pacer = Pacer(StepCost(), model.executor.meter, model.info.max_num_batched_tokens)
        self._most_streams = model.info.max_num_seqs
        self._max_length = model.rope_switch or model.info.max_model_len
        self._vocab_size = model.info.vocab_size
        self._followers: dict[int, _Follower] = {}
        self._acceptance = Acceptance(_MODEL_MEMORY)
        self._idle_steps = 0
        self._rest_steps = 0

    def may_propose(self, budget: Budget) -> bool:
        return True  # `propose` weighs the cost, and must be asked in order to stop running

    def propose(self, offers: Mapping[Sequence, int], budget: Budget) -> Drafts:
        streams = [stream for stream in offers if self._can_follow(stream)]
        length = self._choose_length(streams, budget)
        self.is_running = length.tokens > 0
        awaits_tokens = any(stream.known < len(stream.tokens) for stream in streams)
        if not self.is_running or awaits_tokens:
            return {}
        self._idle_steps = 0
        widths = self._catch_up(streams, budget, length.saving)
        self.is_running = bool(widths)
        limits = {
            stream: min(length.tokens, offers[stream], self._max_length - len(stream.tokens))
            for stream in widths
        }
        return self._draft(widths, limits)

    def record(self, key: int, drafted: int, accepted: int) -> None:
        self._acceptance.record(drafted, accepted)
        self._followers[key].acceptance.record(drafted, accepted)

    def forget(self, key: int) -> None:
        follower = self._followers.pop(key, None)
        if follower is not None:
            self._tables.rewind(follower.sequence, 0)

    def _can_follow(self, stream: Sequence) -> bool:
        if len(stream.tokens) >= self._max_length:
            return False
        if stream.key not in self._followers:
            # Drawn tokens need no check: a draft model must cover all of the tokenizer's ids.
            can_follow = max(stream.tokens) < self._vocab_size
            self._followers[stream.key] = _Follower(Sequence([], stream.salt), can_follow)
        return self._followers[stream.key].can_follow

    def _choose_length(self, streams: list[Sequence], budget: Budget) -> DraftLength:
        if not 0 < len(streams) <= self._most_streams:
            return DraftLength()
        length = best_length(budget, self._pacer, self._acceptance_rates(streams))
        self._idle_steps += 1
        is_resting = self._idle_steps <= self._rest_steps
        if length.tokens or is_resting or budget.drafts < len(streams):
            return length
        # Only running shows a misjudged cost, which at first is likely. So it tries, ever less often.
        self._rest_steps = min(2 * self._rest_steps + 1, _LONGEST_REST)
        return DraftLength(tokens=2, saving=math.inf)

    def _acceptance_rates(self, streams: list[Sequence]) -> list[float]:
        """Called once in a step. A stream with a short record is judged by the model's."""
        self._acceptance.fade()
        usual = self._acceptance.rate(FIRST_RATE)
        rates = []
        for stream in streams:
            acceptance = self._followers[stream.key].acceptance
            acceptance.fade()
            rates.append(acceptance.rate(usual))
        return rates

    def _catch_up(self, streams: list[Sequence], step: Budget, saving: float) -> dict[Sequence, int]:
        """How many tokens each follower reads in the first pass."""
        budget = self._prefill_budget(len(streams), step)
        widths = {}
        for stream in streams:
            own = self._follow(stream)
            width = own.pending
            if width > _USUAL_LAG:
                cost = self._pacer.chunk_seconds(own.computed, width)
                gain = saving * (stream.max_length - len(stream.tokens))
                width = budget.take(own.computed, width) if cost < gain and budget.tokens else 0
            if not width:
                continue
            if self._tables.reserve(own, len(own.tokens)):
                widths[stream] = width
            else:
                self._tables.rewind(own, 0)  # The cache is full, and others can use its blocks.
        return widths

    def _prefill_budget(self, streams: int, step: Budget) -> Budget:
        """Followers that are far behind share about the time of one step without drafts."""
        seconds = step.pacer.decode_seconds(step.streams, step.context)
        if step.pacer.step_limit:
            seconds = min(seconds, step.pacer.step_limit - seconds)
        return Budget(self._pacer, self._pacer.max_tokens - _USUAL_LAG * streams, seconds, least=8)

    def _follow(self, stream: Sequence) -> Sequence:
        """Give its follower the stream's tokens, in place of the drafts that were rejected."""
        follower = self._followers[stream.key]
        own = follower.sequence
        same = follower.agreed
        comparable = min(len(own.tokens), len(stream.tokens) - 1)  # The last is needed for its logits.
        while same < comparable and own.tokens[same] == stream.tokens[same]:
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

    def _draft(self, widths: dict[Sequence, int], limits: Mapping[Sequence, int]) -> Drafts:
        """One pass for each draft token, with the streams that still want one."""
        states = {stream: self._choices[stream.key].state for stream in widths}
        drafts: Drafts = {}
        while widths:
            draws = self._run(widths, states)
            widths = {}
            for stream, draw in draws.items():
                drafts[stream] = (*drafts.get(stream, ()), draw.token)
                if len(drafts[stream]) >= limits[stream] or draw.token in states[stream].rules.end_tokens:
                    continue
                states[stream] = states[stream].supposing(draw.token, draw.mu)
                own = self._followers[stream.key].sequence
                own.tokens.append(draw.token)
                if self._tables.reserve(own, len(own.tokens)):
                    widths[stream] = 1
        return drafts

    def _run(
        self, widths: Mapping[Sequence, int], states: Mapping[Sequence, SamplingState]
    ) -> dict[Sequence, Draw]:
        """One pass, and a draw for each follower that it brings up to date. A failure only costs drafts."""
        if not try_copy_blocks(self._executor, self._tables.take_copies()):
            self._start_afresh()
            return {}
        streams = {stream.key: stream for stream in widths}
        spans = [self._span(stream.key, width) for stream, width in widths.items()]
        began = time.perf_counter()
        parts = forward_in_parts(self._executor, spans, None)
        draws: dict[Sequence, Draw] = {}
        for part_spans, output in parts:
            if isinstance(output, GenerationError):
                continue
            logits = output.logits
            picks, end = {}, 0
            for span in part_spans:
                end += span.outputs
                self._tables.advance(self._followers[span.key].sequence, span.stop, None)
                if span.stop == span.length:
                    stream = streams[span.key]
                    picks[stream] = Pick(states[stream], row=end - 1)
            draws |= _draw(logits, picks)
        if parts[0].is_whole(spans):
            self._pacer.cost.observe(self._executor.meter.step(spans), time.perf_counter() - began)
        return draws

    def _span(self, key: int, width: int) -> Span:
        own = self._followers[key].sequence
        start, stop = own.computed, own.computed + width
        if stop < len(own.tokens):
            outputs = 0
        elif width <= _USUAL_LAG:
            outputs = width  # A graph can replay only a step that asks for every token's logits.
        else:
            outputs = 1
        return Span(key, start, tuple(own.tokens[start:stop]), own.tables, outputs, len(own.tokens))

    def _start_afresh(self) -> None:
        self._tables = BlockTables(self._tables.layout)
        for follower in self._followers.values():
            follower.sequence = Sequence([], follower.sequence.salt)
            follower.agreed = 0


def _draw(logits: Tensor, picks: Mapping[Sequence, Pick]) -> dict[Sequence, Draw]:
    """Leaves out any row that cannot be drawn from."""
    outcomes = wait_for(Draws(logits, list(picks.values())), logits)
    return {stream: draw for stream, (draw,) in zip(picks, outcomes, strict=True) if isinstance(draw, Draw)}
