"""How a recurrent layer's states lie in memory.

A slot holds two states, whose ids are `slot` (side 0) and `slot + slots` (side 1). A sequence that decodes
reads one and writes the other, so the state from before a step is still there if the step must be run again.

A convolution's state is small, and each side has its own. A scan's two sides share one matrix. The earlier
state is that matrix, and the later is the matrix after a pending update: one token's decay, key and value.
"""

from dataclasses import dataclass
from typing import NamedTuple

import torch
from torch import Tensor

NO_SIDE = -1
_ALIGNMENT = 32  # floats: each head starts on a cache line of a GPU


@dataclass(frozen=True)
class ConvolutionShape:
    """A state is the latest `taps - 1` inputs."""

    channels: int
    taps: int

    @property
    def state(self) -> tuple[int, ...]:
        return self.taps - 1, self.channels

    def memory(self, slots: int) -> tuple[int, ...]:
        """The shape of the float32 tensor that holds this many slots."""
        return 2 * slots, *self.state

    def read(self, memory: Tensor, state: int) -> Tensor:
        return memory[state]

    def write(self, memory: Tensor, state: int, values: Tensor) -> None:
        memory[state] = values


class ScanSlots(NamedTuple):
    """Views of a scan's memory, in the order in which they lie within each head."""

    matrices: Tensor  # [slots, heads, value_dim, key_dim]
    values: Tensor  # [slots, heads, value_dim]: of the pending update
    # [slots, heads, value_dim]: the side whose state has the update, or NO_SIDE. Each row says so itself,
    # and changes that with its part of the matrix, so a pass that stopped half way leaves no doubt.
    pending_sides: Tensor
    # One for each side, since all rows share them: some still read the old when others write the new.
    keys: Tensor  # [slots, heads, 2, key_dim]
    decays: Tensor  # [slots, heads, 2, decay_dim]


@dataclass(frozen=True)
class ScanShape:
    """A state is a matrix for each head."""

    heads: int
    key_heads: int
    key_dim: int
    value_dim: int
    decay_dim: int  # 1, or key_dim
    is_delta_rule: bool

    @classmethod
    def of(cls, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None) -> "ScanShape":
        """From the inputs of `Recurrences.scan`."""
        (_, key_heads, key_dim), (_, heads, value_dim) = key.shape, value.shape
        return cls(heads, key_heads, key_dim, value_dim, log_decay.shape[2], beta is not None)

    @property
    def state(self) -> tuple[int, ...]:
        return self.heads, self.value_dim, self.key_dim

    @property
    def head_floats(self) -> int:
        """What one head takes of a slot."""
        return -(-sum(self._part_sizes) // _ALIGNMENT) * _ALIGNMENT

    def memory(self, slots: int) -> tuple[int, ...]:
        """The shape of the float32 tensor that holds this many slots."""
        return slots, self.heads, self.head_floats

    def views(self, memory: Tensor) -> ScanSlots:
        sizes = self._part_sizes
        matrices, values, pending_sides, keys, decays = memory[..., : sum(sizes)].split_with_sizes(
            sizes, dim=2
        )
        return ScanSlots(
            matrices.unflatten(2, (self.value_dim, self.key_dim)),
            values,
            pending_sides,
            keys.unflatten(2, (2, self.key_dim)),
            decays.unflatten(2, (2, self.decay_dim)),
        )

    def read(self, memory: Tensor, state: int) -> Tensor:
        return self.gather(memory, torch.tensor([state], device=memory.device))[0]

    def gather(self, memory: Tensor, states: Tensor) -> Tensor:
        """A copy of the states with these ids."""
        views, sides, slots = self.views(memory), states // len(memory), states % len(memory)
        is_pending = (views.pending_sides[slots] == sides[:, None, None])[..., None]  # for each row
        # An update that is not pending may never have been written, and so may hold NaN.
        decays = views.decays[slots, :, sides, None].where(is_pending, 1)
        values = views.values[slots, :, :, None].where(is_pending, 0)
        keys = views.keys[slots, :, sides, None].where(is_pending.any(2, keepdim=True), 0)
        return views.matrices[slots].mul_(decays).addcmul_(values, keys)

    def write(self, memory: Tensor, state: int, values: Tensor) -> None:
        """The slot's other state is lost."""
        views, slot = self.views(memory), state % len(memory)
        views.matrices[slot] = values
        views.pending_sides[slot] = NO_SIDE

    @property
    def _part_sizes(self) -> list[int]:
        matrix = self.value_dim * self.key_dim
        return [matrix, self.value_dim, self.value_dim, 2 * self.key_dim, 2 * self.decay_dim]


StateShape = ConvolutionShape | ScanShape
