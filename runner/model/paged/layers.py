"""What each layer keeps between steps. A "layer" is one call that keeps something; some have two."""

from dataclasses import dataclass, replace
from math import prod

import torch

from runner.engine.layout import Window
from runner.kernels.layer_cache import token_bytes
from runner.kernels.paged import HeadShape, Scoring
from runner.kernels.states import StateShape


class NotPageableError(Exception):
    """The model needs something that the paged backend does not do. The message says what."""


@dataclass(frozen=True)
class AttentionLayer:
    heads: int
    shape: HeadShape
    dtype: torch.dtype
    device: torch.device
    scale: float
    window: Window | None = None
    softcap: float | None = None
    has_sinks: bool = False
    repeats: int | None = None  # an earlier layer whose keys and values it is given
    quantised: bool = False  # Its cache has 8 bits.

    @property
    def cache_dtype(self) -> torch.dtype:
        return torch.int8 if self.quantised else self.dtype

    @property
    def token_bytes(self) -> int:
        return token_bytes(self.shape, self.cache_dtype)

    @property
    def kind(self) -> "AttentionLayer":
        """Equal for layers that ask the same of a kernel."""
        return replace(self, repeats=None)

    def scoring(self, sinks: torch.Tensor | None) -> Scoring:
        if self.window is None:
            return Scoring(self.scale, softcap=self.softcap, sinks=sinks)
        return Scoring(self.scale, self.window.size, self.window.chunked, self.softcap, sinks)


@dataclass(frozen=True)
class RecurrentLayer:
    """A convolution or a scan."""

    shape: StateShape
    dtype: torch.dtype  # of its inputs; its states are float32
    device: torch.device

    @property
    def state_bytes(self) -> int:
        """Of one slot."""
        return prod(self.shape.memory(1)) * torch.float32.itemsize


Layer = AttentionLayer | RecurrentLayer
