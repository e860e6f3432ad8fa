import torch

from dev.card import Card
from runner.kernels.timing import fastest, gathered_trials


def test_the_fastest_candidate_that_is_right_is_kept(cards):
    machine = cards(Card(), Card(), timed=True)
    machine.duration = lambda name, _: {"mul": 0.04, "add": 0.01}.get(name, 0)
    x = torch.ones(4, device=1)
    candidates = {
        "slow": lambda: x * 2,
        "wrong": lambda: x - 1,
        "broken": lambda: x.view(3),
        "uncapturable": lambda: x / (x[0].item() / 2),
        "fast": lambda: x + x,
    }
    with gathered_trials() as trials:
        assert fastest(candidates, x + 1, 1e-3) == "fast"
    assert [trial.name for trial in trials if trial.fault] == ["wrong", "broken", "uncapturable"]
    assert trials[-1].rival_seconds > 2 * trials[-1].seconds > 0.019
    assert fastest(candidates, x + 1, 1e-3, replayed=False) == "uncapturable"
    assert fastest(candidates, x + 7, 1e-3) is None
