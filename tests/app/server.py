"""The application on a real socket, in a thread of the test process, which spares importing torch again."""

import json
import socket
import threading
from contextlib import contextmanager

import httpx

from app.api import create_app
from app.server import listen, make_server
from app.settings import Settings
from tests.e2e.worker import wait_until

HELLO = [{"role": "user", "content": "Hello"}]
LETTERS = {"regex": "[a-z]{4000}"}  # a random model's bytes are seldom text
ENDLESS = {"messages": HELLO, "max_tokens": 30_000, "ignore_eos": True}
CHAT = "/v1/chat/completions"


class Server:
    def __init__(self, app, port):
        self.worker = app.state.worker
        self.port = port
        self.url = f"http://127.0.0.1:{port}"
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)

    def wait_in_flight(self, count):
        wait_until(lambda: self.worker.gate.in_flight == count, f"{count} are in flight")

    def wait_idle(self):
        """Until every place, stream and cache block is free."""
        self.wait_in_flight(0)
        wait_until(lambda: not (self.worker.streams or self.worker.llm.stats().blocks_used), "all is freed")


@contextmanager
def serving(model, *, wait=True, **given):
    settings = Settings(
        model_id=str(model), port=0, **{"dtype": "float32", "kv_cache_bytes": "64MiB"} | given
    )
    app, listener = create_app(settings), listen(settings)
    server, uvicorn = Server(app, listener.getsockname()[1]), make_server(app, settings)
    thread = threading.Thread(target=uvicorn.run, args=([listener],), daemon=True)
    thread.start()
    try:
        wait_until(lambda: uvicorn.started, "the server has started")
        if wait:
            wait_until(lambda: server.worker.health != "LOADING", "the model has loaded")
            assert server.worker.ready
        yield server
    finally:
        server.http.close()
        uvicorn.should_exit = True
        thread.join()


def events(text):
    """A stream's payloads. It must hold nothing but `data:` lines and pings, and end with [DONE]."""
    *lines, done, rest = [line for line in text.split("\n\n") if line != ": ping"]
    assert (done, rest) == ("data: [DONE]", "")
    assert all(line.startswith("data: ") and "\n" not in line for line in lines)
    return [json.loads(line.removeprefix("data: ")) for line in lines]


def connect(server):
    return socket.create_connection(("127.0.0.1", server.port), timeout=60)


def post_unread(server, path, body, headers=""):
    """Send a request and return its socket, for the test to neglect or hang up."""
    data, client = json.dumps(body).encode(), connect(server)
    client.sendall(
        f"POST {path} HTTP/1.1\r\nHost: test\r\n{headers}Content-Length: {len(data)}\r\n\r\n".encode() + data
    )
    return client


def metric(server, name):
    """The value of one sample, such as `refusals_total{reason="capacity"}`."""
    samples = (line.rpartition(" ") for line in server.http.get("/metrics").text.splitlines())
    return next((float(value) for key, _, value in samples if key == f"llm_runner_{name}"), 0.0)
