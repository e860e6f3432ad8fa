"""The two operations that carry a state of fixed size along a sequence, and their references in torch."""

from collections.abc import Iterator
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import silu

from runner.kernels.states import ScanShape
from runner.kernels.transfer import upload

NO_SLOT = -1
UNIT_EPSILON = 1e-6  # added to a query's or key's squared length


@dataclass(frozen=True)
class StateBatch:
    """Which states a step reads and writes, by id. No state is both, so a step that fails can be run again.

    A sequence of one token may write the other state of its source's slot, if no other sequence reads that
    slot. Every other target has a slot to itself.

    A CUDA graph pads a step. Its last sequences are then empty, with the source NO_SLOT. Its tokens past
    `query_starts[-1]` belong to no sequence and have the target NO_SLOT. Their inputs and outputs may hold
    anything, and affect no other token.
    """

    query_starts: Tensor  # [sequences + 1] int32: each sequence's first token in the row
    sources: Tensor  # [sequences] int32: the state before its first token; NO_SLOT stands for zeros
    targets: Tensor  # [tokens] int32: where the state after each token goes, or NO_SLOT
    max_query_len: int  # an upper bound on one sequence's tokens; launches depend on it and on shapes alone

    def to(self, device: torch.device) -> "StateBatch":
        return StateBatch(
            upload(self.query_starts, device),
            upload(self.sources, device),
            upload(self.targets, device),
            self.max_query_len,
        )


class Recurrences(Protocol):
    """Inputs may have any strides. `states` is a layer's float32 memory, as `states.py` lays it out."""

    name: str

    def convolve(
        self,
        x: Tensor,  # [tokens, channels], and so is the result
        weight: Tensor,  # [channels, taps]
        bias: Tensor | None,
        states: Tensor,
        batch: StateBatch,
        *,
        activate: bool,  # with SiLU
    ) -> Tensor:
        """A causal convolution of each channel by itself."""

    def scan(
        self,
        query: Tensor,  # [tokens, key_heads, key_dim]
        key: Tensor,
        value: Tensor,  # [tokens, heads, value_dim], and so is the result
        log_decay: Tensor,  # [tokens, heads, 1 or key_dim]
        beta: Tensor | None,  # [tokens, heads]
        states: Tensor,
        batch: StateBatch,
    ) -> Tensor:
        """For each token: decay the state, add `value ⊗ key`, and return `state @ query`. That is Mamba-2.

        With `beta` it is the gated delta rule: keys get length 1 and queries `key_dim ** -0.5`, and in place
        of the value comes `beta * (value - state @ key)`.
        """


class ReferenceRecurrences:
    """Token by token, on any device."""

    name = "reference"

    def convolve(
        self,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        states: Tensor,
        batch: StateBatch,
        *,
        activate: bool,
    ) -> Tensor:
        sources, turns = _schedule(batch)
        latest, output = states[sources], states.new_zeros(x.shape)
        latest[sources == NO_SLOT] = 0
        for tokens in turns:
            window = torch.cat([latest[: len(tokens)], x[tokens, None].float()], dim=1)
            output[tokens] = (window * weight.T).sum(1)
            latest, targets = window[:, 1:], batch.targets[tokens]
            states[targets[targets != NO_SLOT]] = latest[targets != NO_SLOT]
        if bias is not None:
            output += bias
        return (silu(output) if activate else output).to(x.dtype)

    def scan(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        log_decay: Tensor,
        beta: Tensor | None,
        states: Tensor,
        batch: StateBatch,
    ) -> Tensor:
        shape = ScanShape.of(key, value, log_decay, beta)
        query = query.float().repeat_interleave(shape.heads // shape.key_heads, dim=1)
        key = key.float().repeat_interleave(shape.heads // shape.key_heads, dim=1)
        if beta is not None:
            query, key = _unit(query) * shape.key_dim**-0.5, _unit(key)
        decay, views = log_decay.float().exp(), shape.views(states)

        sources, turns = _schedule(batch)
        state, output = shape.gather(states, sources), states.new_zeros(value.shape)
        state[sources == NO_SLOT] = 0
        for tokens in turns:
            state = state[: len(tokens)]
            # A target gets the matrix from before the token, and the token's update as pending.
            (kept,) = (batch.targets[tokens] != NO_SLOT).nonzero(as_tuple=True)
            targets = batch.targets[tokens[kept]]
            sides, slots = targets // len(states), targets % len(states)
            views.matrices[slots] = state[kept]

            state *= decay[tokens, :, None]
            added = value[tokens].float()
            if beta is not None:
                recalled = (state @ key[tokens, :, :, None]).squeeze(3)
                added = (added - recalled) * beta[tokens, :, None]
            state.addcmul_(added[..., None], key[tokens, :, None])
            output[tokens] = (state @ query[tokens, :, :, None]).squeeze(3)

            views.values[slots] = added[kept]
            views.keys[slots, :, sides] = key[tokens[kept]]
            views.decays[slots, :, sides] = decay[tokens[kept]]
            views.pending_sides[slots] = sides[:, None, None].float()
        return output.to(value.dtype)


def _unit(x: Tensor) -> Tensor:
    return x * (x.square().sum(-1, keepdim=True) + UNIT_EPSILON).rsqrt()


def _schedule(batch: StateBatch) -> tuple[Tensor, Iterator[Tensor]]:
    """The sources, widest sequence first. In that order, all first tokens, then all second ones, and on."""
    widths, order = batch.query_starts.diff().sort(descending=True)
    starts = batch.query_starts[order]
    turns = (starts[widths > offset] + offset for offset in range(int(widths[0])))
    return batch.sources[order], turns
