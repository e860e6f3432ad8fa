"""What the balancers do with a backend whose every move the test controls."""

import contextlib
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import httpx
import pytest

from dev.ports import free_port
from tests.e2e.operators.balancers import haproxy, nginx
from tests.e2e.operators.orchestrator import REQUEST, read_error
from tests.e2e.operators.streams import post
from tests.e2e.worker import wait_until


@contextlib.contextmanager
def backend(ready=200):
    """Yields its port and a semaphore. It sends each of three events only once that is released."""
    turn = threading.Semaphore()

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            if b"hang up" not in self.rfile.read(int(self.headers["Content-Length"])):
                self.do_GET()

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


FOR_GATEWAY = [
    (haproxy, {"OVERLOAD_STATUS": "500"}),
    (haproxy, {"PIPELINE": "llm"}),
    (nginx, {"gateway": "on"}),
]


@pytest.mark.parametrize(("start", "given"), FOR_GATEWAY)
def test_a_gateway_can_read_the_balancers_own_errors(start, given):
    with start([free_port(), free_port()], **given) as balancer:
        assert "insufficient capacity" in read_error(post(f"{balancer.url}/llm", REQUEST))
        assert read_error(post(f"{balancer.url}/llm", REQUEST, {"Long": "x" * 40_000}))
    with backend() as (port, _), start([port, port], **given) as balancer:
        assert read_error(post(f"{balancer.url}/llm?a=b", "hang up"))
        assert post(f"{balancer.url}/v1/completions", "hang up").status_code == 502


@pytest.mark.parametrize(("start", "status"), [(haproxy, 503), (nginx, 502)])
def test_other_clients_get_the_balancers_usual_status(start, status):
    with start([free_port(), free_port()]) as balancer:
        assert post(f"{balancer.url}/llm", REQUEST).status_code == status


def said(role, text):
    return {"role": role, "content": text}


def in_parts(message):
    return {"content": [{"type": "text", "text": message["content"]}], "role": message["role"]}


def history(name, turn):
    earlier = [said("assistant", f"Answer {turn}") for turn in range(turn)]
    return [
        said("user", f'"{name}" é'),
        *(each for answer in earlier for each in (answer, said("user", "And?"))),
    ]


def with_image(name, turn, size):
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + name * size}}
    first, *rest = history(name, turn)
    return {"messages": [SYSTEM, said("user", [image, *in_parts(first)["content"]]), *rest]}


SYSTEM = said("system", "Shared. " * 5000)
CALL = [{"type": "function_call", "name": "f"}, {"type": "function_call_output", "output": "1"}]
CONVERSATIONS = {
    "no system prompt": lambda name, turn: ("/llm", {"messages": history(name, turn)}),
    "a greeting": lambda name, turn: (
        "/llm",
        {"messages": [SYSTEM, said("assistant", "Hi"), *history(name, turn)]},
    ),
    "text that turns into parts": lambda name, turn: (
        "/v1/messages",
        {
            "system": "Shared.",
            "messages": [in_parts(each) if turn % 2 else each for each in history(name, turn)],
        },
    ),
    "a long end": lambda name, turn: ("/llm", {"messages": history(name, turn), "tools": "x" * 2**20}),
    "a screenshot": lambda name, turn: ("/llm", with_image(name, turn, 10**5)),
    "a photograph larger than its buffer": lambda name, turn: ("/llm", with_image(name, turn, 5 * 10**6)),
    "items": lambda name, turn: ("/v1/responses", {"input": [SYSTEM, *map(in_parts, history(name, turn))]}),
    "a string, then calls": lambda name, turn: (
        "/v1/responses",
        {"input": [said("user", name), *CALL * turn] if turn else name},
    ),
    "a key": lambda name, turn: ("/v1/completions", {"prompt": str(turn), "prompt_cache_key": name}),
    "a key before the opening": lambda name, turn: (
        "/llm",
        {"messages": history("", turn), "prompt_cache_key": name},
    ),
}


@pytest.mark.parametrize("shape", CONVERSATIONS)
def test_haproxy_knows_a_conversation_in_every_routes_body(shape):
    def worker_for(name, turn):
        path, body = CONVERSATIONS[shape](name, turn)
        return balancer.answered_by(post(balancer.url + path, body))

    with backend() as (port, _), haproxy([port, port]) as balancer:
        homes = {name: worker_for(name, 0) for name in "abcdefgh"}
        assert set(homes.values()) == {0, 1}
        for name, home in homes.items():
            assert [worker_for(name, turn) for turn in range(1, 5)] == [home] * 4


def test_haproxy_puts_the_header_before_the_key():
    def worker_for(header, key):
        return balancer.answered_by(
            post(balancer.url, {"prompt_cache_key": key}, {"X-Conversation-Id": header})
        )

    with backend() as (port, _), haproxy([port, port]) as balancer:
        assert len({worker_for("a", str(number)) for number in range(8)}) == 1
        assert len({worker_for(str(number), "b") for number in range(8)}) == 2
