"""Records work as CUDA graphs, and leaves the device usable when a recording fails."""

from collections.abc import Callable, Sequence
from contextlib import ExitStack, suppress
from contextvars import ContextVar
from functools import cache, partial
from typing import Any

import torch
from torch import Tensor
from torch.utils._python_dispatch import TorchDispatchMode, _disable_current_modes

Work = Callable[[], object]

_READS_VALUES = frozenset(
    {"_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select", "_unique2"}
)


class UncapturableError(RuntimeError):
    """The work's course depends on values on the device, so a recording of it would not hold."""


class RefuseHostReads(TorchDispatchMode):
    """Raises in Python where an operation would wait for the device, which inside a capture breaks it."""

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        places = (each for each in (*args, *(kwargs or {}).values()) if isinstance(each, torch.device))
        downloads = name in ("to", "_to_copy") and any(place.type == "cpu" for place in places)
        if (name in _READS_VALUES or downloads) and args[0].is_cuda:
            raise UncapturableError(f"the forward pass reads a tensor's values on the host (aten.{name})")
        return func(*args, **(kwargs or {}))


class GraphRecorder:
    """Its graphs share memory, so they must run one at a time; record the largest first.

    Work starts on the first of `devices`, and reaches the others through `hand_over`.
    """

    def __init__(self, *devices: torch.device) -> None:
        torch.cuda.empty_cache()  # A capture cannot reclaim cached memory, such as an earlier pool.
        self._streams = [_side_stream(torch.cuda.default_stream(device)) for device in devices]
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Work) -> Work:
        """Run `work` once, record it, and return what replays it."""
        first = self._streams[0].device
        self._synchronize()
        with ExitStack() as stack:
            stack.callback(self._synchronize)  # also if `work` fails, with launches left on these streams
            for stream in reversed(self._streams):
                stack.enter_context(torch.cuda.stream(stream))
            stack.enter_context(torch.cuda.device(first))
            work()  # Triton compiles, and cuBLAS makes this stream's workspace; neither can be recorded
            self._synchronize()
            recording = _Recording(self._pool)
            stack.callback(_recording.reset, _recording.set(recording))
            try:
                recording.begin(first)
                with RefuseHostReads():  # type: ignore[no-untyped-call]
                    work()
                recording.end()
            except BaseException:
                recording.abandon()
                raise
        return recording.replay

    def _synchronize(self) -> None:
        for stream in self._streams:
            torch.cuda.synchronize(stream.device)


class _Recording:
    """Graphs, each of one card, and the copies between them, which no graph can hold."""

    def __init__(self, pool: Any) -> None:
        self._pool = pool
        self._parts: list[Work] = []

    def begin(self, device: torch.device) -> None:
        self.device, self._graph = device, torch.cuda.CUDAGraph()
        torch.cuda.set_device(device)
        # Other threads may be using the device, and only this one is bound by the capture's rules.
        self._graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")

    def end(self) -> None:
        self._graph.capture_end()
        self._parts.append(self._graph.replay)

    def hand_over(self, tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
        with _disable_current_modes():
            self.end()
            copies = [torch.empty_like(tensor, device=device) for tensor in tensors]
            self._parts += [partial(copy.copy_, tensor) for copy, tensor in zip(copies, tensors, strict=True)]
            self.begin(device)
        return copies

    @torch.inference_mode()
    def replay(self) -> None:
        for part in self._parts:
            part()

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


_recording: ContextVar[_Recording | None] = ContextVar("recording", default=None)


def hand_over(tensors: Sequence[Tensor], device: torch.device) -> list[Tensor]:
    """Copy `tensors` from other cards to `device`, where the work goes on. A recording starts a new graph."""
    recording = _recording.get()
    if recording and (tensors or recording.device != device):
        return recording.hand_over(tensors, device)
    return [tensor.to(device) for tensor in tensors]


@cache
def _side_stream(default: torch.cuda.Stream) -> torch.cuda.Stream:
    """One for each card, since cuBLAS keeps a workspace of up to 32 MiB for every stream that it sees."""
    return torch.cuda.Stream(default.device)
