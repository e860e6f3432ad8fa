from concurrent.futures import ThreadPoolExecutor

import httpx
import pytest

from app.serving.gate import Gate, NoRoomError
from tests.app.server import CHAT, ENDLESS, HELLO, metric, post_unread, serving
from tests.e2e.worker import wait_until

SHORT = {"messages": HELLO, "max_tokens": 2}


def test_gate_takes_all_the_places_or_none():
    gate = Gate(3)
    gate.take(2)
    with pytest.raises(NoRoomError, match="2 of 3"):
        gate.take(2)
    assert gate.free == 1


def test_second_release_does_not_free_a_successors_place():
    gate = Gate(1)
    with gate.take(1) as permit:
        permit.release()
        gate.take(1)
    assert gate.in_flight == 1


def test_empty_slots_go_first_and_then_the_least_recently_filled():
    gate = Gate(4)
    for number in (3, 0, 1):
        gate.mark_filled(gate.places[number])
    assert [place.id for place in gate.take(4).places] == [2, 3, 0, 1]


def test_n_counts_n_times_and_a_refusal_does_not_touch_the_model(server, monkeypatch):
    refusals = metric(server, 'refusals_total{reason="capacity"}')
    with post_unread(server, CHAT, ENDLESS | {"n": 3}):
        wait_until(lambda: server.worker.streams, "it is submitted")
        assert server.http.get("/capacity").json() == {
            "capacity": 4,
            "in_flight": 3,
            "free": 1,
            "queued": 0,
            "queue_seconds": 0,
            "min_tokens_per_second": None,
        }
        assert metric(server, "occupancy") == 0.75
        assert server.http.post(CHAT, json=SHORT).status_code == 200
        monkeypatch.delattr(type(server.worker.llm), "prepare")
        refused = server.http.post(CHAT, json=SHORT | {"n": 2, "stream": True})
    assert (refused.status_code, refused.json()["error"]["code"]) == (503, "insufficient_capacity")
    assert "set QUEUE_SECONDS" in refused.json()["error"]["message"]
    assert int(refused.headers["retry-after"]) >= 1
    assert metric(server, 'refusals_total{reason="capacity"}') == refusals + 1


@pytest.mark.parametrize("stream", [False, True])
def test_clients_at_exactly_capacity_are_never_refused(server, stream):
    def run(_):
        statuses = set()
        with httpx.Client(trust_env=False, timeout=120) as http:
            for _ in range(15):
                with http.stream("POST", f"{server.url}/llm", json=SHORT | {"stream": stream}) as response:
                    statuses.add(response.status_code)
                    # As the orchestrator's relay does, go on at the first finish reason.
                    next((line for line in response.iter_lines() if '"finish_reason":"' in line), None)
        return statuses

    with ThreadPoolExecutor(4) as pool:
        assert list(pool.map(run, range(4))) == [{200}] * 4


def test_promised_speed_admits_one_to_an_idle_worker_and_refuses_the_next(long_model):
    with serving(long_model, min_tokens_per_second=1e6, overload_status=500) as server:
        with post_unread(server, "/llm", ENDLESS):
            wait_until(lambda: server.worker.streams, "it is submitted")
            refused = server.http.post("/llm", json=SHORT)
            assert server.http.get("/capacity").json()["free"] == 0
        assert (refused.status_code, "retry-after" in refused.headers) == (500, True)
        assert "insufficient capacity" in refused.json()["detail"]["msg"]
        assert metric(server, 'refusals_total{reason="speed"}') == 1
        server.wait_idle()
        assert server.http.post("/llm", json=SHORT).status_code == 200
