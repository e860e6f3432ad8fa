"""The engine's half of a request: its sequences and their sampling states."""

import time

from runner.batching.channel import Channel
from runner.batching.messages import Ending, EngineRequest, GenerationSettings
from runner.engine.admission import Load
from runner.engine.sequence import Sequence
from runner.sampling.state import Draw, SamplingState


class RunningRequest:
    """Built on the caller's thread. Once it is submitted, only the engine's thread changes it.

    `sequence` reads the prompt. The first choice then carries on in it, and the others fork from it.
    """

    def __init__(self, spec: EngineRequest, channel: Channel, sequence: Sequence) -> None:
        self.spec = spec
        self.channel = channel
        self.sequence = sequence
        self.submitted_at = time.monotonic()
        self.has_started = False
        self.has_grammar = False
        self.has_slow_masks = False
        self.choices: list[RunningChoice] = []
        if spec.generation is not None:
            self.has_grammar = spec.generation.rules.grammar is not None
            for number in range(spec.generation.rules.params.n):
                self.choices.append(RunningChoice(self, spec.generation, number))

        # The outbox's.
        self.flush_at = 0.0
        self.gathered = 0

    def loads(self) -> list[Load]:
        """What is left to do. Admission calls this from other threads, and may see it a step out of date."""
        length = len(self.spec.prompt)
        unread = max(1, length - self.sequence.computed)
        choices = self.choices  # read once, since the engine may forget the request meanwhile
        if not choices:
            return [Load(length=length, unread=unread, most=0)]
        first, *forks = choices
        if first.drawn > len(first.generation.earlier):
            unread = 0
        loads = [fork.load(min(unread, 1)) for fork in forks if not fork.retired]
        return loads if first.retired else [first.load(unread), *loads]


class RunningChoice:
    """One of a request's `n` replies, while the engine draws its tokens."""

    __slots__ = ("drawn", "generation", "number", "queued", "request", "retired", "sequence", "state")

    def __init__(self, request: RunningRequest, generation: GenerationSettings, number: int) -> None:
        self.request = request
        self.generation = generation
        self.number = number
        self.sequence = request.sequence if number == 0 else Sequence([], request.spec.salt)
        self.queued = number == 0  # A fork goes to the scheduler when it has its first token.
        self.retired = False
        self.drawn = 0
        self.state = SamplingState(
            generation.rules, seed=generation.seed, index=generation.first_index + number
        )
        for draw in generation.earlier:
            self.commit(draw)

    def commit(self, draw: Draw) -> Ending | None:
        """Take a token into the sampling state, and return why it is the last, if it is."""
        self.drawn += 1
        ending = self.generation.ending(draw.token, self.drawn)
        if ending is None:
            self.state.advance(draw.token, draw.mu)
        return ending

    def load(self, unread: int) -> Load:
        generation, rules = self.generation, self.generation.rules
        can_stop = bool(rules.end_tokens or rules.params.stop)
        shortest = rules.params.min_tokens if can_stop else generation.limit
        return Load(
            length=generation.start + self.drawn,
            unread=unread,
            most=generation.limit - self.drawn,
            least=max(0, shortest - self.drawn),
            written=self.drawn,
        )
