"""Records work as CUDA graphs, and leaves the device usable when a recording fails.

A graph holds the launches of one card. So a recording is a list of parts: graphs, and between them the
copies to another card and the work on the host.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

Work = Callable[[], object]
# Given how many of the step's tokens are not padding, or None if all count.
HostWork = Callable[[int | None], object]

_READS_VALUES = frozenset(
    {"_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select", "_unique2"}
)


class UncapturableError(RuntimeError):
    """The work's course depends on values on the device, so a recording of it would not hold."""


class RefuseHostReads(TorchDispatchMode):
    """Raises in Python where an operation would wait for the device, which inside a capture breaks it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs = kwargs or {}
        name = func.overloadpacket.__name__
        devices = [each for each in (*args, *kwargs.values()) if isinstance(each, torch.device)]
        downloads = name in ("to", "_to_copy") and any(device.type == "cpu" for device in devices)
        if (name in _READS_VALUES or downloads) and args[0].is_cuda:
            raise UncapturableError(f"the forward pass reads a tensor's values on the host (aten.{name})")
        return func(*args, **kwargs)


class Recording:
    """Call it to replay its parts."""

    def __init__(self, pool: Any) -> None:
        self.is_capturing = False
        self._pool = pool
        self._parts: list[Work] = []
        self._real_tokens: list[int | None] = [None]  # a cell, so that no part refers back to the recording

    @torch.inference_mode()
    def __call__(self, real_tokens: int | None = None) -> None:
        """Work on the host skips the padding that follows `real_tokens`."""
        self._real_tokens[0] = real_tokens
        for part in self._parts:
            part()

    def begin_graph(self, device: torch.device) -> None:
        self.device = device
        self._graph = torch.cuda.CUDAGraph()
        torch.cuda.set_device(device)
        # Other threads may be using the device, and only this one is bound by the capture's rules.
        self._graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
        self.is_capturing = True

    def end_graph(self) -> None:
        self._graph.capture_end()
        self._parts.append(self._graph.replay)
        self.is_capturing = False

    def add_copies(self, tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
        with self._between_graphs(device):
            copies = [torch.empty_like(tensor, device=device) for tensor in tensors]
            for copy, tensor in zip(copies, tensors, strict=True):
                self._parts.append(partial(copy.copy_, tensor))
        return copies

    def add_host_work(self, work: HostWork, device: torch.device) -> None:
        real_tokens = self._real_tokens
        with self._between_graphs(self.device):
            self._parts.append(lambda: _run_on_host(work, device, real_tokens[0]))

    def abandon(self) -> None:
        """When CUDA has voided a capture, `capture_end` raises before it has undone `capture_begin`."""
        with suppress(RuntimeError):
            self._graph.capture_end()
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
        # Only a capture that ends well takes the random generator out of its capturing state.
        empty, stream = torch.cuda.CUDAGraph(), torch.cuda.current_stream()
        with suppress(RuntimeError), torch.cuda.graph(empty, stream=stream):
            torch.zeros(1, device=self.device)

    @contextmanager
    def _between_graphs(self, next_device: torch.device) -> Iterator[None]:
        with _disable_current_modes():
            self.end_graph()
            yield
            self.begin_graph(next_device)


_recording: ContextVar[Recording | None] = ContextVar("recording", default=None)


class GraphRecorder:
    """Its graphs share memory, so they must run one at a time; record the largest first.

    Work starts on the first of `devices`, and reaches the others through `hand_over`.
    """

    def __init__(self, *devices: torch.device) -> None:
        torch.cuda.empty_cache()  # A capture cannot reclaim cached memory, such as an earlier pool.
        self._streams = [_side_stream(torch.cuda.default_stream(device)) for device in devices]
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Work) -> Recording:
        """Run `work` once, and then record it."""
        recording = Recording(self._pool)
        self._synchronize()
        with ExitStack() as stack:
            stack.callback(self._synchronize)  # also if `work` fails, with launches left on these streams
            for stream in reversed(self._streams):
                stack.enter_context(torch.cuda.stream(stream))
            stack.enter_context(torch.cuda.device(self._streams[0].device))
            outer = _recording.set(recording)
            stack.callback(_recording.reset, outer)

            work()  # Triton compiles, and cuBLAS makes this stream's workspace; neither can be recorded.
            self._synchronize()
            self._capture(work, recording)
        return recording

    def _capture(self, work: Work, recording: Recording) -> None:
        try:
            recording.begin_graph(self._streams[0].device)
            with RefuseHostReads():  # type: ignore[no-untyped-call]
                work()
            recording.end_graph()
        except BaseException:
            recording.abandon()
            raise

    def _synchronize(self) -> None:
        for stream in self._streams:
            torch.cuda.synchronize(stream.device)


def is_being_recorded() -> bool:
    """Also in the run before the capture, which must take the same course."""
    return _recording.get() is not None


def hand_over(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Copy `tensors` from other cards to `device`, where the work goes on. A recording starts a new graph."""
    recording = _recording.get()
    if recording and recording.is_capturing and (tensors or recording.device != device):
        return recording.add_copies(tensors, device)
    return [tensor.to(device) for tensor in tensors]


def on_host(work: HostWork, device: torch.device) -> None:
    """Call `work` once `device` has done all that is queued on it. A recording does so at every replay.

    It exchanges data with the card through pinned memory that outlives the recording.
    """
    recording = _recording.get()
    if recording and recording.is_capturing:
        recording.add_host_work(work, device)
    else:
        _run_on_host(work, device, None)


def _run_on_host(work: HostWork, device: torch.device, real_tokens: int | None) -> None:
    torch.cuda.current_stream(device).synchronize()  # It spins, where a blocking event would wake up late.
    work(real_tokens)


@cache
def _side_stream(default: torch.cuda.Stream) -> torch.cuda.Stream:
    """One for each card, since cuBLAS keeps a workspace of up to 32 MiB for every stream that it sees."""
    return torch.cuda.Stream(default.device)
