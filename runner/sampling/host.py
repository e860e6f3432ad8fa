"""Draw one row's token with NumPy, which on a CPU is several times faster at this than torch.

A draw has two rounds, each with its own noise. The first proposes a token from the whole distribution,
and it stands if the filters keep it. Otherwise the second picks from what they keep. Together they give
exactly the filtered distribution, and top-p seldom has to find its threshold.
"""

import math
from collections.abc import Sequence

import numpy as np
import torch
from numpy.typing import NDArray

from runner.errors import GenerationError
from runner.sampling import mirostat
from runner.sampling.logprobs import BAD_LOGITS, logprob_table, read_logprob
from runner.sampling.state import Draw, SamplingState

Floats = NDArray[np.float32]

BLOCK = 256  # tokens; a draw picks a block of the vocabulary first, and then a token in it
# Row b holds a ceiling for each of the eight tokens that byte b of a mask describes.
CEILINGS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.inf, -np.inf).astype(np.float32)


def draw(logits: Floats, state: SamplingState) -> Draw:
    drawn = _choose(logits, state)
    top = state.params.logprobs
    if top is None:
        return drawn
    (row,) = logprob_table(torch.from_numpy(logits[None]), torch.tensor([drawn.token]), top).tolist()
    return drawn._replace(logprob=read_logprob(row, drawn.token, top))


def _choose(logits: Floats, state: SamplingState) -> Draw:
    scores = adjust(logits, state)
    best = int(scores.argmax())  # the first NaN, if there is one
    check_peak(float(scores[best]))
    if state.greedy:
        return Draw(best, state.mu)

    # torch's softmax is faster than NumPy's exp alone, and wakes no threads for one row.
    scaled = torch.from_numpy(scores * np.float32(1 / state.params.temperature))
    weights = scaled.softmax(0).numpy()
    first, second = noise([state])[0]
    token = _pick(weights, first)
    if _surely_kept(weights, token, best, state):
        return Draw(token)
    apply_filters(weights, state)
    if not weights[token]:
        token = _pick(weights, second)
    return Draw(token, mirostat.next_mu(state, float(weights[token] / weights.sum())))


def noise(states: Sequence[SamplingState], rounds: int = 2) -> Floats:
    """[states, rounds, BLOCK + blocks]: a number for each place in a block, then for each block.

    The numbers are exponentially distributed, and never zero.
    """
    count = BLOCK + math.ceil(states[0].token_limit / BLOCK)
    random_bytes = b"".join([state.random_bytes(4 * rounds * count) for state in states])
    uniform = (np.frombuffer(random_bytes, "<u4") + 0.5) * 2.0**-32
    return np.asarray(-np.log(uniform), np.float32).reshape(len(states), rounds, count)


def check_peak(peak: float) -> None:
    """Refuse a row whose largest score shows that nothing can be drawn from it."""
    if peak == -np.inf:
        raise GenerationError("no token can come next: logit_bias, min_tokens or the constraint bans all")
    if not peak < np.inf:
        raise GenerationError(BAD_LOGITS)


def adjust(logits: Floats, state: SamplingState) -> Floats:
    """Apply bias, penalties and the mask. `logits` is left as it was."""
    scores = logits[: state.token_limit]
    edits = state.penalties.edits()
    if edits:
        scores = scores.copy()
    for edit in edits:
        old = scores[edit.tokens]
        scores[edit.tokens] = np.where(old > 0, old / edit.factor, old * edit.factor) + edit.shift
    allowed = state.allowed()
    if allowed is not None:
        scores = np.minimum(scores, CEILINGS.take(allowed, axis=0).ravel()[: len(scores)])
    return scores


def apply_filters(weights: Floats, state: SamplingState) -> None:
    """Zero the probabilities of the tokens that the filters drop. Tokens that tie at a threshold all stay."""
    params = state.params
    if state.mu is not None:
        _keep_mirostat(weights, params.mirostat, state.mu)
        return
    if params.top_k > 0:
        _keep_top(weights, params.top_k)
    if params.top_p < 1:
        weights *= weights >= _top_p_threshold(weights, params.top_p)
    if params.min_p > 0:
        weights *= weights >= params.min_p * weights.max()
    if params.typical_p < 1:
        _keep_typical(weights, params.typical_p)


def _pick(weights: Floats, noise: Floats) -> int:
    """The Gumbel-max trick, for the block and then inside it: the largest weight over exponential noise wins.

    Unlike a search of the running sum, that almost never changes with the rounding of the logits.
    """
    start = int((_block_totals(weights) / noise[BLOCK:]).argmax()) * BLOCK
    block = weights[start : start + BLOCK]
    return start + int((block / noise[: len(block)]).argmax())


def _surely_kept(weights: Floats, token: int, best: int, state: SamplingState) -> bool:
    """Whether min-p and top-p keep `token`. The other filters have no quick test."""
    params, weight = state.params, weights[token]
    if params.mirostat or params.top_k > 0 or params.typical_p < 1:
        return False
    if weight < params.min_p * weights[best]:
        return False
    if params.top_p == 1 or token == best:
        return True
    likelier_mass = np.einsum("i,i", weights, weights > weight)
    return bool(likelier_mass < params.top_p)


def _keep_top(weights: Floats, count: int) -> None:
    if count < len(weights):
        weights *= weights >= np.partition(weights, -count)[-count]


def _top_p_threshold(weights: Floats, top_p: float) -> float:
    total = float(weights.sum())
    # Tokens under this weight cannot add up to the share that is dropped, so they need no sorting.
    negligible = min(weights.max(), (1 - top_p) * total / len(weights))
    candidates = np.compress(weights >= negligible, weights)
    candidates.sort()
    falling = candidates[::-1]
    return float(falling[_reach(falling, top_p * total)])


def _keep_typical(weights: Floats, typical_p: float) -> None:
    tokens = np.flatnonzero(weights > 0)
    kept = weights[tokens]
    logs, total = np.log(kept), float(kept.sum())
    distance = np.abs(logs - (kept * logs).sum() / total)  # of a token's surprise from the entropy
    order = distance.argsort()
    farthest = order[_reach(kept[order], typical_p * total)]
    weights[tokens] = kept * (distance <= distance[farthest])


def _reach(weights: Floats, mass: float) -> int:
    """The first position at which the running sum reaches `mass`."""
    # A running sum cannot be vectorised, so take it over blocks first and then inside one.
    totals = _block_totals(weights).cumsum(dtype=np.float64)
    block = int(totals[:-1].searchsorted(mass))
    start = block * BLOCK
    before = totals[block - 1] if block else 0
    inside = before + weights[start : start + BLOCK].cumsum(dtype=np.float64)
    return start + int(inside[:-1].searchsorted(mass))


def _block_totals(weights: Floats) -> Floats:
    return np.add.reduceat(weights, np.arange(0, len(weights), BLOCK))


def _keep_mirostat(weights: Floats, version: int, mu: float) -> None:
    if version == 2:
        weights *= weights >= min(weights.max(), mirostat.least_probability(mu))
        return
    count = min(mirostat.FIT_TOKENS, len(weights))
    likeliest = torch.from_numpy(np.partition(weights, -count)[-count:]).sort(descending=True).values
    _keep_top(weights, int(mirostat.zipf_top_k(likeliest, torch.tensor(mu), len(weights))))
