"""A stand-in for NCCL between simulated cards, each in a process of its own. Gloo carries the data."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import torch
from torch import Tensor

from dev.card import Machine
from dev.card.machine import Launch
from dev.card.memory import block_of, on_host
from runner.model.parallel.link import Link


@contextmanager
def simulated_nccl(machine: Machine) -> Iterator[None]:
    """A collective is a launch like any other, so a graph records it and makes it again at each replay."""
    group: Any = partial(_Group, machine)
    group.Options = SimpleNamespace
    with patch.object(torch.distributed, "ProcessGroupNCCL", group, create=True):
        yield


class _Group:
    def __init__(self, machine: Machine, store: Any, rank: int, size: int, _: Any) -> None:
        self._machine, self._link = machine, Link(store, rank, size, "127.0.0.1")

    def allreduce(self, tensors: list[Tensor]) -> Any:
        return self._launch("allreduce", lambda parts: torch.stack(parts).sum(0), tensors[0], tensors[0])

    def _allgather_base(self, result: Tensor, own: Tensor) -> Any:
        return self._launch("allgather", torch.cat, result, own)

    def abort(self) -> None:
        self._link.close()

    def _launch(self, name: str, join: Callable[[list[Tensor]], Tensor], result: Tensor, own: Tensor) -> Any:
        if not (own.is_cuda and own.is_contiguous() and result.device == own.device):
            raise ValueError("NCCL takes contiguous tensors on one card")
        machine, blocks = self._machine, ([block_of(own)], [block_of(result)])
        with torch._C._DisableTorchDispatch(), torch._C.DisableTorchFunction(), torch.inference_mode():
            source, target = on_host(own), on_host(result)

            def run() -> None:
                target.copy_(join(self._link.all_gather(source)))

            launch = Launch(name, run, *blocks, machine.duration(name, [own]))
            if machine.submit(machine.queue(machine.card(own.device)), launch):
                run()
        return SimpleNamespace(wait=lambda: True)
