"""Copies between the host and a card, or between cards, and the pinned memory that lets them overlap."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from dev.card.machine import Launch, Machine, Queue
from dev.card.memory import block_of, on_host, spoil

# The driver takes this much pageable memory along with the command; for more it may wait for the stream.
_INLINE_BYTES = 64 * 1024


def is_pinned(tensor: Tensor, device: Any = None) -> bool:
    return hasattr(tensor.untyped_storage(), "pinned")


def pinned(tensor: Tensor) -> Tensor:
    """Mark a new CPU tensor's memory as pinned."""
    tensor.untyped_storage().pinned = True  # type: ignore[attr-defined]
    return tensor


class Copies:
    """`copy_` for every pair of devices with a card among them."""

    def __init__(self, machine: Machine) -> None:
        self._machine = machine
        self._awaited: list[range] = []  # host addresses that a card has yet to write

    def copy(self, target: Tensor, source: Tensor | float, non_blocking: bool = False) -> Tensor:
        machine = self._machine
        source = torch.as_tensor(source)
        if not target.numel():
            return target
        with torch.inference_mode():
            queue = machine.queue(machine.card((source if source.is_cuda else target).device))
            if source.is_cuda and target.is_cuda:
                self._between(queue, target, source)
                return target
            host = source if target.is_cuda else target
            overlaps = non_blocking and is_pinned(host)
            if queue.capture and not overlaps:
                machine.refuse(queue.capture)
            if target.is_cuda:
                run = partial(self._upload if overlaps else Tensor.copy_, on_host(target), source)
                self._submit(queue, "upload", run, target, source)
            else:
                run = partial(self._download if overlaps else Tensor.copy_, target, on_host(source))
                self._submit(queue, "download", run, target, source)
        if not overlaps and not (non_blocking and target.is_cuda and source.nbytes <= _INLINE_BYTES):
            machine.synchronize(queue, "blocking upload" if target.is_cuda else "blocking download")
        return target

    def check_readable(self, host: Tensor) -> None:
        if self._awaited and host.is_cpu and self._is_awaited(_addresses(host)):
            self._machine.fault("the host read pinned memory without waiting for the copy into it")

    def _between(self, queue: Queue, target: Tensor, source: Tensor) -> None:
        """As torch does it: on the source's stream, with a barrier on both sides if the cards differ."""
        other = self._machine.queue(self._machine.card(target.device))
        if other is not queue and (capture := queue.capture or other.capture):
            self._machine.refuse(capture)
        queue.follow(other.point())
        run = partial(on_host(target).copy_, on_host(source))
        self._submit(queue, "copy_" if other is queue else "peer copy", run, target, source)
        other.follow(queue.point())

    def _submit(self, queue: Queue, name: str, run: Callable[[], object], *ends: Tensor) -> None:
        writes, reads = ([block_of(end)] if end.is_cuda else [] for end in ends)
        launch = Launch(name, run, reads, writes, self._machine.duration(name, ends))
        is_scratch = queue.capture and writes and writes[0].pool is queue.capture.pool and name == "copy_"
        if self._machine.submit(queue, launch) or is_scratch:
            run()

    def _upload(self, target: Tensor, source: Tensor) -> None:
        target.copy_(source)
        sent = _bytes(source)

        def check() -> None:
            if not torch.equal(_bytes(source), sent):
                self._machine.fault("the host changed pinned memory without waiting for the copy out of it")

        self._machine.once_waited_for(check)

    def _download(self, target: Tensor, source: Tensor) -> None:
        values, addresses = source.clone(), _addresses(target)
        spoil(target)
        self._awaited.append(addresses)

        def land() -> None:
            self._awaited.remove(addresses)
            if not self._is_awaited(addresses):  # else a later copy may have overwritten it by now
                with torch.inference_mode():
                    target.copy_(values)

        self._machine.once_waited_for(land)

    def _is_awaited(self, addresses: range) -> bool:
        return any(
            max(each.start, addresses.start) < min(each.stop, addresses.stop) for each in self._awaited
        )


def _addresses(host: Tensor) -> range:
    last = sum((size - 1) * stride for size, stride in zip(host.shape, host.stride(), strict=True))
    return range(host.data_ptr(), host.data_ptr() + (last + 1) * host.itemsize)


def _bytes(host: Tensor) -> Tensor:
    """A copy."""
    return host.new_empty(host.shape).copy_(host).view(-1).view(torch.uint8)
