"""A layer's experts that are held in host memory, in a model that otherwise runs on cards."""

import copy
import functools
import sys
from typing import Any, NamedTuple

import torch
from accelerate.hooks import remove_hook_from_module
from torch import Tensor, nn

from runner.kernels.capture import is_being_recorded, on_host
from runner.kernels.matrix import Matrix
from runner.model.layers.experts import is_given_routes, routed_experts


class _Rows(NamedTuple):
    """What a step's tokens exchange with the CPU."""

    hidden: Tensor  # [tokens, hidden] float32
    choices: Tensor  # [tokens, top_k] int64
    weights: Tensor  # [tokens, top_k] float32
    output: Tensor  # [tokens, hidden] float32


class PinnedRows:
    """Pinned memory for one card's layers, which use it by turns. A graph keeps its addresses."""

    def __init__(self) -> None:
        self._buffers: dict[tuple[int, int, int], _Rows] = {}

    def take(self, tokens: int, width: int, top_k: int) -> _Rows:
        capacity = 1 << (tokens - 1).bit_length()
        if (capacity, width, top_k) not in self._buffers:
            self._buffers[capacity, width, top_k] = _allocate_rows(capacity, width, top_k)
        return _first(self._buffers[capacity, width, top_k], tokens)


class _Twins(NamedTuple):
    """Kept out of the model's tree of modules, so that no swap gives the CPU a card's kernel."""

    on_cpu: Any
    on_card: Any


class HostExperts(nn.Module):
    """The CPU's kernels compute a step of up to `most_cpu_tokens`. For a larger one, the weights go over."""

    def __init__(self, module: Any, up: Matrix, down: Matrix, card: torch.device, pinned: PinnedRows) -> None:
        """`module` is the model's own, without its weights."""
        super().__init__()
        remove_hook_from_module(module, recurse=True)
        in_float32 = copy.deepcopy(module).to("cpu", torch.float32)
        self._twins = _Twins(routed_experts(in_float32, up, down), routed_experts(module, up, down))
        self._pinned = pinned
        # The model's size counts them here.
        self.projections = nn.ModuleList([self._twins.on_cpu.up, self._twins.on_cpu.down])
        self.card = card
        self.most_cpu_tokens = sys.maxsize
        self.top_k = 0  # once it has run

    def forward(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        self.top_k = choices.shape[1]
        if len(hidden) > self.most_cpu_tokens and not is_being_recorded():
            return self.on_card(hidden, choices, weights)
        return self.on_cpu(hidden, choices, weights)

    def on_cpu(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """The card converts the types, and inside a graph makes the copies too."""
        tokens, width = hidden.shape
        rows = self._pinned.take(tokens, width, top_k=choices.shape[1])
        for pinned, own in zip(rows, (hidden, choices, weights), strict=False):
            pinned.copy_(own.to(pinned.dtype).contiguous(), non_blocking=True)
        on_host(functools.partial(_compute, self._twins.on_cpu, rows), self.card)
        return rows.output.to(self.card, non_blocking=True).to(hidden.dtype)

    def on_card(self, hidden: Tensor, choices: Tensor, weights: Tensor) -> Tensor:
        """Only after `visit_with`."""
        output: Tensor = self._twins.on_card(hidden, choices, weights)
        return output

    @property
    def matrices(self) -> list[Any]:
        """The up projections and the down projections, in host memory."""
        return [projection.matrix for projection in self.projections]

    def visit_with(self, up: Any, down: Any) -> None:
        """Set the matrices that `on_card` multiplies."""
        self._twins.on_card.up.matrix = up
        self._twins.on_card.down.matrix = down


class _ChosenRowsOnly(nn.Module):
    """Llama 4 gives each expert every token, with zeros where it is not chosen. Those stay on the card."""

    def __init__(self, experts: HostExperts, top_k: int) -> None:
        super().__init__()
        self.experts = experts
        self._count = experts.matrices[0].count
        self._top_k = top_k

    def forward(self, hidden: Tensor) -> Tensor:
        by_expert = hidden.view(self._count, -1, hidden.shape[1])  # [experts, tokens, hidden]
        is_chosen = by_expert.any(dim=2)
        tokens = torch.arange(by_expert.shape[1], device=hidden.device)
        ones = hidden.new_ones((len(tokens), 1))  # The rows are weighted already.
        output = torch.zeros_like(by_expert)
        for chosen in is_chosen.float().topk(self._top_k, dim=0).indices:
            output[chosen, tokens] = self.experts(by_expert[chosen, tokens], chosen[:, None], ones)
        return output.view_as(hidden)


def host_experts(
    module: Any, up: Matrix, down: Matrix, config: Any, card: torch.device, pinned: PinnedRows
) -> nn.Module:
    """What to put in the place of `module`, as `packed_experts` is for experts on a card."""
    experts = HostExperts(module, up, down, card, pinned)
    return experts if is_given_routes(module) else _ChosenRowsOnly(experts, config.num_experts_per_tok)


def most_cpu_tokens(model: nn.Module) -> int:
    """The largest step for which no experts are copied to a card."""
    layers = [module for module in model.modules() if isinstance(module, HostExperts)]
    return min((layer.most_cpu_tokens for layer in layers), default=sys.maxsize)


def _compute(experts: nn.Module, rows: _Rows, real_tokens: int | None) -> None:
    if real_tokens is not None and real_tokens < len(rows.hidden):
        rows.output[real_tokens:] = 0
        rows = _first(rows, real_tokens)
    rows.output.copy_(experts(rows.hidden, rows.choices, rows.weights))


def _first(rows: _Rows, tokens: int) -> _Rows:
    return _Rows(*(tensor[:tokens] for tensor in rows))


@torch.inference_mode(False)  # so that a pass in either mode can write to them
def _allocate_rows(tokens: int, width: int, top_k: int) -> _Rows:
    def pinned(columns: int, dtype: torch.dtype) -> Tensor:
        return torch.zeros((tokens, columns), dtype=dtype, pin_memory=True)

    return _Rows(
        hidden=pinned(width, torch.float32),
        choices=pinned(top_k, torch.int64),
        weights=pinned(top_k, torch.float32),
        output=pinned(width, torch.float32),
    )
