"""The two operations that carry a state of fixed size along a sequence, and their references in torch."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Protocol

import torch
from torch import Tensor
from torch.nn.functional import silu

from runner.kernels.transfer import upload

NO_SLOT = -1
UNIT_EPSILON = 1e-6  # added to a query's or key's squared length


@dataclass(frozen=True)
class StateBatch:
    """Which slots a step reads and writes. No slot is both, so a step that fails can be run again.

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
    """Inputs may have any strides. States are float32 and contiguous, and so is the arithmetic."""

    name: str

    def convolve(
        self,
        x: Tensor,  # [tokens, channels], and so is the result
        weight: Tensor,  # [channels, taps]
        bias: Tensor | None,
        states: Tensor,  # [slots, taps - 1, channels]: the latest inputs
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
        states: Tensor,  # [slots, heads, value_dim, key_dim]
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
        def advance(state: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
            inputs = torch.cat([state, x[tokens, None].float()], dim=1)
            return inputs[:, 1:], (inputs * weight.T).sum(1)

        output = _walk(advance, states, batch, x.shape)
        output = output if bias is None else output + bias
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
        query, key = (x.float().repeat_interleave(value.shape[1] // x.shape[1], dim=1) for x in (query, key))
        if beta is not None:
            query, key = (x * (x.square().sum(-1, keepdim=True) + UNIT_EPSILON).rsqrt() for x in (query, key))
            query = query * key.shape[2] ** -0.5
        decay = log_decay.float().exp()

        def advance(state: Tensor, tokens: Tensor) -> tuple[Tensor, Tensor]:
            state, added = state * decay[tokens, :, None], value[tokens, :, :, None].float()
            if beta is not None:
                added = (added - state @ key[tokens, :, :, None]) * beta[tokens, :, None, None]
            state.addcmul_(added, key[tokens, :, None])
            return state, (state @ query[tokens, :, :, None]).squeeze(3)

        return _walk(advance, states, batch, value.shape).to(value.dtype)


def _walk(
    advance: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]],  # (states, tokens) to (states, outputs)
    states: Tensor,
    batch: StateBatch,
    shape: torch.Size,
) -> Tensor:
    """Advance all sequences by their first token, then those that have one by their second, and so on."""
    widths, order = batch.query_starts.diff().sort(descending=True)
    starts, sources = batch.query_starts[order], batch.sources[order]
    state, output = states[sources], states.new_empty(shape)
    state[sources == NO_SLOT] = 0
    for offset in range(int(widths[0])):
        tokens = starts[widths > offset] + offset
        state, output[tokens] = advance(state[: len(tokens)], tokens)
        kept = batch.targets[tokens] != NO_SLOT
        states[batch.targets[tokens][kept]] = state[kept]
    return output
