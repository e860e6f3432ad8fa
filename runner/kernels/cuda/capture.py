"""Records work as CUDA graphs, and leaves the device usable when a recording fails."""

from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch
from torch.utils._python_dispatch import TorchDispatchMode

Work = Callable[[], object]

_READS_VALUES = frozenset(
    {"_local_scalar_dense", "item", "is_nonzero", "equal", "nonzero", "masked_select", "_unique2"}
)


class UncapturableError(RuntimeError):
    """The work's course depends on values on the device, so a recording of it would not hold."""


class RefuseHostReads(TorchDispatchMode):
    """Raises in Python where an operation would wait for the device, which inside a capture breaks it."""

    def __init__(self, device: torch.device) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        self._device_type = device.type

    def __torch_dispatch__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = func.overloadpacket.__name__
        if name in _READS_VALUES and args[0].device.type == self._device_type:
            raise UncapturableError(f"the forward pass reads a tensor's values on the host (aten.{name})")
        return func(*args, **(kwargs or {}))


class GraphRecorder:
    """Its graphs share one pool of memory, so they must run one at a time; record the largest first."""

    def __init__(self, device: torch.device) -> None:
        torch.cuda.empty_cache()  # A capture cannot reclaim cached memory, such as an earlier pool.
        self._device = device
        self._stream = torch.cuda.Stream(device)
        self._pool = torch.cuda.graph_pool_handle()

    def __call__(self, work: Work) -> Work:
        """Run `work` once, record it, and return what replays it."""
        graph = torch.cuda.CUDAGraph()
        torch.cuda.synchronize(self._device)
        with torch.cuda.device(self._device), torch.cuda.stream(self._stream):
            work()  # Triton compiles, and cuBLAS makes this stream's workspace; neither can be recorded
            self._stream.synchronize()
            # Other threads may be using the device, and only this one is bound by the capture's rules.
            graph.capture_begin(pool=self._pool, capture_error_mode="thread_local")
            try:
                with RefuseHostReads(self._device):
                    work()
                graph.capture_end()
            except BaseException:
                self._abandon(graph)
                raise
        return graph.replay

    def _abandon(self, graph: torch.cuda.CUDAGraph) -> None:
        """When CUDA has voided a capture, `capture_end` raises before it has undone `capture_begin`."""
        with suppress(RuntimeError):
            graph.capture_end()
        with suppress(RuntimeError):
            torch._C._cuda_endAllocateToPool(torch.cuda.current_device(), self._pool)
        # Only a capture that ends well takes the random generator out of its capturing state.
        with suppress(RuntimeError), torch.cuda.graph(torch.cuda.CUDAGraph(), stream=self._stream):
            torch.zeros(1, device=self._device)
