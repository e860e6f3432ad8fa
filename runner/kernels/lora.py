"""Low-rank products (LoRA) in which each token has an adapter of its own choice, and their torch reference.

An adapter adds `x @ down.T @ up` to a linear layer's result. The two halves are called shrink and expand.
"""

from collections.abc import Sequence
from itertools import accumulate
from typing import Protocol

import torch
from torch import Tensor

from runner.kernels.matrix import Routes
from runner.kernels.transfer import overwrite

NO_ADAPTER = -1  # in place of an adapter's index


class LoraStack:
    """Room for `count` adapters on one product, at addresses that never change, so a graph can read it.

    A product of merged layers, such as Q, K and V, has a part for each, with that layer's `widths` columns.
    """

    def __init__(
        self,
        inputs: int,
        widths: Sequence[int],
        *,
        count: int,
        max_rank: int,
        dtype: torch.dtype,
        device: torch.device,
    ) -> None:
        self.inputs, self.outputs, self.widths = inputs, sum(widths), tuple(widths)
        self.count, self.max_rank = count, max_rank
        starts = [0, *accumulate(widths)]
        self.columns = [slice(start, start + width) for start, width in zip(starts, widths, strict=False)]
        self.starts = torch.tensor(starts, dtype=torch.int32, device=device)
        self.ranks = torch.zeros((len(widths), count), dtype=torch.int32, device=device)
        # Rows past an adapter's rank may be those of an earlier one.
        self.down = torch.zeros((len(widths), count, max_rank, inputs), dtype=dtype, device=device)
        self.up = torch.zeros((count, max_rank, self.outputs), dtype=dtype, device=device)

    @property
    def nbytes(self) -> int:
        return self.down.nbytes + self.up.nbytes

    def write(self, index: int, part: int, down: Tensor, up: Tensor) -> None:
        """`down` is [rank, inputs]. `up` is [rank, the part's width], and includes the adapter's scale."""
        rank = len(down)
        overwrite([self.down[part, index, :rank]], down.to(self.down.dtype).contiguous())
        overwrite([self.up[index, :rank, self.columns[part]]], up.to(self.up.dtype).contiguous())
        self.ranks[part, index].fill_(rank)

    def clear(self, index: int) -> None:
        self.ranks[:, index].zero_()

    def require_fit(self, x: Tensor, out: Tensor, routes: Routes) -> None:
        """For kernels that go by addresses."""
        tokens = len(routes.choices)
        shapes_fit = x.shape == (tokens, self.inputs) and out.shape == (tokens, self.outputs)
        types_fit = x.dtype == out.dtype == self.up.dtype
        if not (shapes_fit and types_fit and x.is_contiguous() and out.is_contiguous()):
            raise ValueError(
                f"adapters of {self.inputs} to {self.outputs} {self.up.dtype} values for {tokens} tokens "
                f"cannot take {x.dtype} {tuple(x.shape)} to {out.dtype} {tuple(out.shape)}"
            )


def adapter_routes(indices: Tensor, count: int) -> Routes:
    """Adapters are routed to as experts are, with one choice for each token."""
    return Routes(indices.remainder(count + 1)[:, None], count)  # NO_ADAPTER becomes "no expert"


class LoraKernel(Protocol):
    name: str

    def add(self, x: Tensor, out: Tensor, stack: LoraStack, routes: Routes) -> None:
        """Add to each row of `out` what its token's adapter makes of that row of `x`."""


class ReferenceLora:
    """Multiplies by every adapter and keeps one's result. It never waits for the device."""

    name = "reference"

    def add(self, x: Tensor, out: Tensor, stack: LoraStack, routes: Routes) -> None:
        is_chosen = routes.choices == torch.arange(stack.count, device=x.device)  # [tokens, count]
        rank_rows = torch.arange(stack.max_rank, device=x.device)
        for part, columns in enumerate(stack.columns):
            is_used = rank_rows < stack.ranks[part, :, None]  # [count, max_rank]
            is_own = (is_chosen[:, :, None] & is_used).flatten(1)
            low_rank = (x @ stack.down[part].flatten(0, 1).T).masked_fill_(~is_own, 0)
            out[:, columns] += low_rank @ stack.up.flatten(0, 1)[:, columns]
