import pytest

from app.hardware import Gpu
from app.network.messages import describe_runner, go_seconds
from app.settings import Settings


@pytest.mark.parametrize(
    ("duration", "seconds"), [("5s", 5), ("250ms", 0.25), ("1m30.5s", 90.5), ("1h0m0s", 3600), ("7µs", 7e-6)]
)
def test_go_durations_become_seconds(duration, seconds):
    assert go_seconds(duration) == pytest.approx(seconds)


@pytest.mark.parametrize("duration", ["", "5", "soon", "5s later", "-5s", 5, None])
def test_other_values_are_not_durations(duration):
    with pytest.raises(ValueError, match="not a Go duration"):
        go_seconds(duration)


def test_two_cards_are_reported_as_the_first_with_the_memory_of_both():
    cards = [Gpu(id=f"GPU-{n}", name="RTX 4090", memory_total=24 * 2**30) for n in range(2)]
    assert describe_runner(Settings(), cards)["gpu"] == {"id": "GPU-0", "name": "RTX 4090", "vram_mb": 49152}


def test_a_machine_without_a_card_reports_none():
    assert "gpu" not in describe_runner(Settings(), [])
