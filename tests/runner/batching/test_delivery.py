from unittest.mock import MagicMock, Mock, call

import pytest

from runner.batching import delivery
from runner.sampling.state import Draw


@pytest.mark.parametrize(("requests", "usual"), [(1, 0.05), (32, 0.05), (64, 0.1), (1000, 0.25)])
def test_a_crowds_tokens_gather_for_longer_and_not_in_step(monkeypatch, requests, usual):
    monkeypatch.setattr(delivery, "_sending", set(range(requests)))
    waits = {delivery._gather_seconds() for _ in range(20)}
    assert len(waits) > 1
    assert all(0.75 * usual <= wait <= 1.25 * usual for wait in waits)


@pytest.mark.parametrize(
    ("step", "sent_after", "has_timer"),
    [(0.004, 12, True), (0.02, 2, True), (0.03, 1, False), (1.0, 1, False)],
)
def test_tokens_go_with_the_last_step_before_they_are_due(monkeypatch, step, sent_after, has_timer):
    clock = Mock(return_value=0.0)
    monkeypatch.setattr(delivery, "time", Mock(monotonic=clock))
    sender = delivery.Delivery(MagicMock(), Mock(), None)
    sender._started, sender._wakes, sender._due, sender._gap = True, Mock(), 0.05, step
    sender._asleep = False  # as its thread begins
    sender._sleep()
    assert sender._wakes.get.call_args == (call(timeout=0.05) if has_timer else call())

    choice, steps = Mock(retired=False, state=Mock(lacks_mask=False)), 0
    while not sender._wakes.put.called:
        steps += 1
        clock.return_value = steps * step
        sender.put(choice, Draw(5))
    assert steps == sent_after
