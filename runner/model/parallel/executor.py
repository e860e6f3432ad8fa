"""Rank 0's executor, which has every other rank do as it does, and the loop in which they do."""

from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial

import torch
from torch import Tensor

from runner.engine.layout import Held
from runner.engine.plan import Plan
from runner.errors import EngineError
from runner.model.interface import Executor, StepOutput
from runner.model.parallel import messages
from runner.model.parallel.collectives import Collectives
from runner.model.parallel.link import FOR_EVER
from runner.model.parallel.lockstep import StepFaultError, together
from runner.model.parallel.plans import PlanCodec

_BY_HEAD = ("keys.", "values.", "scales.")  # the saved cache's tensors of [positions, heads, size]
_FAREWELL_SECONDS = 2.0


class ParallelExecutor:
    """`own` runs rank 0's shard. `stop` ends the other ranks."""

    def __init__(
        self, own: Executor, collectives: Collectives, stop: Callable[[], object], *, splits_cache: bool
    ) -> None:
        self.meter, self.private = own.meter, own.private
        self._own, self._collectives, self._link = own, collectives, collectives.link
        self._stop = stop
        self._sharded_prefixes = _BY_HEAD if splits_cache else ()
        self._codec = PlanCodec()

    def forward(self, plan: Plan, drawn: Tensor | None = None) -> StepOutput:
        if drawn is None or not len(drawn):
            self._link.broadcast_object(("forward", self._codec.encode(plan.spans), 0))
            return self._own.forward(plan)
        # The ids go from card to card, so that no host waits for them: the other ranks add zeros.
        drawn = drawn.to(self._collectives.device, torch.int64, copy=True, non_blocking=True)
        self._link.broadcast_object(("forward", self._codec.encode(plan.spans), len(drawn)))
        return self._own.forward(plan, self._collectives.all_reduce(drawn))

    def copy_blocks(self, copies: Sequence[tuple[int, int]]) -> None:
        self._link.broadcast_object(("copy", copies))
        together(self._link, partial(self._own.copy_blocks, copies))

    def read_cache(self, held: Held) -> dict[str, Tensor]:
        """As one rank would hold it."""
        if not self._sharded_prefixes:
            return self._own.read_cache(held)
        self._link.broadcast_object(("read", held))
        tensors = together(self._link, partial(self._own.read_cache, held))
        shards = [tensors, *map(self._link.receive_object, self._link.peers)]
        joined = {name: torch.cat([shard[name] for shard in shards], 1) for name in self._sharded(tensors)}
        return tensors | joined

    def write_cache(self, held: Held, tensors: dict[str, Tensor]) -> bool:
        for name in self._sharded(tensors):
            if tensors[name].ndim != 3 or tensors[name].shape[1] % self._link.size:
                raise ValueError("the keys and values do not have this model's layers and heads")
        if not self._own.write_cache(held, self._shard(tensors, 0)):  # What fits one rank fits them all.
            return False
        # All are made before any is sent, so that a lack of memory leaves the ranks in step.
        orders = {
            peer: messages.dumps(("write", held, self._shard(tensors, peer))) for peer in self._link.peers
        }
        for peer, order in orders.items():
            self._link.send(peer, order)
        together(self._link, lambda: None)
        return True

    def close(self) -> None:
        self._own.close()
        self._link.timeout = _FAREWELL_SECONDS
        with suppress(EngineError):
            self._link.broadcast_object(("close",))
            self._link.barrier()  # or one might take the hanging up for a loss
        self._stop()

    def _sharded(self, tensors: dict[str, Tensor]) -> list[str]:
        return [name for name in tensors if name.startswith(self._sharded_prefixes)]

    def _shard(self, tensors: dict[str, Tensor], rank: int) -> dict[str, Tensor]:
        shard = dict(tensors)
        for name in self._sharded(tensors):
            shard[name] = tensors[name].tensor_split(self._link.size, 1)[rank].contiguous()
        return shard


@torch.inference_mode()
def follow(own: Executor, collectives: Collectives) -> None:
    """Do what rank 0 orders, until it closes. Raises EngineError if a rank is lost."""
    link, codec = collectives.link, PlanCodec()
    while True:
        with suppress(StepFaultError):  # Rank 0 has heard of it, and decides what follows.
            match link.receive_object(0, FOR_EVER):
                case ("forward", spans, drawn_count):
                    drawn = _receive_drawn(collectives, drawn_count)
                    own.forward(Plan(codec.decode(spans)), drawn)
                case ("copy", copies):
                    together(link, partial(own.copy_blocks, copies))
                case ("read", held):
                    link.send(0, messages.dumps(together(link, partial(own.read_cache, held))))
                case ("write", held, tensors):
                    together(link, partial(own.write_cache, held, tensors))
                    del tensors  # or they would be kept until the next write
                case ("close",):
                    break
    with suppress(EngineError):
        link.barrier()


def _receive_drawn(collectives: Collectives, count: int) -> Tensor | None:
    if not count:
        return None
    return collectives.all_reduce(torch.zeros(count, dtype=torch.int64, device=collectives.device))
