"""Prompts and timers for the scripts that measure the library in their own process."""

import random
import time
from collections.abc import Callable
from statistics import median
from typing import Any

from runner import LLMPipeline, SamplingParams

_random = random.Random(0)


def fresh_prompt(length: int) -> list[int]:
    """Ordinary tokens that no earlier prompt began with, so nothing comes from the prefix cache."""
    return _random.choices(range(1000, 9000), k=length)


def fixed_length(tokens: int | None, **settings: Any) -> SamplingParams:
    return SamplingParams(**{"max_tokens": tokens, "temperature": 0, "ignore_eos": True, **settings})


def seconds(work: Callable[[], object]) -> float:
    start = time.perf_counter()
    work()
    return time.perf_counter() - start


def throughput(llm: LLMPipeline, prompts: list[list[int]], params: SamplingParams) -> float:
    """Tokens written a second."""
    start = time.perf_counter()
    replies = llm.generate_batch(prompts, params)
    return sum(reply.usage.completion_tokens for reply in replies) / (time.perf_counter() - start)


def in_turn(rounds: int, *measures: Callable[[], float]) -> list[float]:
    """The median of each measure. They take turns, so that a noisy spell falls on all alike."""
    results = [[measure() for measure in measures] for _ in range(rounds)]
    return [median(column) for column in zip(*results, strict=True)]
