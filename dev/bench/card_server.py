"""`llm-runner` on a simulated H100, with whichever commit's app, runner and dev.card are on the path.

Usage: card_server.py ADDRESS STEP_SECONDS ARGUMENT...

Whoever connects to ADDRESS is sent the counters. The model loads and passes its probes with real arithmetic.
From the first connection on, unless STEP_SECONDS is 0, a replayed step computes nothing: it occupies the
card for that time and leaves random logits. The draw stays real.
"""

import random
import sys
import threading
import time
from collections.abc import Sequence
from functools import partial
from importlib import import_module
from multiprocessing.connection import Listener

import torch

from dev.card import Card, Machine, simulated
from dev.card.machine import Launch

_NOISE = torch.randn(2**20)


def hollow_step(seconds: float, launches: Sequence[Launch]) -> float:
    logits = launches[-1].writes[0].host  # A graph ends by storing them.
    start = random.randrange(len(_NOISE) - logits.numel())
    with torch.inference_mode():
        logits.copy_(_NOISE[start : start + logits.numel()].view(logits.shape))
    return seconds


def send_counters(machine: Machine, address: str, step_seconds: float) -> None:
    with Listener(address) as listener:
        while True:
            with listener.accept() as caller:
                if step_seconds:
                    machine.hollow = partial(hollow_step, step_seconds)
                    machine.duration = lambda name, arguments: 0.0  # The step's time includes its draw.
                counters = {
                    "processor": time.process_time() - machine.overhead,
                    "clock": machine.now(),
                    "busy": machine.busy_seconds(machine.cards[0]),
                }
                caller.send((counters, machine.faults))


def main() -> None:
    address, step_seconds = sys.argv.pop(1), float(sys.argv.pop(1))
    with simulated(Card(memory=80 * 2**30, capability=(9, 0), multiprocessors=132)) as machine:
        machine.stopwatch = time.thread_time  # so that other threads' work is never taken for the card's
        threading.Thread(target=send_counters, args=(machine, address, step_seconds), daemon=True).start()
        import_module("app.cli").main()


if __name__ == "__main__":
    main()
