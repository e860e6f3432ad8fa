"""Computes a request's grammar masks on its own thread, while the forward pass runs."""

import threading
import time
from contextlib import nullcontext
from dataclasses import dataclass, field

from runner.batching.channel import Channel
from runner.batching.client import EngineClient
from runner.batching.messages import GenerationSettings, GrammarMask
from runner.errors import GenerationError
from runner.sampling.grammar_state import GrammarState

# Processor time for one mask. A JSON schema's are nearly all quick, and none is very slow.
_QUICK_SECONDS, _VERY_SLOW_SECONDS = 0.003, 0.05
_REST = 3.0  # seconds of sleep for each second past quick, which leaves a grammar a quarter of a core


@dataclass(frozen=True)
class MaskLimits:
    """For all the requests to one model."""

    max_seconds: float  # that one request's masks may take past very slow, in all
    very_slow_turn: threading.Lock = field(default_factory=threading.Lock)  # They share that quarter.


class MaskSender:
    """A grammar can make a mask take any time. Beside other requests, a slow one is throttled."""

    def __init__(
        self, generation: GenerationSettings, engine: EngineClient, channel: Channel, limits: MaskLimits
    ) -> None:
        self._engine = engine
        self._channel = channel
        self._limits = limits
        choices = range(generation.rules.params.n)
        self._grammars = [GrammarState(generation.rules, generation.earlier) for _ in choices]
        self._wanted = list(choices)  # the choices for which the engine awaits a mask
        self._slow: dict[int, float] = {}  # the seconds of each choice's last mask, if that was not quick
        self._very_slow_seconds = 0.0

    def advance(self, choice: int, token: int) -> None:
        """Note a token that its choice goes on from."""
        self._grammars[choice].advance(token)
        self._wanted.append(choice)

    def end(self, choice: int) -> None:
        self._slow.pop(choice, None)

    def send_wanted(self) -> None:
        wanted, self._wanted = self._wanted, []
        for choice in wanted:
            was_very_slow = self._slow.get(choice, 0.0) > _VERY_SLOW_SECONDS
            with self._limits.very_slow_turn if was_very_slow else nullcontext():
                if self._channel.closed:
                    return
                self._send(choice)

    def _send(self, choice: int) -> None:
        began = time.thread_time()
        allowed = self._grammars[choice].next_mask()
        seconds = time.thread_time() - began
        self._charge(choice, seconds)
        self._channel.masks.put(GrammarMask(choice, allowed, is_slow=bool(self._slow)))
        self._engine.loop.wake()
        if seconds > _QUICK_SECONDS and self._engine.active_requests > 1:
            time.sleep(_REST * (seconds - _QUICK_SECONDS))

    def _charge(self, choice: int, seconds: float) -> None:
        if seconds <= _QUICK_SECONDS:
            self._slow.pop(choice, None)
            return
        self._slow[choice] = seconds
        self._very_slow_seconds += max(0.0, seconds - _VERY_SLOW_SECONDS)
        if self._very_slow_seconds > self._limits.max_seconds:
            raise GenerationError(
                f"the constraint took over {self._limits.max_seconds:g} s to follow; "
                "make it less ambiguous or raise MAX_GRAMMAR_SECONDS"
            )
