"""What a stream sends while its prompt is being read."""

import asyncio

import pytest

from app.serving.generation import Generation
from tests.app.server import CHAT, HELLO, LETTERS

BODY = {"messages": HELLO, "input": "Hello", "prompt": "Hello", "stream": True, "max_tokens": 2, **LETTERS}


@pytest.fixture
def prefill(monkeypatch):
    """Holds back every chunk until the test empties this list."""
    held, run = [True], Generation.run

    async def run_when_released(self, deliver):
        await asyncio.sleep(0.05)  # several periods, for a stream that should send nothing
        while held:
            await asyncio.sleep(0.005)
        await run(self, deliver)

    monkeypatch.setattr(Generation, "run", run_when_released)
    monkeypatch.setattr("app.http.sse.PING_SECONDS", 0.005)
    return held


@pytest.mark.parametrize(
    ("path", "opening", "ping", "last"),
    [
        (CHAT, [], [": ping"], "data: [DONE]"),
        ("/v1/completions", [], [": ping"], "data: [DONE]"),
        ("/v1/messages", ["event: message_start"], ["event: ping"], "event: message_stop"),
        (
            "/v1/responses",
            ["event: response.created", "event: response.in_progress"],
            [": ping", "event: response.in_progress"],
            "event: response.incomplete",
        ),
    ],
)
def test_a_stream_opens_at_once_and_pings_until_its_first_token(server, prefill, path, opening, ping, last):
    body = BODY | {"prompt": None} if path == "/v1/responses" else BODY
    with server.http.stream("POST", path, json=body) as response:
        lines = (line for line in response.iter_lines() if line and not line.startswith("data: {"))
        expected = opening + 2 * ping
        assert [next(lines) for _ in expected] == expected
        prefill.clear()
        assert list(lines)[-1] == last


def test_llm_sends_nothing_but_its_events(server, prefill):
    prefill.clear()
    lines = server.http.post("/llm", json=BODY).text.split("\n\n")
    assert [line[:7] for line in lines] == ["data: {"] * 3 + ["data: [", ""]
