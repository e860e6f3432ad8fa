"""The filters of `host.truncate` for many rows at once, with no sort and no wait for the device."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from runner.kernels.top_filter import TopFilter, largest_share
from runner.kernels.transfer import upload
from runner.sampling import mirostat
from runner.sampling.state import SamplingState

Filter = Callable[[Tensor, Tensor, TopFilter], None]  # changes weights [rows, vocab] by a setting [rows, 1]


def truncate(weights: Tensor, states: Sequence[SamplingState]) -> None:
    """Zero the probabilities of the tokens that each row's filters drop."""
    settings, top_filter = [filters_of(state) for state in states], states[0].rules.top_filter
    for keep in (_top_k, _top_p, _min_p, _typical, _mirostat_1, _mirostat_2):
        if values := {row: chosen[keep] for row, chosen in enumerate(settings) if keep in chosen}:
            setting = upload(np.array(list(values.values()), np.float64)[:, None], weights.device)
            if len(values) == len(states):
                keep(weights, setting, top_filter)
            else:
                rows = upload(list(values), weights.device)
                keep(part := weights[rows], setting, top_filter)
                weights[rows] = part


def filters_of(state: SamplingState) -> dict[Filter, float]:
    params = state.params
    if state.greedy:
        return {}
    if state.mu is not None:
        least = mirostat.least_probability(state.mu)
        return {_mirostat_1: state.mu} if params.mirostat == 1 else {_mirostat_2: least}
    filters: list[tuple[Filter, float, bool]] = [
        (_top_k, params.top_k, 0 < params.top_k < state.token_limit),
        (_top_p, params.top_p, params.top_p < 1),
        (_min_p, params.min_p, params.min_p > 0),
        (_typical, params.typical_p, params.typical_p < 1),
    ]
    return {keep: value for keep, value, active in filters if active}


def _top_k(weights: Tensor, count: Tensor, top_filter: TopFilter) -> None:
    top_filter(weights, count, count=True)


def _top_p(weights: Tensor, share: Tensor, top_filter: TopFilter) -> None:
    top_filter(weights, share, count=False)


def _min_p(weights: Tensor, share: Tensor, _: TopFilter) -> None:
    weights *= weights >= share.float() * weights.amax(1, keepdim=True)


def _typical(weights: Tensor, share: Tensor, _: TopFilter) -> None:
    mean_log = torch.xlogy(weights, weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
    distance = (weights.log() - mean_log).abs()
    weights *= largest_share(0x7FFFFFFF - distance.view(torch.int32), weights, share)


def _mirostat_1(weights: Tensor, mu: Tensor, top_filter: TopFilter) -> None:
    vocab = weights.shape[1]
    likeliest = weights.topk(min(mirostat.FIT_TOKENS, vocab)).values
    top_filter(weights, mirostat.zipf_top_k(likeliest, mu[:, 0], vocab)[:, None].double(), count=True)


def _mirostat_2(weights: Tensor, least: Tensor, _: TopFilter) -> None:
    weights *= weights >= torch.minimum(weights.amax(1, keepdim=True), least.float())
