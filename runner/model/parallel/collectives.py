"""Puts the ranks' results together inside a forward pass: over NCCL on cards, and the link on the CPU."""

import os
import threading
from collections.abc import Iterator, Mapping
from concurrent.futures import FIRST_COMPLETED, Future, wait
from contextlib import contextmanager
from datetime import timedelta
from functools import partial
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from runner.engine.loop import fulfil
from runner.errors import ModelLoadError
from runner.model.parallel.link import FOR_EVER, Link, dist
from runner.model.parallel.shards import Style

_NCCL_SECONDS = 60  # for the first sum, which hangs where cards wrongly claim that they reach each other


class Collective(NamedTuple):
    """An all-gather or all-reduce in a pass. Every rank must bring it a tensor of the same size."""

    gathers: bool
    rows: int
    width: int
    dtype: torch.dtype


class Collectives:
    """Until `are_joined`, a rank's shard runs alone as a smaller model, so that it can be tuned alone."""

    def __init__(self, link: Link, device: torch.device) -> None:
        self.link, self.device = link, device
        self.are_joined = False
        self.count = 0  # of the collectives that this rank has done, or queued
        self.uncalled: set[str] = set()  # split modules that no pass has reached
        self._record: list[Collective] | None = None
        self._nccl: Any = _start_nccl(link, device) if device.type == "cuda" else None

    def attach(self, model: nn.Module, styles: Mapping[str, Style]) -> None:
        """Make the split modules of `model` compute their shards."""
        for path, style in styles.items():
            module: Any = model.get_submodule(path)
            for inner in module.modules():
                _correct_sizes(inner)
            if style == "embedding":
                module.register_forward_hook(self._own_rows)
                module.forward = partial(_look_up, module.forward, _table_rows(module))
            elif style == "rowwise_split_input":
                module.register_forward_pre_hook(self._own_inputs)
            if style != "colwise":
                self.uncalled.add(path)
                gathers = style == "colwise_gather_output"
                module.register_forward_hook(partial(self._combine_outputs, path, gathers))
                module.all_reduce_residual = None if gathers else self._all_reduce_residual

    def all_reduce(self, own: Tensor) -> Tensor:
        """The sum of the ranks' tensors, the same to the last bit on each. It may overwrite `own`."""
        total = own.contiguous()
        others: list[Tensor] = []
        if self.are_joined and self._nccl:
            self._nccl.allreduce([total]).wait()
        elif self.are_joined:
            total, *others = self.link.all_gather(total)
        self._note(own, gathers=False)
        for part in others:
            total += part
        return total

    def all_gather(self, own: Tensor) -> Tensor:
        """The ranks' tensors, side by side in their last dimension."""
        if self.are_joined and not self._nccl:
            parts = self.link.all_gather(own.contiguous())
        else:
            stacked = torch.stack([own] * self.link.size)
            if self.are_joined:
                self._nccl._allgather_base(stacked.view(-1), own.contiguous().view(-1)).wait()
            parts = list(stacked)
        self._note(own, gathers=True)
        return torch.cat(parts, dim=-1)

    def join_with_zeros(self, collective: Collective) -> None:
        zeros = torch.zeros((collective.rows, collective.width), dtype=collective.dtype, device=self.device)
        if collective.gathers:
            self.all_gather(zeros)
        else:
            self.all_reduce(zeros)

    @contextmanager
    def recorded(self) -> Iterator[list[Collective]]:
        self._record = []
        try:
            yield self._record
        finally:
            self._record = None

    def _note(self, own: Tensor, *, gathers: bool) -> None:
        self.count += 1
        if self._record is not None:
            width = own.shape[-1]
            self._record.append(Collective(gathers, own.numel() // width, width, own.dtype))

    def _combine_outputs(self, path: str, gathers: bool, _: nn.Module, __: Any, output: Tensor) -> Tensor:
        self.uncalled.discard(path)
        return self.all_gather(output) if gathers else self.all_reduce(output)

    def _all_reduce_residual(self, residual: Tensor, total: Tensor) -> Tensor:
        """For fused layers, which have added this rank's result to the residual already."""
        return self.all_reduce(total.sub_(residual)).add_(residual)

    def _own_inputs(self, _: nn.Module, args: tuple[Tensor]) -> tuple[Tensor]:
        return (args[0].chunk(self.link.size, dim=-1)[self.link.rank].contiguous(),)

    def _own_rows(self, table: nn.Module, args: tuple[Tensor], rows: Tensor) -> Tensor:
        """Zero the embeddings of ids that another rank holds, so that the all-reduce gives each once."""
        is_own = args[0] // _table_rows(table) == self.link.rank
        return rows * is_own[..., None] if self.are_joined else rows


def _look_up(forward: Any, rows: int, ids: Tensor) -> Any:
    return forward(ids % rows)


def _table_rows(table: Any) -> int:
    return int(getattr(table, "base", table).num_embeddings)  # An adapter wraps it.


def _correct_sizes(module: nn.Module) -> None:
    """transformers set them from the whole model's configuration."""
    if isinstance(module, nn.Linear):
        module.out_features, module.in_features = module.weight.shape
    elif isinstance(module, nn.Embedding):
        module.num_embeddings, module.padding_idx = len(module.weight), None


def _start_nccl(link: Link, device: torch.device) -> Any:
    # Or torch would end the server's process over a lost rank, before its clients have been told.
    os.environ.setdefault("TORCH_NCCL_ASYNC_ERROR_HANDLING", "2")
    os.environ.setdefault("TORCH_NCCL_ENABLE_MONITORING", "0")
    nccl = dist.ProcessGroupNCCL
    options = nccl.Options()
    options._timeout = timedelta(seconds=FOR_EVER)  # The link and the engine's watchdog keep the time.
    group = nccl(dist.PrefixStore("nccl", link.store), link.rank, link.size, options)
    # Frees a card that waits for a lost rank. On a thread, since it blocks while a graph holds the group.
    link.ended.add_done_callback(lambda _: threading.Thread(target=group.abort, daemon=True).start())

    def count_ranks() -> float:
        with torch.cuda.device(device):
            ones = torch.ones(2**16, device=device)
            group.allreduce([ones]).wait()
            return float(ones.min())

    link.barrier()
    counted: Future[Any] = Future()
    threading.Thread(target=fulfil, args=(counted, count_ranks), daemon=True).start()
    wait([counted, link.ended], _NCCL_SECONDS, FIRST_COMPLETED)
    link.barrier()
    if not counted.done() or counted.result() != link.size:
        raise ModelLoadError("the cards do not reach each other through NCCL; try NCCL_P2P_DISABLE=1")
    return group
