"""Experts that stay in host memory, and are copied to a card for each product.

They are not pinned: that could lock up most of the machine's memory. They go a chunk at a time through two
pinned buffers, on a stream of their own, so that the card computes one product while the next one's arrive.
"""

from collections.abc import Sequence
from itertools import cycle

import torch
from torch import Tensor

from runner.kernels.cpu.matrix import PackedMatrix, chunk_bytes
from runner.kernels.cuda.matrix import ConfigsByShape
from runner.kernels.cuda.panels import PanelCopy
from runner.kernels.matrix import Routes


class Uploader:
    """Takes any of `sources` to one card."""

    def __init__(self, sources: Sequence[PackedMatrix], device: torch.device) -> None:
        self.device = device
        self.stream = torch.cuda.Stream(device)
        size = max(chunk_bytes(source.count, source.layout.size) for source in sources)
        self._on_card = torch.empty(size, dtype=torch.uint8, device=device)
        buffers = [torch.empty(size, dtype=torch.uint8, pin_memory=True) for _ in range(2)]
        self._staging = cycle([(buffer, torch.cuda.Event()) for buffer in buffers])

    def send(self, source: PackedMatrix, target: PanelCopy) -> None:
        """Returns once the last chunk is queued on `stream`."""
        size = chunk_bytes(source.count, source.layout.size)
        with torch.cuda.stream(self.stream):
            for number, chunk in enumerate(source.memory.split(size)):
                buffer, was_sent = next(self._staging)
                was_sent.synchronize()
                pinned = buffer[: len(chunk)].copy_(chunk)
                arrived = self._on_card[: len(chunk)].copy_(pinned, non_blocking=True)
                was_sent.record(self.stream)
                target.fill(number * size // source.layout.size, arrived)


class SharedBuffer:
    """A card's memory for any one of `sources` at a time, such as each layer's down projections."""

    def __init__(self, sources: Sequence[PackedMatrix], uploader: Uploader, dtype: torch.dtype) -> None:
        self._uploader = uploader
        self._examples = {kind_of(source): source for source in sources}
        self._copies = {kind: PanelCopy(source, dtype) for kind, source in self._examples.items()}
        size = max(copy.size for copy in self._copies.values())
        memory = torch.empty(size, dtype=torch.uint8, device=uploader.device)
        for copy in self._copies.values():
            copy.place(memory)
        self._was_read = torch.cuda.Event()
        self._release()  # The memory may have had another use, which is still queued.

    def autotune(self, known: ConfigsByShape) -> None:
        for source in self._examples.values():
            self._receive(source).autotune(known)
            self._release()

    def multiply_routed(self, source: PackedMatrix, x: Tensor, routes: Routes) -> Tensor:
        try:
            return self._receive(source).multiply_routed(x, routes)
        finally:
            self._release()

    def _receive(self, source: PackedMatrix) -> PanelCopy:
        copy, uploader = self._copies[kind_of(source)], self._uploader
        uploader.stream.wait_event(self._was_read)
        try:
            uploader.send(source, copy)
        finally:
            torch.cuda.current_stream(uploader.device).wait_stream(uploader.stream)
        return copy

    def _release(self) -> None:
        self._was_read.record(torch.cuda.current_stream(self._uploader.device))


class VisitingMatrix:
    """Multiplies a `PackedMatrix`'s experts on a card."""

    def __init__(self, source: PackedMatrix, buffer: SharedBuffer) -> None:
        self.count = source.count
        self._source, self._buffer = source, buffer

    def multiply_routed(self, x: Tensor, routes: Routes) -> Tensor:
        return self._buffer.multiply_routed(self._source, x, routes)


def kind_of(source: PackedMatrix) -> object:
    """Equal for matrices that are laid out alike."""
    return source.outline.kind, source.format, source.count, source.outputs
