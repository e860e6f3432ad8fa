"""Mirostat (Basu et al., 2021): truncate so that the text's surprise, in bits, stays near a target."""

import math

import numpy as np
from numpy.typing import NDArray

from runner.params import SamplingParams

FIT_TOKENS = 100  # version 1 fits Zipf's law to this many of the likeliest tokens


def zipf_top_k(likeliest: NDArray[np.float32], mu: float, vocab: int) -> int:
    """Version 1: how many tokens to keep, given the largest weights in falling order."""
    logs = np.log(likeliest[likeliest > 0], dtype=np.float64)
    if len(logs) < 2:
        return 1
    steps = np.diff(np.log(np.arange(1, len(logs) + 1)))
    exponent = max(float(steps @ -np.diff(logs) / (steps @ steps)), 1e-6)
    excess = exponent - 1 or 1e-9
    log_k = (math.log(excess / -math.expm1(-excess * math.log(vocab))) + mu * math.log(2)) / exponent
    return vocab if log_k >= math.log(vocab) else max(1, int(math.exp(log_k)))


def least_probability(mu: float) -> float:
    """Version 2: tokens less likely than this are more surprising than μ, and are dropped."""
    return math.exp2(-max(mu, 0.0))


def next_mu(params: SamplingParams, mu: float, probability: float) -> float:
    """Correct μ by the error in the surprise of the token drawn from the truncated distribution."""
    return mu - params.mirostat_eta * (-math.log2(probability) - params.mirostat_tau)
