"""`llm-runner serve` on a simulated card, for whichever commit's `app` and `runner` come first on the path.

The model loads and passes its probes with real arithmetic. Once a step's time has been stated, a forward pass
computes nothing: it occupies the card for that time and leaves random logits. The draw stays real.
"""

import queue
import random
import sys
import threading
import time
from collections.abc import Sequence
from importlib import import_module
from multiprocessing.connection import Listener
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor
from transformers import LlamaForCausalLM
from transformers.modeling_outputs import CausalLMOutput

from dev.card import Card, Machine, simulated
from dev.card.machine import Launch

# Estimates for Llama-3.1-8B on an H100: the card's time for a prompt token, and the time that Python takes
# to launch a step that no graph covers.
TOKEN_SECONDS, EAGER_SECONDS = 25e-6, 0.020
VOCABULARY = 512
_FOLLOW_SECONDS = 0.25


class HollowModel:
    """Takes the place of the model's arithmetic, replayed or eager."""

    def __init__(self, machine: Machine) -> None:
        self._machine, self._card = machine, machine.cards[0]
        self._noise = torch.randn(2**20)
        self._chunks: list[int] = []
        self._step_seconds = 0.0

    def answer(self, address: str) -> None:
        """Take a step's seconds from each caller, and send back the counters."""
        with Listener(address) as listener:
            while True:
                with listener.accept() as caller:
                    self._step_seconds = caller.recv()
                    self._machine.duration = lambda name, arguments: 0.0
                    self._machine.hollow = self._replay
                    patch.object(LlamaForCausalLM, "forward", self._forward).start()
                    caller.send(self._counters())

    def _counters(self) -> dict[str, Any]:
        machine, chunks, self._chunks = self._machine, self._chunks, []
        return {
            "clock": machine.now(),
            "busy": machine.busy_seconds(self._card),
            "processor": time.process_time() - machine.overhead,
            "chunks": chunks,
            "faults": machine.faults,
        }

    def _replay(self, launches: Sequence[Launch]) -> float | None:
        if not any(launch.name == "attend" for launch in launches):
            return None
        with torch.inference_mode():
            self._fill(launches[-1].writes[0].host)  # The graph ends by storing its logits.
        return self._step_seconds

    def _forward(self, input_ids: Tensor, logits_to_keep: Tensor | int, **_: Any) -> Any:
        machine, tokens = self._machine, input_ids.numel()
        end = time.thread_time() + EAGER_SECONDS
        self._chunks.append(tokens)
        seconds = max(self._step_seconds, tokens * TOKEN_SECONDS)
        machine.submit(machine.queue(self._card), Launch("forward", lambda: None, seconds=seconds))
        while time.thread_time() < end:
            pass
        rows = logits_to_keep if isinstance(logits_to_keep, int) else len(logits_to_keep)
        logits = machine.simulate(self._fill, torch.empty(1, rows, VOCABULARY))
        return CausalLMOutput(logits=machine.allocate(logits, self._card))

    def _fill(self, logits: Tensor) -> Tensor:
        start = random.randrange(len(self._noise) - logits.numel())
        return logits.copy_(self._noise[start : start + logits.numel()].view(logits.shape))


def stretch_waits(machine: Machine) -> None:
    """Make a queue's timeouts pass by the card's clock, or streams would be written more often for it."""
    stretch = 1.0

    def follow() -> None:
        nonlocal stretch
        while True:
            start = machine.now()
            time.sleep(_FOLLOW_SECONDS)
            stretch = _FOLLOW_SECONDS / max(machine.now() - start, _FOLLOW_SECONDS / 4)

    class StretchedQueue(queue.SimpleQueue[Any]):
        def get(self, block: bool = True, timeout: float | None = None) -> Any:
            return super().get(block, timeout and timeout * max(stretch, 1.0))

    patch("queue.SimpleQueue", StretchedQueue).start()
    threading.Thread(target=follow, daemon=True).start()


def main() -> None:
    address = sys.argv.pop(1)
    with simulated(Card(memory=80 * 2**30, capability=(9, 0), multiprocessors=132)) as machine:
        machine.stopwatch = time.thread_time  # so that other threads' work is never taken for the card's
        stretch_waits(machine)
        threading.Thread(target=HollowModel(machine).answer, args=(address,), daemon=True).start()
        import_module("app.cli").main()


if __name__ == "__main__":
    main()
