"""The sequences that the engine keeps between requests, for contexts and slots."""

from functools import partial

import torch
from torch import Tensor

from runner.engine.inputs import RequestInputs
from runner.engine.loop import EngineLoop
from runner.engine.scheduler import Scheduler
from runner.engine.sequence import Sequence
from runner.model.interface import Executor

_CACHED = "cached"  # the saved tensor that says how many tokens a cache covers, if not all


class ContextCaches:
    """Safe from any thread: the engine makes each change between steps, in the order of the calls.

    A context is known by a number. Whenever it is not running, the engine may take its blocks.
    """

    def __init__(self, loop: EngineLoop, executor: Executor, scheduler: Scheduler) -> None:
        self.sequences: dict[int, Sequence] = {}
        self._loop = loop
        self._executor = executor
        self._scheduler = scheduler

    def open(self, salt: bytes, inputs: RequestInputs | None = None) -> int:
        sequence = Sequence([], salt, request_inputs=inputs)
        self.sequences[sequence.key] = sequence
        return sequence.key

    def close(self, context: int) -> None:
        """Takes no lock, so a finaliser may call it."""
        self._loop.post(partial(self._scheduler.remove, self.sequences.pop(context)))

    def truncate(self, context: int, length: int) -> None:
        sequence = self.sequences.get(context)
        if sequence is not None:  # The garbage collector may close a context before its stream.
            self._loop.post(partial(self._scheduler.tables.truncate, sequence, length))

    def fork(self, parent: int, child: int) -> None:
        """Let a new context share all that `parent` holds."""
        self._loop.post(partial(self._fork, self.sequences[parent], self.sequences[child]))

    def restore(self, context: int, tokens: list[int], saved: dict[str, Tensor]) -> None:
        """Give a new context what `read_cache` returned. Raises ValueError if it is not this model's."""
        tensors = dict(saved)
        length = tensors.pop(_CACHED, torch.tensor(len(tokens)))
        if length.dtype != torch.int64 or length.ndim or not 0 < length <= len(tokens):
            raise ValueError("its length is not that of the tokens")
        sequence = self.sequences[context]
        sequence.tokens += tokens  # The scheduler has not seen it yet.
        write = partial(self._executor.write_cache, tensors=tensors)
        self._loop.call(partial(self._scheduler.restore, sequence, int(length), write))

    def uncache(self, tokens: list[int], salt: bytes, inputs: RequestInputs | None = None) -> None:
        """Take whatever holds these tokens out of the prefix cache."""
        self._loop.call(partial(self._scheduler.uncache, Sequence(tokens, salt, request_inputs=inputs)))

    def _fork(self, parent: Sequence, child: Sequence) -> None:
        child.tokens += parent.tokens
        child.request_inputs = parent.request_inputs
        self._scheduler.fork(parent, child)


def read_cache(executor: Executor, scheduler: Scheduler, sequence: Sequence) -> dict[str, Tensor]:
    """Copy the KV cache of a sequence that has just been computed, as the tensors of a saved state."""
    held = scheduler.tables.to_save(sequence)
    if not held.length:
        return {}
    tensors = executor.read_cache(held)
    if held.length < len(sequence.tokens):
        tensors[_CACHED] = torch.tensor(held.length)
    return tensors
