"""One real worker process, as its clients and its operator see it."""

import asyncio
import json
from contextlib import ExitStack
from typing import Literal

import openai
import pytest
from pydantic import BaseModel

from tests.app.server import CHAT, ENDLESS, HELLO, LETTERS, events, metric, post_unread
from tests.e2e.worker import Worker, wait_until
from tests.tiny import save_tiny_model

ASK = {"model": "tiny", "messages": HELLO, "seed": 3, "max_completion_tokens": 10, "extra_body": LETTERS}
UNIT = {
    "type": "object",
    "properties": {"unit": {"enum": ["C", "F"]}},
    "required": ["unit"],
    "additionalProperties": False,
}
TOOLS = [{"type": "function", "function": {"name": "weather", "parameters": UNIT}}]


@pytest.fixture(scope="module")
def worker(tmp_path_factory):
    model = save_tiny_model(tmp_path_factory.mktemp("models") / "tiny", max_position_embeddings=32_768)
    with Worker(model, env={"LOG_FORMAT": "json", "VERSION": "9.9"}) as worker:
        yield worker


@pytest.fixture
def client(worker):
    with openai.OpenAI(base_url=f"{worker.url}/v1", api_key="unused", max_retries=0) as client:
        yield client


def log_lines(worker):
    return [json.loads(line) for line in worker.log().splitlines()]


def test_start_up_prints_no_warning(worker):
    assert {line["level"] for line in log_lines(worker)} == {"INFO"}


def test_worker_describes_itself(worker):
    identity = {"pipeline": "llm", "model_id": "tiny"}
    assert worker.http.get("/version").json() == identity | {"version": "9.9"}
    assert worker.http.get("/hardware/info").json().keys() == {*identity, "gpu_info"}
    assert worker.http.get("/hardware/stats").json().keys() == {*identity, "gpu_stats"}


def test_both_forms_of_llm_stream_the_same_reply(worker):
    fields = {"temperature": 0, "max_tokens": 6, "stream": True, **LETTERS}
    *as_json, _ = events(worker.http.post("/llm", json={"messages": HELLO, **fields}).text)
    *as_form, _ = events(worker.http.post("/llm", data={"prompt": "Hello", **fields}).text)
    assert [e["choices"][0]["delta"]["content"] for e in as_json] == [e["chunk"] for e in as_form] != []


def test_32_clients_stream_at_once_and_the_next_gets_a_503(worker):
    with ExitStack() as stack:
        body = ENDLESS | {"stream": True, "regex": "[a-z]{30000}"}
        clients = [stack.enter_context(post_unread(worker, "/llm", body)) for _ in range(32)]
        for client in clients:
            with client.makefile("rb") as reply:
                assert b"200 OK" in next(reply)
                assert any(line.startswith(b"data: ") for line in reply)
        refused = worker.http.post("/llm", json=body)
        assert (refused.status_code, "retry-after" in refused.headers) == (503, True)
        assert (worker.http.get("/health").json()["status"], worker.http.get("/ready").status_code) == (
            "OK",
            200,
        )
        wait_until(lambda: metric(worker, "batch_size") == 32, "all share a step")
    worker.wait_in_flight(0)
    wait_until(lambda: metric(worker, "cache_blocks_used") == 0, "the blocks are free")
    assert worker.http.get("/health").json() == {"status": "IDLE"}


def test_each_request_gets_one_log_line_without_its_text_or_secrets(worker):
    headers = {"X-Request-Id": "trace-1", "Authorization": "Bearer hush", "Livepeer-Session-Token": "hush"}
    body = {"messages": [{"role": "user", "content": "hush"}], "max_tokens": 3, **LETTERS}
    observed = metric(worker, "token_gap_seconds_count")
    response = worker.http.post(CHAT, json=body, headers=headers)
    (line,) = wait_until(
        lambda: [e for e in log_lines(worker) if e.get("request_id") == "trace-1"], "it is logged"
    )
    assert response.headers["x-request-id"] == "trace-1"
    assert (line["path"], line["status"], line["outcome"], line["completion_tokens"]) == (CHAT, 200, "ok", 3)
    assert line.keys() >= {"prompt_tokens", "queue_ms", "first_token_ms", "total_ms"}
    assert "hush" not in worker.log()
    assert metric(worker, "token_gap_seconds_count") == observed + 2
    assert (
        " "
        not in worker.http.get("/version", headers={"X-Request-Id": "a status=500"}).headers["x-request-id"]
    )


def test_openai_client_gets_the_same_n_choices_whole_streamed_and_async(worker, client):
    async def streamed_async():
        async with (
            openai.AsyncOpenAI(base_url=f"{worker.url}/v1", api_key="unused") as client,
            client.chat.completions.stream(**ask) as stream,
        ):
            return [event.chunk async for event in stream if event.type == "chunk"]

    ask = ASK | {"n": 3, "extra_body": {"regex": "[a-z]{6}"}}
    texts = [choice.message.content for choice in client.chat.completions.create(**ask).choices]
    assert len(set(texts)) == 3
    for chunks in (client.chat.completions.create(**ask, stream=True), asyncio.run(streamed_async())):
        joined = [""] * 3
        for chunk in chunks:
            joined[chunk.choices[0].index] += chunk.choices[0].delta.content or ""
        assert joined == texts


@pytest.mark.filterwarnings("ignore::DeprecationWarning")  # the client's, for /v1/completions
def test_openai_client_reads_logprobs_models_and_completions(client):
    (choice,) = client.chat.completions.create(**ASK, logprobs=True, top_logprobs=2).choices
    assert "".join(entry.token for entry in choice.logprobs.content) == choice.message.content
    assert {len(entry.top_logprobs) for entry in choice.logprobs.content} == {2}
    assert [model.id for model in client.models.list()] == [client.models.retrieve("tiny").id]
    assert (
        client.completions.create(model="tiny", prompt="a", extra_body=LETTERS).usage.completion_tokens == 16
    )


def test_openai_client_calls_a_tool_and_returns_its_result(client):
    ask = {"model": "tiny", "messages": HELLO, "temperature": 0, "tools": TOOLS, "max_tokens": 200}
    forced = ask | {
        "tool_choice": {"type": "function", "function": {"name": "weather"}},
        "parallel_tool_calls": False,
    }
    (whole,) = client.chat.completions.create(**forced).choices
    with client.chat.completions.stream(**forced) as stream:
        (streamed,) = stream.get_final_completion().choices
    for choice in (whole, streamed):
        (call,) = choice.message.tool_calls
        assert (choice.finish_reason, call.function.name) == ("tool_calls", "weather")
        assert json.loads(call.function.arguments)["unit"] in ("C", "F")

    result = {"role": "tool", "tool_call_id": whole.message.tool_calls[0].id, "content": "21"}
    follow_up = ask | {"messages": [*HELLO, whole.message, result], "max_tokens": 1}
    assert client.chat.completions.create(**follow_up).usage.completion_tokens == 1


def test_openai_client_parses_a_pydantic_model(client):
    class Verdict(BaseModel):
        colour: Literal["red", "green"]
        sure: bool

    reply = client.chat.completions.parse(model="tiny", messages=HELLO, response_format=Verdict, seed=1)
    assert isinstance(reply.choices[0].message.parsed, Verdict)


def test_openai_client_raises_its_own_errors(client):
    image = [{"role": "user", "content": [{"type": "image_url", "image_url": {"url": "data:,"}}]}]
    with pytest.raises(openai.BadRequestError, match="image"):
        client.chat.completions.create(**ASK | {"messages": image}, stream=True)
    with pytest.raises(openai.NotFoundError) as caught:
        client.chat.completions.create(**ASK | {"model": "gpt-4"})
    assert caught.value.code == "model_not_found"
