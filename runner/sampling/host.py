"""Draw one row's token with NumPy, which on a CPU is several times faster at this than torch.

A draw has two rounds, each with its own noise. The first proposes a token from the whole distribution,
and it stands if the filters keep it. Otherwise the second picks from what they keep. Together they give
exactly the filtered distribution, and top-p seldom has to find where its cut lies.
"""

import numpy as np
from numpy.typing import NDArray

from runner.errors import GenerationError
from runner.sampling import mirostat
from runner.sampling.state import Draw, SamplingState

Floats = NDArray[np.float32]

BLOCK = 256
# Row b holds a ceiling for each of the eight tokens that byte b of a mask describes.
CEILINGS = np.where(np.arange(256)[:, None] >> np.arange(8) & 1, np.inf, -np.inf).astype(np.float32)


def draw(logits: Floats, state: SamplingState) -> Draw:
    scores = adjust(logits, state)
    best = int(scores.argmax())  # the first NaN, if there is one
    check_peak(float(scores[best]))
    if state.greedy:
        return Draw(best, state.mu)

    weights = np.zeros(-(-len(scores) // BLOCK) * BLOCK, np.float32)  # the likeliest token weighs 1
    real = weights[: len(scores)]
    np.subtract(scores, scores[best], out=real)
    real *= np.float32(1 / state.params.temperature)
    np.exp(real, out=real)

    first, second = state.noise(2 * (len(weights) // BLOCK + BLOCK)).reshape(2, -1)
    token = _pick(weights, first)
    if _surely_kept(weights, token, state):
        return Draw(token)
    truncate(real, state)
    if not weights[token]:
        token = _pick(weights, second)
    if state.mu is None:
        return Draw(token)
    return Draw(token, mirostat.next_mu(state.params, state.mu, float(weights[token] / weights.sum())))


def check_peak(peak: float) -> None:
    """Refuse a row whose largest score shows that nothing can be drawn from it."""
    if peak == -np.inf:
        raise GenerationError("no token can come next: logit_bias, min_tokens or the constraint bans all")
    if not peak < np.inf:
        raise GenerationError("the model produced NaN or infinite logits; try another dtype")


def adjust(logits: Floats, state: SamplingState) -> Floats:
    """Apply bias, penalties and the mask. `logits` is left as it was."""
    scores = logits[: state.token_limit]
    if edits := state.penalties.edits():
        scores = scores.copy()
    for edit in edits:
        old = scores[edit.tokens]
        scores[edit.tokens] = np.where(old > 0, old / edit.factor, old * edit.factor) + edit.shift
    if (allowed := state.allowed()) is not None:
        scores = np.minimum(scores, CEILINGS.take(allowed, axis=0).ravel()[: len(scores)])
    return scores


def truncate(weights: Floats, state: SamplingState) -> None:
    """Zero the weights of the tokens that the filters drop. Tokens that tie at a cut all stay."""
    params = state.params
    if state.mu is not None:
        _truncate_mirostat(weights, params.mirostat, state.mu)
        return
    if params.top_k > 0:
        _keep_top(weights, params.top_k)
    if params.top_p < 1:
        weights *= weights >= _nucleus_floor(weights, params.top_p)
    if params.min_p > 0:
        weights *= weights >= params.min_p
    if params.typical_p < 1:
        _keep_typical(weights, params.typical_p)


def _pick(weights: Floats, noise: Floats) -> int:
    """Race the blocks, then the winner's tokens: the largest weight over exponential noise wins.

    Unlike a search of the running sum, a race almost never changes with the rounding of the logits.
    """
    blocks = weights.reshape(-1, BLOCK)
    block = int((np.einsum("ij->i", blocks) / noise[BLOCK:]).argmax())
    return block * BLOCK + int((blocks[block] / noise[:BLOCK]).argmax())


def _surely_kept(weights: Floats, token: int, state: SamplingState) -> bool:
    params, weight = state.params, weights[token]
    if params.mirostat or params.top_k > 0 or params.typical_p < 1 or weight < params.min_p:
        return False
    if params.top_p == 1 or weight == 1:
        return True
    return bool((weights * (weights > weight)).sum() < params.top_p * weights.sum())


def _keep_top(weights: Floats, count: int) -> None:
    if count < len(weights):
        weights *= weights >= np.partition(weights, -count)[-count]


def _nucleus_floor(weights: Floats, top_p: float) -> float:
    total = float(weights.sum())
    # Tokens under this weight cannot add up to the share that is dropped, so they need no sorting.
    candidates = np.compress(weights >= min(1.0, (1 - top_p) * total / len(weights)), weights)
    candidates.sort()
    falling = candidates[::-1]
    return float(falling[_reach(falling, top_p * total)])


def _keep_typical(weights: Floats, typical_p: float) -> None:
    tokens = np.flatnonzero(weights > 0)
    kept = weights[tokens]
    logs, total = np.log(kept), float(kept.sum())
    distance = np.abs(logs - (kept * logs).sum() / total)  # of a token's surprise from the entropy
    order = distance.argsort()
    weights[tokens] = kept * (distance <= distance[order[_reach(kept[order], typical_p * total)]])


def _reach(weights: Floats, mass: float) -> int:
    """The first position at which the running sum reaches `mass`."""
    return min(int(weights.cumsum(dtype=np.float64).searchsorted(mass)), len(weights) - 1)


def _truncate_mirostat(weights: Floats, version: int, mu: float) -> None:
    if version == 2:
        weights *= weights >= min(1.0, mirostat.least_probability(mu) * float(weights.sum()))
        return
    count = min(mirostat.FIT_TOKENS, len(weights))
    likeliest = np.sort(np.partition(weights, -count)[-count:])[::-1]
    _keep_top(weights, mirostat.zipf_top_k(likeliest, mu, len(weights)))
