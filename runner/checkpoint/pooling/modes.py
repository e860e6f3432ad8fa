"""The ways of pooling a text's hidden states into one vector, by sentence-transformers' names for them."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

LAST_TOKEN = "lasttoken"


def pool(hidden_states: Tensor, mask: Tensor, modes: Sequence[str]) -> Tensor:
    """[texts, tokens, hidden] to [texts, modes * hidden], in float32. `mask` marks the tokens that count."""
    hidden_states, weights = hidden_states.float(), mask.float()
    return torch.cat([MODES[mode](hidden_states, weights) for mode in modes], dim=1)


def _first_token(hidden_states: Tensor, weights: Tensor) -> Tensor:
    return _token_at(hidden_states, weights.argmax(1))


def _last_token(hidden_states: Tensor, weights: Tensor) -> Tensor:
    return _token_at(hidden_states, (weights * _ranks(weights)).argmax(1))


def _maximum(hidden_states: Tensor, weights: Tensor) -> Tensor:
    return hidden_states.masked_fill(weights[:, :, None] == 0, -torch.inf).amax(1)


def _mean(hidden_states: Tensor, weights: Tensor) -> Tensor:
    return _weighted_sum(hidden_states, weights) / _total(weights)


def _mean_by_square_root(hidden_states: Tensor, weights: Tensor) -> Tensor:
    return _weighted_sum(hidden_states, weights) / _total(weights).sqrt()


def _mean_by_position(hidden_states: Tensor, weights: Tensor) -> Tensor:
    return _mean(hidden_states, weights * _ranks(weights))


def _token_at(hidden_states: Tensor, positions: Tensor) -> Tensor:
    return hidden_states.take_along_dim(positions[:, None, None], dim=1)[:, 0]


def _weighted_sum(hidden_states: Tensor, weights: Tensor) -> Tensor:
    return (hidden_states * weights[:, :, None]).sum(1)


def _total(weights: Tensor) -> Tensor:
    return weights.sum(1, keepdim=True).clamp(min=1)


def _ranks(weights: Tensor) -> Tensor:
    return torch.arange(1, weights.shape[1] + 1, device=weights.device)


MODES: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "cls": _first_token,
    "max": _maximum,
    "mean": _mean,
    "mean_sqrt_len_tokens": _mean_by_square_root,
    "weightedmean": _mean_by_position,
    LAST_TOKEN: _last_token,
}
