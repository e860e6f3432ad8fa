import http.client
import json

import httpx
import pytest

from tests.app.server import CHAT, ENDLESS, HELLO, LETTERS, connect, events, post_unread, serving
from tests.e2e.operators.orchestrator import REQUEST, read_error, relay

GREEDY = {"temperature": 0, "max_tokens": 12, **LETTERS}
HISTORY = [{"role": "user", "content": "Café?"}, {"role": "assistant", "content": "Oui."}]


def test_json_reply_has_the_published_shape(server):
    body = {"messages": HELLO, "model": "", "top_p": 1.0, "top_k": -1, "stream": False, **GREEDY}
    reply = server.http.post("/llm", json=body).json()
    (choice,) = reply["choices"]
    prompt = server.http.post("/tokenize", json={"messages": HELLO}).json()["count"]
    assert reply.keys() == {"id", "model", "created", "choices", "usage"}
    assert (choice["index"], choice["message"]["role"], choice["finish_reason"]) == (0, "assistant", "length")
    assert len(choice["message"]["content"]) == 12
    assert reply["usage"] == {"prompt_tokens": prompt, "completion_tokens": 12, "total_tokens": prompt + 12}


def test_stream_survives_a_relay_that_stops_at_the_first_finish_reason(server):
    whole = server.http.post("/llm", json={"messages": HELLO, **GREEDY}).json()
    options = {"stream": True, "stream_options": {"include_usage": True}}
    response = server.http.post("/llm", json={"messages": HELLO, **GREEDY, **options})
    *pieces, last = chunks = events(response.text)
    assert response.headers["x-accel-buffering"] == "no"
    assert all(
        chunk["choices"][0]["delta"].keys() == {"role", "content"} and chunk["usage"] for chunk in chunks
    )
    assert [piece["choices"][0]["finish_reason"] for piece in pieces] == [None] * 12
    text = "".join(piece["choices"][0]["delta"]["content"] for piece in pieces)
    assert text == whole["choices"][0]["message"]["content"]
    assert (last["choices"][0]["finish_reason"], last["usage"]) == ("length", whole["usage"])


@pytest.mark.parametrize("encoding", ["multipart", "urlencoded"])
def test_form_gives_the_reply_of_the_same_conversation_as_json(server, encoding):
    messages = [{"role": "system", "content": "Be brief."}, *HISTORY, {"role": "user", "content": "né & 1+1"}]
    whole = server.http.post("/llm", json={"messages": messages, **GREEDY}).json()
    text, used = whole["choices"][0]["message"]["content"], whole["usage"]["total_tokens"]
    form = {
        "prompt": "né & 1+1",
        "system_msg": "Be brief.",
        "history": json.dumps(HISTORY),
        "model_id": "",
        **GREEDY,
    }

    def post(fields):
        if encoding == "urlencoded":
            return server.http.post("/llm", data=fields)
        return server.http.post("/llm", files={name: (None, str(value)) for name, value in fields.items()})

    assert post(form).json() == {"response": text, "tokens_used": used}
    assert events(post(form | {"stream": "True"}).text) == [
        *({"chunk": c} for c in text),
        {"tokens_used": used},
    ]


def test_prompt_may_be_an_uploaded_file(server):
    uploaded = server.http.post("/llm", data=GREEDY, files={"prompt": ("prompt.txt", b"\xef\xbb\xbfHello")})
    assert uploaded.json() == server.http.post("/llm", data={"prompt": "Hello", **GREEDY}).json()


def test_defaults_are_the_gateways(server):
    reply = server.http.post("/llm", json={"messages": HELLO, "max_tokens": None, "ignore_eos": True}).json()
    assert reply["usage"]["completion_tokens"] == 256


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"messages": []}, "messages"),
        ({"messages": [{"content": "no role"}]}, "messages[0].role"),
        ({"temperature": -1}, "temperature"),
        ({"temperature": "warm"}, "temperature"),
        ({"max_tokens": True}, "max_tokens"),
        ({"model": "someone/else"}, "someone/else"),
        ({"n": 2, "stream": True}, "n:"),
        ({"tools": [{"type": "function"}]}, "tools"),
        ({"messages": [{"role": "user", "content": "x" * 40_000}], "stream": True}, "32,768"),
    ],
)
def test_bad_json_is_a_400_that_names_the_field_and_never_a_422(server, fields, named):
    response = server.http.post("/llm", json={"messages": HELLO} | fields)
    assert response.status_code == 400
    assert named in response.json()["detail"]["msg"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"prompt": ""}, "prompt"),
        ({"history": "[{"}, "history"),
        ({"history": '{"role": "user"}'}, "history"),
        ({"max_tokens": "many"}, "max_tokens"),
        ({"model_id": "someone/else"}, "model_id"),
    ],
)
def test_bad_form_is_a_400_that_names_the_field(server, fields, named):
    response = server.http.post("/llm", data={"prompt": "Hello"} | fields)
    assert response.status_code == 400
    assert named in response.json()["detail"]["msg"]


def test_trailing_slash_needs_no_redirect(server):
    assert server.http.post("/llm/", json={"messages": HELLO, "max_tokens": 1}).status_code == 200
    for path in ("/health/", "/version/", "/metrics/", "/hardware/info/", "/hardware/stats/"):
        assert server.http.get(path).status_code == 200


@pytest.mark.parametrize(("given", "refusal"), [({"pipeline": "llm"}, 503), ({"overload_status": 500}, 500)])
def test_gateway_gets_only_errors_that_it_can_read(long_model, given, refusal):
    def unfinished(sent):
        with connect(server) as client:
            client.sendall(b"POST /llm/ HTTP/1.1\r\n" + sent)
            response = http.client.HTTPResponse(client)
            response.begin()
            return httpx.Response(response.status, headers=response.getheaders(), content=response.read())

    limits = {"capacity": 1, "max_body_bytes": 1000, "receive_timeout_seconds": 0.5}
    with serving(long_model, **limits, **given) as server:
        assert "MAX_BODY_BYTES" in read_error(server.http.post("/llm", content=" " * 1001))
        assert "ADMIN_TOKEN" in read_error(server.http.post("/llm", json={"messages": HELLO, "id_slot": 0}))
        assert "Not Allowed" in read_error(server.http.put("/llm"))
        assert "body took" in read_error(unfinished(b"Content-Length: 9\r\n\r\n"))
        assert "headers took" in read_error(unfinished(b""))
        assert "Invalid" in read_error(unfinished(b"\0\r\n\r\n"))
        assert server.http.post(CHAT, content=" " * 1001).status_code == 413
        with post_unread(server, "/llm", ENDLESS):
            server.wait_in_flight(1)
            assert server.http.post("/llm", json={"messages": HELLO}).status_code == refusal


@pytest.mark.parametrize(
    ("given", "fields", "thinks"),
    [
        ({}, {}, True),
        ({"pipeline": "llm"}, {}, False),
        ({"overload_status": 500}, {}, False),
        ({"pipeline": "llm"}, {"chat_template_kwargs": {"think": True}}, True),
        ({"pipeline": "llm", "reasoning_effort": "low"}, {}, True),
    ],
)
def test_a_thinking_model_leaves_room_for_an_answer(thinker, monkeypatch, given, fields, thinks):
    monkeypatch.setattr(thinker.worker, "settings", thinker.worker.settings.model_copy(update=given))
    letters = {"allowed_token_ids": thinker.worker.llm.tokenize("abc"), "max_tokens": 40}
    message = thinker.http.post("/llm", json={"messages": HELLO} | letters | fields).json()["choices"][0][
        "message"
    ]
    assert len(message.get("reasoning_content", "")) == 20 * thinks
    assert message["content"]


@pytest.mark.parametrize(
    ("fields", "named"),
    [
        ({"temperature": -1}, "temperature"),
        ({"max_tokens": 0}, "max_tokens"),
        ({"messages": [{"role": "user", "content": "x" * 40_000}]}, "too long"),
    ],
)
def test_a_strangers_mistake_in_a_stream_does_not_suspend_the_orchestrator(
    server, monkeypatch, fields, named
):
    monkeypatch.setattr(
        server.worker, "settings", server.worker.settings.model_copy(update={"overload_status": 500})
    )
    response = server.http.post("/llm", json=REQUEST | fields | {"stream": True})
    relayed = relay(response, response.iter_lines())
    assert (relayed.finish_reason, relayed.usage["total_tokens"]) == ("error", 0)
    assert named in relayed.text
    assert named in read_error(server.http.post("/llm", json=REQUEST | fields))
    form = server.http.post("/llm", data={"prompt": "Hello", "temperature": -1, "stream": "true"})
    assert events(form.text)[-1]["finish_reason"] == "error"
