"""However a request ends, its place and its blocks come back. The `server` fixture checks that."""

import threading

import pytest
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

from app.connection import Connection
from tests.app.server import CHAT, ENDLESS, HELLO, LETTERS, events, metric, post_unread, serving
from tests.e2e.worker import wait_until


@pytest.mark.parametrize("stream", [False, True])
def test_hanging_up_stops_generation(server, stream):
    cancelled = 'requests_total{outcome="cancelled",route="/v1/completions"}'
    before, tokens = metric(server, cancelled), metric(server, "completion_tokens_total")
    with post_unread(server, "/v1/completions", ENDLESS | {"prompt": ["a", "b"], "stream": stream}):
        wait_until(lambda: metric(server, "completion_tokens_total") > tokens, "it generates")
    server.wait_idle()
    assert metric(server, "completion_tokens_total") < tokens + ENDLESS["max_tokens"]
    assert metric(server, cancelled) == before + 1


def test_slow_tokenising_blocks_nobody_and_a_hang_up_frees_its_place(server, monkeypatch):
    entered, go_on, prepare = threading.Event(), threading.Event(), server.worker.llm.prepare

    def slow_prepare(*args, **options):
        entered.set()
        go_on.wait(60)
        return prepare(*args, **options)

    monkeypatch.setattr(server.worker.llm, "prepare", slow_prepare)
    with post_unread(server, "/llm", ENDLESS):
        assert entered.wait(60)
        assert server.http.get("/health").json() == {"status": "OK"}
    server.wait_in_flight(0)
    go_on.set()


@pytest.mark.parametrize("protocol", [Connection, HttpToolsProtocol], ids=["serve", "plain uvicorn"])
def test_client_that_stops_reading_is_cut_off(long_model, monkeypatch, protocol):
    monkeypatch.setattr("app.server.Connection", protocol)
    body = ENDLESS | {"stream": True, "n": 4, "logprobs": True, "top_logprobs": 20}
    with serving(long_model, send_timeout_seconds=0.5) as server, post_unread(server, CHAT, body) as client:
        wait_until(
            lambda: metric(server, f'requests_total{{outcome="stalled",route="{CHAT}"}}'), "it is cut off"
        )
        server.wait_idle()
        assert b"[DONE]" not in client.makefile("rb").read()


def test_unforeseen_error_reaches_the_log_but_not_the_client(server, monkeypatch, caplog):
    def broken(_):
        raise RuntimeError("in /srv/secret")

    monkeypatch.setattr(server.worker.llm, "token_bytes", broken)
    body = {"messages": HELLO, "max_tokens": 2, "logprobs": True, **LETTERS}
    whole, streamed = (server.http.post(CHAT, json=body | {"stream": stream}) for stream in (False, True))
    assert (whole.status_code, whole.json()["error"]["type"]) == (500, "server_error")
    assert events(streamed.text)[-1]["choices"][0]["finish_reason"] == "error"
    assert "secret" not in whole.text + streamed.text
    assert caplog.text.count("RuntimeError: in /srv/secret") == 2


@pytest.mark.parametrize("stream", [False, True])
def test_a_large_reply_of_logprobs_is_whole_and_formatted_off_the_event_loop(server, monkeypatch, stream):
    threads, token_bytes = set(), server.worker.llm.token_bytes
    monkeypatch.setattr(
        server.worker.llm,
        "token_bytes",
        lambda token: threads.add(threading.current_thread().name) or token_bytes(token),
    )
    body = {"prompt": ["a" * 1500, "b" * 1500], "echo": True, "logprobs": 20, "max_tokens": 0, "n": 2}
    reply = server.http.post("/v1/completions", json=body | {"stream": stream})
    choices = [each["choices"][0] for each in events(reply.text)] if stream else reply.json()["choices"]
    assert [len(choice["logprobs"]["top_logprobs"]) for choice in choices] == [1500] * 4
    assert len(reply.content) > 2**21
    assert {name.partition("_")[0] for name in threads} <= {"asyncio", "uvloop"}  # the pool's, not the loop's


def test_too_many_logprobs_are_refused_by_name_unless_they_are_streamed_as_they_come(long_model):
    asked = {"prompt": "a" * 50, "logprobs": 1, "ignore_eos": True}
    with serving(long_model, max_reply_logprobs=100) as server:
        replies = [
            server.http.post("/v1/completions", json=asked | more)
            for more in (
                {"echo": True, "max_tokens": 0},
                {"max_tokens": 51, "stream": True},
                {"echo": True, "max_tokens": 0, "n": 2, "stream": True},
                {"max_tokens": 51},
            )
        ]
    assert [reply.status_code for reply in replies] == [200, 200, 400, 400]
    assert all("MAX_REPLY_LOGPROBS" in reply.text for reply in replies[2:])
