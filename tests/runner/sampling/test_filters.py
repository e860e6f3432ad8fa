"""Each setting against transformers' processor, or its formula."""

import math
from collections import Counter

import numpy as np
import pytest
import torch
from transformers import (
    MinPLogitsWarper,
    RepetitionPenaltyLogitsProcessor,
    TemperatureLogitsWarper,
    TopKLogitsWarper,
    TopPLogitsWarper,
    TypicalLogitsWarper,
)

from runner.sampling import device_filters, host, mirostat
from tests.sampling import PATHS, new_state, random_logits, run

WARPERS = {
    "temperature": TemperatureLogitsWarper,
    "top_k": TopKLogitsWarper,
    "top_p": TopPLogitsWarper,
    "min_p": MinPLogitsWarper,
    "typical_p": TypicalLogitsWarper,
}
FILTERS = [
    {"top_k": 1},
    {"top_k": 40},
    {"top_k": 10**30},
    {"top_p": 0.0},
    {"top_p": 0.5},
    {"top_p": 0.9},
    {"min_p": 0.05},
    {"min_p": 1.0},
    {"typical_p": 0.6},
    {"top_k": 300, "top_p": 0.9, "min_p": 0.01, "typical_p": 0.8},
]


def warped(logits, settings):
    for name, warper in WARPERS.items():
        if name in settings:
            logits = warper(settings[name])(None, logits)
    return logits.softmax(-1)


@pytest.mark.parametrize("spread", [0.3, 4.0])
@pytest.mark.parametrize("settings", FILTERS, ids=str)
def test_filters_keep_what_transformers_keeps(settings, spread):
    logits = random_logits(4, 1500, spread=spread)
    state = new_state(1500, **settings)
    expected = warped(logits.double(), settings) > 0
    on_host = logits.softmax(-1)
    for row in on_host.numpy():
        host.apply_filters(row, state)
    # Typical sampling drops tokens on both sides, so rounding can swap the two tokens at its edges.
    swapped = 2 if "typical_p" in settings else 0
    device_filters.apply_filters(on_device := logits.softmax(-1), [state] * 4)
    for kept in (on_host, on_device):
        assert ((kept > 0) != expected).sum() <= swapped


@pytest.mark.parametrize(
    "settings",
    [
        {"temperature": 1.3},
        {"temperature": 0.7, "top_p": 0.6},
        {"top_k": 30, "min_p": 0.1},
        {"typical_p": 0.4},
    ],
    ids=str,
)
def test_draws_follow_the_filtered_distribution(settings):
    draws, vocab = 4000, 600
    logits = random_logits(1, vocab, spread=1.5)
    (drawn,) = run([logits] * draws, [new_state(vocab, **settings)])
    counts = torch.tensor([draw.token for draw in drawn]).bincount(minlength=vocab)
    expected = warped(logits, settings)[0] * draws
    assert counts[expected == 0].sum() == 0
    common = expected >= 5
    cells = [*zip(counts[common], expected[common], strict=True)]
    if (rare := expected[~common].sum()) > 0:
        cells.append((counts[~common].sum(), rare))
    chi_square, freedom = sum((seen - due) ** 2 / due for seen, due in cells), len(cells) - 1
    assert chi_square < freedom + 4 * math.sqrt(2 * freedom)


def adjusted(logits, reply, **settings):
    state = new_state(logits.shape[1], **settings)
    for token in reply:
        state.advance(token)
    return torch.from_numpy(host.adjust(logits[0].numpy(), state))


@pytest.mark.parametrize(("window", "seen"), [(-1, [3, 4, 5, 9, 9]), (3, [5, 9, 9]), (1, [9]), (0, [])])
def test_repetition_penalty_matches_transformers_within_its_window(window, seen):
    logits = random_logits(1, 50)
    expected = RepetitionPenaltyLogitsProcessor(1.7)(torch.tensor([seen], dtype=torch.long), logits)[0]
    torch.testing.assert_close(
        adjusted(logits, [9, 9], repetition_penalty=1.7, repeat_last_n=window), expected
    )


def test_presence_and_frequency_count_the_reply_but_not_the_prompt():
    logits, reply = random_logits(1, 50), [9, 9, 9, 4]
    expected = logits[0].clone()
    for token, count in Counter(reply).items():
        expected[token] -= 0.5 + 0.25 * count
    torch.testing.assert_close(
        adjusted(logits, reply, presence_penalty=0.5, frequency_penalty=0.25), expected
    )


def test_bias_comes_before_the_repetition_penalty():
    scores = adjusted(torch.ones(1, 8), [], logit_bias={3: 5, 6: -math.inf}, repetition_penalty=2)
    assert scores.tolist() == [1, 1, 1, 3, 0.5, 0.5, -math.inf, 1]


@pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)
@pytest.mark.parametrize("version", [1, 2])
def test_mirostat_steers_surprise_to_tau(version, path):
    vocab, tau, eta = 2000, 3.0, 0.1
    logits = -1.1 * torch.arange(1.0, vocab + 1).log()[None]
    state = new_state(vocab, mirostat=version, mirostat_tau=tau, mirostat_eta=eta)
    assert state.mu == 2 * tau
    surprises = []
    for _ in range(200):
        mu, kept = state.mu, logits[0].softmax(0).numpy()
        host.apply_filters(kept, state)
        ((draw,),) = run([logits], [state], path)
        surprises.append(-math.log2(kept[draw.token] / kept.sum()))
        assert state.mu == pytest.approx(mu - eta * (surprises[-1] - tau), abs=1e-4)
    assert np.mean(surprises) == pytest.approx(tau, abs=0.25)


def test_mirostat_2_drops_tokens_more_surprising_than_mu():
    weights = np.array([0.5, 0.3, 0.15, 0.05], np.float32)
    host.apply_filters(weights, new_state(4, mirostat=2, mirostat_tau=1))
    assert (weights > 0).tolist() == [True, True, False, False]


def test_mirostat_1_chooses_k_by_the_papers_formula():
    vocab, exponent, mu = 50_000, 1.2, 10.0
    k = ((exponent - 1) * 2**mu / (1 - vocab ** (1 - exponent))) ** (1 / exponent)
    assert mirostat.zipf_top_k(torch.arange(1.0, 101) ** -exponent, torch.tensor(mu), vocab) == int(k)
