"""Mirostat (Basu et al., 2021): filter so that the text's surprise, in bits, stays near a target."""

import math

import torch
from torch import Tensor

from runner.sampling.state import SamplingState

FIT_TOKENS = 100  # version 1 fits Zipf's law to this many of the likeliest tokens


def zipf_top_k(likeliest: Tensor, mu: Tensor, vocab: int) -> Tensor:
    """Version 1: how many tokens each row keeps, given its largest probabilities in falling order."""
    possible = likeliest[..., 1:] > 0
    ranks = torch.arange(1, likeliest.shape[-1] + 1, dtype=torch.float64, device=likeliest.device)
    steps = ranks.log().diff() * possible
    drops = torch.where(possible, -likeliest.double().log().diff(), 0)
    exponent = ((steps * drops).sum(-1) / steps.square().sum(-1)).nan_to_num().clamp(min=1e-6)
    excess = torch.where(exponent == 1, 1e-9, exponent - 1)
    log_k = ((excess / -torch.expm1(-excess * math.log(vocab))).log() + mu * math.log(2)) / exponent
    return log_k.exp().clamp(1, vocab).long()


def least_probability(mu: float) -> float:
    """Version 2: tokens less likely than this are more surprising than μ, and are dropped."""
    return math.exp2(-max(mu, 0.0))


def next_mu(state: SamplingState, probability: float) -> float | None:
    """Correct μ by the error in the surprise of the token drawn from the filtered distribution."""
    if state.mu is None:
        return None
    return state.mu - state.params.mirostat_eta * (-math.log2(probability) - state.params.mirostat_tau)
