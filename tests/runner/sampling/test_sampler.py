import math

import pytest
import torch

from runner import GenerationError
from runner.sampling import device
from runner.sampling.logprobs import PromptScores, prompt_logprob_table
from runner.sampling.sampler import Draws, Pick, sample
from runner.sampling.thinking import ThinkingBudget
from tests.sampling import END, EVERY_KIND, PATHS, new_state, random_logits, run, tokens_of

VOCAB = 700
STEPS = random_logits(25, len(EVERY_KIND), VOCAB + 20)
on_both_paths = pytest.mark.parametrize("path", PATHS.values(), ids=PATHS)


def every_kind():
    return [new_state(VOCAB, seed=row, **settings) for row, settings in enumerate(EVERY_KIND)]


@on_both_paths
def test_each_row_of_a_mixed_batch_draws_what_it_draws_alone(path):
    together = run(STEPS, every_kind(), path)
    for row, state in enumerate(every_kind()):
        assert tokens_of(run(STEPS[:, row : row + 1], [state])[0]) == tokens_of(together[row])


@pytest.mark.parametrize("where", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_the_device_path_agrees_with_the_host(where):
    pairs = zip(run(STEPS, every_kind()), run(STEPS.to(where), every_kind(), PATHS["device"]), strict=True)
    for expected, draws in pairs:
        assert tokens_of(draws) == tokens_of(expected)
        assert draws[-1].mu == pytest.approx(expected[-1].mu, abs=1e-4)
        if wanted := expected[-1].logprob:
            assert draws[-1].logprob.logprob == pytest.approx(wanted.logprob, abs=1e-4)
            assert dict(draws[-1].logprob.top) == pytest.approx(dict(wanted.top), abs=1e-4)


SPENT = ThinkingBudget(
    tokens=1, opener=b"<", closer=b">", opened=True, ending=(8,), token_bytes=lambda _: b"a"
)


@on_both_paths
@pytest.mark.parametrize(
    ("settings", "rules", "expected"),
    [
        ({}, {}, [9, 9, 9]),
        ({"allowed_token_ids": [7]}, {}, [7, 7, 7]),
        ({}, {"bad_words": [[9]]}, [8, 8, 8]),
        ({}, {"bad_words": [[9, 9]]}, [9, 8, 9]),
        ({}, {"thinking": SPENT}, [9, 8, 9]),
    ],
)
def test_a_rule_holds_when_it_is_the_requests_only_one(path, settings, rules, expected):
    state = new_state(10, rules=rules, temperature=0, **settings)
    steps = torch.arange(10.0).expand(3, 1, 10)
    assert tokens_of(run(steps, [state], path)[0]) == expected


def test_rounding_in_the_logits_does_not_change_a_seeded_reply():
    steps = random_logits(100, 1, 50_000, spread=1.0)
    rounded = steps + random_logits(100, 1, 50_000, seed=1, spread=1e-5) + torch.linspace(0, 1e-4, 50_000)
    assert run(steps, [new_state(50_000)]) == run(rounded, [new_state(50_000)])


@on_both_paths
def test_sampling_changes_neither_logits_nor_states(path):
    logits, states = STEPS[0].clone(), every_kind()
    assert path(logits, states) == path(logits, states)
    assert torch.equal(logits, STEPS[0])


def test_replaying_the_tokens_restores_a_state():
    whole, restored = run(STEPS, every_kind()), every_kind()
    for state, draws in zip(restored, whole, strict=True):
        for draw in draws[:10]:
            state.advance(draw.token, draw.mu)
    assert run(STEPS[10:], restored) == [draws[10:] for draws in whole]


def test_seeds_and_choices_draw_differently():
    states = [new_state(VOCAB, seed=seed, index=index) for seed in (0, 1, -1) for index in (0, 1)]
    assert len({tuple(tokens_of(draws)) for draws in run(torch.zeros(5, 6, VOCAB), states)}) == 6


@on_both_paths
def test_padding_ids_are_never_chosen(path):
    steps = STEPS[:3].clone()
    steps[:, :, VOCAB:] = 99
    assert max(draw.token for draws in run(steps, every_kind(), path) for draw in draws) < VOCAB


@on_both_paths
def test_the_end_token_waits_for_min_tokens(path):
    steps = torch.zeros(4, 1, VOCAB)
    steps[:, :, END] = 99
    (draws,) = run(steps, [new_state(VOCAB, min_tokens=3)], path)
    assert tokens_of(draws).index(END) == 3


@on_both_paths
@pytest.mark.parametrize("bad", [math.nan, math.inf])
def test_bad_logits_fail_their_row_alone(path, bad):
    healthy = path(STEPS[0], every_kind())
    for row in range(len(EVERY_KIND)):
        logits = STEPS[0].clone()
        logits[row, 300] = bad
        draws = path(logits, every_kind())
        assert "NaN or infinite" in str(draws.pop(row))
        assert draws == healthy[:row] + healthy[row + 1 :]


@on_both_paths
def test_an_exception_fails_its_row_alone(path):
    states = every_kind()
    states[3] = new_state(VOCAB, min_tokens=1)
    states[3].allowed = lambda: 1 / 0
    draws, healthy = path(STEPS[0], states), path(STEPS[0], every_kind())
    assert isinstance(draws.pop(3), ZeroDivisionError)
    assert draws == healthy[:3] + healthy[4:]


@on_both_paths
def test_banning_every_token_says_so(path):
    (fault,) = path(torch.zeros(1, 4), [new_state(4, logit_bias=dict.fromkeys(range(4), -math.inf))])
    assert isinstance(fault, GenerationError)
    assert "logit_bias" in str(fault)


@on_both_paths
@pytest.mark.parametrize("settings", [*EVERY_KIND, {"temperature": 1e-40}, {"temperature": 2e-5}], ids=str)
def test_a_single_possible_token_is_drawn(path, settings):
    logits = torch.full((1, VOCAB), -math.inf)
    logits[0, 600] = -3
    assert tokens_of(run([logits] * 2, [new_state(VOCAB, **settings)], path)[0]) == [600, 600]


def test_logprobs_are_the_models_whatever_the_settings():
    logits = random_logits(1, VOCAB)
    (draw,) = sample(logits, [new_state(VOCAB, temperature=0.3, logit_bias={5: 100}, logprobs=2)])
    expected = logits[0].log_softmax(0)
    assert draw.logprob.token_id == draw.token == 5
    assert draw.logprob.logprob == pytest.approx(expected[5].item())
    assert [token for token, _ in draw.logprob.top] == expected.topk(2).indices.tolist()


def score(logits, target, top):
    scores = PromptScores([0, target], top)
    scores.add(prompt_logprob_table(logits, [target], top))
    return scores.entries[1]


def test_scores_are_finite_or_an_error():
    scored = score(torch.tensor([[0.0, -math.inf]]), 1, 5)
    assert (scored.logprob, scored.top) == (-9999, ((0, 0), (1, -9999)))
    with pytest.raises(GenerationError, match="NaN"):
        score(torch.tensor([[0.0, math.nan]]), 0, 0)


def test_a_batch_that_the_device_cannot_sample_is_sampled_row_by_row(monkeypatch):
    states, queued = every_kind(), device.QueuedDraws

    def short_of_memory(logits, group):
        if states[1] in group:
            raise torch.OutOfMemoryError("CUDA out of memory")
        return queued(logits, group)

    expected = PATHS["device"](STEPS[0], states)
    monkeypatch.setattr(device, "QueuedDraws", short_of_memory)
    draws = PATHS["device"](STEPS[0], states)
    assert isinstance(draws.pop(1), torch.OutOfMemoryError)
    assert tokens_of(draws) == tokens_of([expected[0], *expected[2:]])


@pytest.mark.parametrize("batched", [False, True], ids=PATHS)
def test_drafts_are_kept_up_to_the_first_wrong_one_and_change_no_draw(batched):
    kinds = [row for row, settings in enumerate(EVERY_KIND) if not (batched and "mirostat" in settings)]
    steps, states = STEPS[:4, kinds], [every_kind()[row] for row in kinds]
    expected = [tokens_of(draws) for draws in run(steps, [every_kind()[row] for row in kinds])]
    picks = []
    for row, (state, tokens) in enumerate(zip(states, expected, strict=True)):
        drafts = [token + (place == row % 4) for place, token in enumerate(tokens[:3])]
        picks.append(Pick(state, 4 * row, tuple(drafts)))
    drawn = Draws(steps.transpose(0, 1).flatten(0, 1), picks, batched=batched).read()
    assert [*map(tokens_of, drawn)] == [tokens[: row % 4 + 1] for row, tokens in enumerate(expected)]
    assert {state.generated for state in states} == {0}
