"""What a cache's blocks and recurrent states cost on each device."""

from collections import Counter
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import torch

from runner.engine.layout import CacheLayout, Window
from runner.model.paged.groups import LayerGroups
from runner.model.paged.layers import Layer, RecurrentLayer
from runner.model.step_limits import StepLimits

PADDED_COPIES = 4  # A padded step holds the cache twice, and as much again in padding.
FEWEST_STATES = 4
_STATES_FOR_EACH_SEQUENCE = 3

DeviceBytes = Mapping[torch.device, int]


@dataclass(frozen=True)
class CacheCosts:
    windows: tuple[Window | None, ...]  # of each group of layers
    token_bytes: DeviceBytes  # of one token in one group's blocks
    state_bytes: DeviceBytes = field(default_factory=dict)  # of one slot

    @classmethod
    def paged(cls, layers: Sequence[Layer], groups: LayerGroups) -> "CacheCosts":
        state_bytes: Counter[torch.device] = Counter()
        for layer in layers:
            if isinstance(layer, RecurrentLayer):
                state_bytes[layer.device] += layer.state_bytes
        return cls(groups.windows, groups.token_bytes, state_bytes)

    @classmethod
    def padded(cls, own_cache_bytes: int, gpus: Sequence[int]) -> "CacheCosts":
        """An estimate, from a token's bytes in the model's own cache."""
        devices = [torch.device("cuda", gpu) for gpu in gpus] or [torch.device("cpu")]
        return cls((None,), dict.fromkeys(devices, own_cache_bytes * PADDED_COPIES // len(devices)))

    def sizes(self, layout: CacheLayout) -> Counter[torch.device]:
        tokens = layout.blocks * layout.block_size
        sizes = Counter({device: tokens * size for device, size in self.token_bytes.items()})
        sizes.update({device: layout.state_slots * size for device, size in self.state_bytes.items()})
        return sizes

    def room_for(
        self, context: int, tokens: int, limits: StepLimits, block_size: int
    ) -> Counter[torch.device]:
        """The least room in which sizing makes a cache of `tokens`, in sequences of `context`."""
        layout = CacheLayout(0, block_size, self.windows)
        one_sequence = layout.most_held(context, limits.tokens)
        all_sequences = -(-layout.most_held(context) * tokens // context)
        blocks = max(one_sequence, all_sequences)
        room = Counter({device: blocks * block_size * size for device, size in self.token_bytes.items()})
        for device, size in self.state_bytes.items():
            room[device] += states_beside(room[device], size, limits.sequences)
        return room


def most_states(sequences: int) -> int:
    return _STATES_FOR_EACH_SEQUENCE * sequences + FEWEST_STATES


def states_beside(block_bytes: int, state_bytes: int, sequences: int) -> int:
    """The bytes that recurrent states take beside that many of blocks: as many again, within limits."""
    return min(max(block_bytes, FEWEST_STATES * state_bytes), most_states(sequences) * state_bytes)
