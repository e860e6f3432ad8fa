"""Rank 0's executor, which has every other rank do as it does, and the loop in which they do."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import torch
from torch import Tensor

from runner.engine.cache.layout import Held
from runner.engine.plan import Plan
from runner.errors import EngineError
from runner.model.interface import Executor, StepOutput
from runner.model.parallel import messages
from runner.model.parallel.collectives import Collectives
from runner.model.parallel.link import FOR_EVER
from runner.model.parallel.lockstep import StepFaultError, together
from runner.model.parallel.plans import PlanCodec

_BY_HEAD = ("keys.", "values.")  # [positions, heads, size]
_FAREWELL_SECONDS = 2.0


class ParallelExecutor:
    """`own` runs rank 0's share. `stop` ends the other ranks."""

    def __init__(
        self, own: Executor, collectives: Collectives, stop: Callable[[], object], *, splits_cache: bool
    ) -> None:
        self.meter, self.private = own.meter, own.private
        self._own, self._collectives, self._link = own, collectives, collectives.link
        self._stop = stop
        self._by_head = _BY_HEAD if splits_cache else ()
        self._codec = PlanCodec()

    def forward(self, plan: Plan, drawn: Tensor | None = None) -> StepOutput:
        if drawn is not None:  # The ids go from card to card, so that no host waits for them.
            drawn = drawn.to(self._collectives.device, torch.int64, copy=True, non_blocking=True)
        self._order("forward", self._codec.encode(plan.spans), 0 if drawn is None else len(drawn))
        return self._own.forward(
            plan, self._collectives.add(drawn) if drawn is not None and len(drawn) else None
        )

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        self._order("copy", copies)
        together(self._link, partial(self._own.copy_blocks, copies))

    def read_cache(self, held: Held) -> dict[str, Tensor]:
        """As one rank would hold it."""
        if not self._by_head:
            return self._own.read_cache(held)
        self._order("read", held)
        shares = [together(self._link, partial(self._own.read_cache, held))]
        shares += map(messages.loads, [self._link.receive(peer) for peer in self._link.peers])
        return {
            name: torch.cat([share[name] for share in shares], 1) if name.startswith(self._by_head) else own
            for name, own in shares[0].items()
        }

    def write_cache(self, held: Held, tensors: dict[str, Tensor]) -> bool:
        size, split = self._link.size, [name for name in tensors if name.startswith(self._by_head)]
        if any(tensors[name].ndim != 3 or tensors[name].shape[1] % size for name in split):
            raise ValueError("the keys and values do not have this model's layers and heads")

        def share(rank: int) -> dict[str, Tensor]:
            return tensors | {name: tensors[name].tensor_split(size, 1)[rank].contiguous() for name in split}

        if not self._own.write_cache(held, share(0)):  # What fits one rank fits them all.
            return False
        shards = [messages.dumps(share(peer)) for peer in self._link.peers]
        self._order("write", held)
        for peer, message in zip(self._link.peers, shards, strict=True):
            self._link.send(peer, message)
        together(self._link, lambda: None)
        return True

    def close(self) -> None:
        self._own.close()
        self._link.timeout = _FAREWELL_SECONDS
        with suppress(EngineError):
            self._order("close")
            self._link.poll()  # or one might take the hanging up for a loss
        self._stop()

    def _order(self, *words: Any) -> None:
        message = messages.dumps(words)
        for peer in self._link.peers:
            self._link.send(peer, message)


@torch.inference_mode()
def follow(own: Executor, collectives: Collectives) -> None:
    """Do what rank 0 orders, until it closes. Raises EngineError if a rank is lost."""
    link, codec = collectives.link, PlanCodec()
    while (order := messages.loads(link.receive(0, FOR_EVER))) != ("close",):
        with suppress(StepFaultError):  # Rank 0 has heard of it, and decides what follows.
            match order:
                case ["forward", spans, count]:
                    zeros = torch.zeros(count, dtype=torch.int64, device=collectives.device)
                    own.forward(Plan(codec.decode(spans)), collectives.add(zeros) if count else None)
                case ["copy", copies]:
                    together(link, partial(own.copy_blocks, copies))
                case ["read", held]:
                    link.send(0, messages.dumps(together(link, partial(own.read_cache, held))))
                case ["write", held]:
                    together(link, partial(own.write_cache, held, messages.loads(link.receive(0))))
    with suppress(EngineError):
        link.poll()
