"""The filters of `host.apply_filters` for many rows at once, with no sort and no wait for the device."""

from collections.abc import Callable, Sequence

import numpy as np
import torch
from torch import Tensor

from runner.kernels.top_filter import TopFilter, largest_share
from runner.kernels.transfer import upload
from runner.sampling import mirostat
from runner.sampling.state import SamplingState

Filter = Callable[[Tensor, Tensor, TopFilter], None]  # changes weights [rows, vocab] by a setting [rows, 1]


def apply_filters(weights: Tensor, states: Sequence[SamplingState]) -> None:
    """Zero the probabilities of the tokens that each row's filters drop."""
    top_filter = states[0].rules.top_filter
    row_filters = [filters_of(state) for state in states]
    for apply in (_top_k, _top_p, _min_p, _typical, _mirostat_1, _mirostat_2):
        rows = [row for row, filters in enumerate(row_filters) if apply in filters]
        if not rows:
            continue
        settings = upload(np.array([[row_filters[row][apply]] for row in rows], np.float64), weights.device)
        if len(rows) == len(states):
            apply(weights, settings, top_filter)
        else:
            index = upload(rows, weights.device)
            selected = weights[index]
            apply(selected, settings, top_filter)
            weights[index] = selected


def filters_of(state: SamplingState) -> dict[Filter, float]:
    """The filters that are on, each with its setting."""
    params = state.params
    if state.greedy:
        return {}
    if state.mu is not None:
        if params.mirostat == 1:
            return {_mirostat_1: state.mu}
        return {_mirostat_2: mirostat.least_probability(state.mu)}
    filters: dict[Filter, float] = {}
    if 0 < params.top_k < state.token_limit:
        filters[_top_k] = params.top_k
    if params.top_p < 1:
        filters[_top_p] = params.top_p
    if params.min_p > 0:
        filters[_min_p] = params.min_p
    if params.typical_p < 1:
        filters[_typical] = params.typical_p
    return filters


def _top_k(weights: Tensor, count: Tensor, top_filter: TopFilter) -> None:
    top_filter(weights, count, count=True)


def _top_p(weights: Tensor, share: Tensor, top_filter: TopFilter) -> None:
    top_filter(weights, share, count=False)


def _min_p(weights: Tensor, share: Tensor, _: TopFilter) -> None:
    weights *= weights >= share.float() * weights.amax(1, keepdim=True)


def _typical(weights: Tensor, share: Tensor, _: TopFilter) -> None:
    mean_log = torch.xlogy(weights, weights).sum(1, keepdim=True) / weights.sum(1, keepdim=True)
    distance = (weights.log() - mean_log).abs()
    nearness = 0x7FFFFFFF - distance.view(torch.int32)  # A non-negative float's bits order as it does.
    weights *= largest_share(nearness, weights, share)


def _mirostat_1(weights: Tensor, mu: Tensor, top_filter: TopFilter) -> None:
    vocab = weights.shape[1]
    likeliest = weights.topk(min(mirostat.FIT_TOKENS, vocab)).values
    counts = mirostat.zipf_top_k(likeliest, mu[:, 0], vocab)
    top_filter(weights, counts[:, None].double(), count=True)


def _mirostat_2(weights: Tensor, least: Tensor, _: TopFilter) -> None:
    weights *= weights >= torch.minimum(weights.amax(1, keepdim=True), least.float())
