"""Adds a LoRA adapter to a model's layers, however their weights are held."""

from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from runner.checkpoint.adapters import Adapter, Update


def apply_adapter(
    adapter: Adapter, model: Any, dtype: torch.dtype, device_of: Callable[[str], torch.device], *, merge: bool
) -> None:
    """With `merge`, plain weights take the update into themselves. Packed ones would round it away."""
    tied = {*model.all_tied_weights_keys, *model.all_tied_weights_keys.values()}
    for name, update in adapter.updates.items():
        base = model.get_submodule(name)
        kind = _AdaptedEmbedding if hasattr(base, "num_embeddings") else _AdaptedLinear
        adapted = kind(base, update, dtype, device_of(name))
        has_own_weight = type(base) is nn.Linear and not base.weight.is_meta and f"{name}.weight" not in tied
        if merge and has_own_weight:
            base.weight.data = adapted.weight
        else:
            model.set_submodule(name, adapted)


class _Adapted(nn.Module):
    """A module and its low-rank update. `up` includes the update's scale."""

    def __init__(self, base: Any, update: Update, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__()
        self.base = base
        self.down = nn.Buffer(update.down.read().to(device, dtype, copy=True))
        self.up = nn.Buffer((update.up.read().float() * update.scale).to(device, dtype))


class _AdaptedLinear(_Adapted):
    def __init__(self, base: Any, update: Update, dtype: torch.dtype, device: torch.device) -> None:
        super().__init__(base, update, dtype, device)
        self.out_features, self.in_features = len(self.up), self.down.shape[1]
        self.bias = getattr(base, "bias", None)
        self.gains: Tensor | None = None  # DoRA: what brings each output's weights to their magnitude
        if update.magnitudes:
            magnitudes = update.magnitudes.read().to(device)
            self.gains = (magnitudes / self._updated_weight().norm(dim=1)).to(dtype)

    def forward(self, x: Tensor) -> Tensor:
        out: Tensor = self.base(x)
        low_rank = nn.functional.linear(x.to(out.device), self.down)
        out = out + nn.functional.linear(low_rank, self.up)
        if self.gains is None:
            return out
        bias: Tensor | int = 0 if self.bias is None else self.bias
        return (out - bias) * self.gains + bias

    @cached_property
    def weight(self) -> Tensor:
        """For a model that reads a layer's weights instead of calling it."""
        weight = self._updated_weight()
        if self.gains is not None:
            weight = weight * self.gains[:, None]
        return weight.to(self.up.dtype)

    def _updated_weight(self) -> Tensor:
        weight: Tensor = self.base.unpack() if hasattr(self.base, "unpack") else self.base.weight
        if isinstance(self.base, Conv1D):
            weight = weight.T
        return weight.float() + self.up.float() @ self.down.float()


class _AdaptedEmbedding(_Adapted):
    @cached_property
    def _scale(self) -> float:
        """Gemma's embedding scales its rows."""
        return float(getattr(self.base, "embed_scale", None) or 1)

    def forward(self, ids: Tensor) -> Tensor:
        rows: Tensor = self.base(ids)
        change = nn.functional.linear(self.down.T[ids.to(rows.device)], self.up)
        return rows + change * self._scale
