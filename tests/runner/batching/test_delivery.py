import pytest

from runner.batching import delivery


@pytest.mark.parametrize(("requests", "usual"), [(1, 0.05), (32, 0.05), (64, 0.1), (1000, 0.25)])
def test_a_crowds_tokens_gather_for_longer_and_not_in_step(monkeypatch, requests, usual):
    monkeypatch.setattr(delivery, "_sending", set(range(requests)))
    waits = {delivery._gather_seconds() for _ in range(20)}
    assert len(waits) > 1
    assert all(0.75 * usual <= wait <= 1.25 * usual for wait in waits)
