"""What the balancers do with a backend whose every move the test controls."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from tests.e2e.operators.balancers import haproxy, nginx
from tests.e2e.worker import wait_until


@contextlib.contextmanager
def backend(ready=200):
    """Yields its port and a semaphore. It sends each of three events only once that is released."""
    turn = threading.Semaphore()

    class Handler(BaseHTTPRequestHandler):
        def do_GET(self):
            self.send_response(ready if self.path == "/ready" else 200)
            self.end_headers()
            for number in range(3 if self.path == "/events" else 0):
                turn.acquire()
                self.wfile.write(f"data: {number}\n".encode())

    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
        try:
            yield server.server_port, turn
        finally:
            server.shutdown()


@pytest.mark.parametrize("start", [haproxy, nginx])
def test_each_event_is_passed_on_before_the_next_exists(start):
    events = []
    with (
        backend() as (port, turn),
        start([port, port]) as balancer,
        httpx.stream("GET", f"{balancer.url}/events", timeout=20, trust_env=False) as response,
    ):
        for event in response.iter_lines():
            events.append(event)
            turn.release()
    assert events == ["data: 0", "data: 1", "data: 2"]


def test_haproxy_sends_nothing_to_a_worker_that_is_not_ready():
    with backend(ready=503) as (loading, _), backend() as (ready, _), haproxy([loading, ready]) as balancer:
        wait_until(lambda: "worker-0 is DOWN" in balancer.log.read_text(), "the check has failed")
        assert {balancer.answered_by(httpx.get(balancer.url, trust_env=False)) for _ in range(4)} == {1}
