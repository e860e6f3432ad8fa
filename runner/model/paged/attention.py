"""The attention function that transformers calls in place of its own."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from runner.model.paged.deferred import take_rotation
from runner.model.paged.layers import NotPageableError
from runner.model.paged.step import Step


def paged_attention(
    module: Any,
    query: Tensor,  # [1, heads, tokens, key_dim]
    key: Tensor,  # [1, kv_heads, tokens, key_dim]
    value: Tensor,
    attention_mask: Any,
    *,
    paged_step: Step | None = None,
    **settings: Any,
) -> tuple[Tensor, None]:  # [1, tokens, heads, value_dim]
    if paged_step is None:
        raise NotPageableError("its layers drop extra arguments")
    query, key, settings["rotation"] = take_rotation(query, key)
    if query.dtype != value.dtype:  # some models rotate in float32
        query, key = query.to(value.dtype), key.to(value.dtype)
    query, key, value = query[0], key[0].transpose(0, 1), value[0].transpose(0, 1)
    if settings.get("scaling") is None:
        settings["scaling"] = query.shape[2] ** -0.5
    latent = latent_of(module)
    if latent is not None:
        query = latent.absorb(query)
    output = paged_step.attend(module, query.transpose(0, 1), key, value, attention_mask, settings)
    if latent is not None:
        output = latent.expand(output)
    return output[None], None


class Latent(nn.Module):
    """Stands in for the `expand_kv` of latent attention (MLA), so that only the latent is cached.

    The expansion is linear, so it can be applied to the queries and the results instead of every key.
    """

    to_keys: Tensor  # [heads, plain part of key_dim, rank]
    to_values: Tensor  # [heads, rank, value_dim]

    def __init__(self, expand_kv: Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]) -> None:
        super().__init__()
        self._expand_kv = expand_kv

    def forward(self, latent: Tensor, rotary: Tensor) -> tuple[Tensor, Tensor]:  # all [1, 1, tokens, size]
        if not hasattr(self, "to_keys"):
            # Read by expanding the identity, which works whatever form the weights are in.
            rank = latent.shape[3]
            identity = torch.eye(rank, dtype=latent.dtype, device=latent.device)
            no_rotary = rotary.new_zeros(1, 1, rank, rotary.shape[3])
            keys, values = self._expand_kv(identity[None, None], no_rotary)
            plain = keys[0, :, :, : keys.shape[3] - rotary.shape[3]]
            self.to_keys = nn.Buffer(plain.mT.contiguous(), persistent=False)
            self.to_values = nn.Buffer(values[0].contiguous(), persistent=False)
        return torch.cat([latent, rotary.to(latent.dtype)], dim=3), latent

    def absorb(self, query: Tensor) -> Tensor:  # [heads, tokens, key_dim] to [heads, tokens, rank + rotary]
        plain = self.to_keys.shape[1]
        return torch.cat([query[..., :plain] @ self.to_keys, query[..., plain:]], dim=2)

    def expand(self, mixed: Tensor) -> Tensor:  # [tokens, heads, rank] to [tokens, heads, value_dim]
        return (mixed.transpose(0, 1) @ self.to_values).transpose(0, 1).contiguous()


def latent_of(module: Any) -> Latent | None:
    latent: Latent | None = module._modules.get("latent")
    return latent
