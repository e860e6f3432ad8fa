import asyncio
import json
import threading
from concurrent.futures import ThreadPoolExecutor
from urllib.parse import parse_qsl

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from app.http import body as bodies
from app.http.body import URL_ENCODED, Body
from app.http.errors import ApiError
from app.http.json_text import parse_json
from app.http.record import RequestRecord
from app.routes.livepeer.schemas import LLMForm
from app.settings import Settings
from tests.app.server import CHAT, HELLO, connect, metric, post_unread, serving
from tests.e2e.worker import wait_until

TEXT = json.dumps({"prompt": "café"}, ensure_ascii=False, indent=2)


def tokens(server, content, content_type=None):
    return server.http.post(
        "/tokenize", content=content, headers={"Content-Type": content_type} if content_type else {}
    )


@pytest.mark.parametrize(
    ("content", "content_type"),
    [
        (TEXT.encode(), None),
        (TEXT.encode(), "application/x-www-form-urlencoded"),
        (TEXT.encode(), 'Application/JSON; Charset="UTF-8"'),
        (TEXT.replace("\n", "\r\n").encode("utf-8-sig") + b"\r\n", "application/json; charset=utf-8"),
        (TEXT.encode("utf-16"), "application/json"),
        (TEXT.encode("latin-1"), "application/json; charset=ISO-8859-1"),
    ],
)
def test_json_works_as_people_save_and_send_it(server, content, content_type):
    assert tokens(server, content, content_type).json()["tokens"] == server.worker.llm.tokenize("café")


def test_json_sent_by_curl_d_is_not_taken_for_a_form(server):
    content = json.dumps({"messages": HELLO, "max_tokens": 1}).encode("utf-8-sig")
    headers = {"Content-Type": "application/x-www-form-urlencoded"}
    assert "choices" in server.http.post("/llm", content=content, headers=headers).json()


@pytest.mark.parametrize(
    ("content", "content_type", "named"),
    [
        (b'{"prompt": "\xff"}', None, "UTF-8"),
        (b'{"prompt": "\xed\xa0\x80"}', None, "UTF-8"),
        (b'{"prompt": "\\ud800"}', None, "not valid JSON"),
        (b'{"temperature": NaN}', None, "not valid JSON"),
        (b'{"seed": ' + b"9" * 100_000 + b"}", None, "not valid JSON"),
        (b"", None, "not valid JSON"),
        (b"// a note\n{}", "application/x-www-form-urlencoded", "not valid JSON"),
        (b"[]", None, "JSON object"),
        (b"{}", "application/json; charset=rot13", "charset"),
        (b'{"a":' + b"[" * 64 + b"]" * 64 + b"}", None, "MAX_JSON_DEPTH"),
        (b"[" * 1_000_000, None, "MAX_JSON_DEPTH"),
        (b"prompt=x&history=[" + b"[]," * 1_000_000 + b"0]", URL_ENCODED, "MAX_JSON_VALUES"),
        (b"prompt=" + b"%" * 1_000_000, URL_ENCODED, "%25"),
        (b"prompt=%ff", "application/x-www-form-urlencoded", "UTF-8"),
        (b"a=1&" * 1000, "application/x-www-form-urlencoded", "form"),
        (b"junk", "multipart/form-data", "form"),
        (b"junk", "multipart/form-data; boundary=b", "form"),
    ],
    ids=lambda value: repr(value)[:30],
)
def test_unreadable_body_is_a_400_that_says_why(server, content, content_type, named):
    response = server.http.post("/llm", content=content, headers={"Content-Type": content_type or ""})
    assert response.status_code == 400
    assert named in response.json()["detail"]["msg"]


@pytest.mark.parametrize(
    ("fields", "limit"),
    [
        ({"messages": HELLO * 2049}, "MAX_MESSAGES"),
        ({"messages": [{"role": "user", "content": [""] * 900_000}]}, "MAX_JSON_VALUES"),
        ({"unused": [[]] * 900_000}, "MAX_JSON_VALUES"),
        ({"unused": [0] * 900_000}, "MAX_JSON_VALUES"),
        ({"prompt": [[]] * 900_000}, "MAX_JSON_VALUES"),
        ({"prompt": [1] * 1_100_000}, "MAX_JSON_VALUES"),
        ({"prompt": [1] * 900_000}, "MAX_MODEL_LEN"),
        ({"tools": [{}] * 257}, "MAX_TOOLS"),
        ({"stop": ["x"] * 65}, "MAX_STOP_STRINGS"),
        ({"stop": "x" * 1025}, "MAX_STOP_LENGTH"),
        ({"stop_token_ids": [1] * 4097}, "MAX_LISTED_TOKENS"),
        ({"logit_bias": dict.fromkeys(range(4097), 1)}, "MAX_LISTED_TOKENS"),
        ({"n": 129}, "MAX_N"),
        ({"logprobs": True, "top_logprobs": 21}, "MAX_TOP_LOGPROBS"),
        ({"regex": "x" * 300_000}, "MAX_GRAMMAR_BYTES"),
        ({"messages": [{"role": "user", "content": "x " * 1_500_000}]}, "MAX_MODEL_LEN"),
        ({"prompt": ["x"] * 129}, "MAX_PROMPTS"),
        ({"prompt": "x", "logprobs": 21}, "MAX_TOP_LOGPROBS"),
    ],
    ids=lambda value: value if isinstance(value, str) else "",
)
def test_request_past_a_limit_is_a_400_that_names_it(server, fields, limit):
    path = "/v1/completions" if "prompt" in fields else CHAT
    response = server.http.post(path, json={"messages": HELLO} | fields)
    assert response.status_code == 400
    assert limit in response.json()["error"]["message"].upper()


PUNCTUATION = st.text('"\\[]{},: aé')
VALUES = st.recursive(
    PUNCTUATION | st.integers(),
    lambda inner: st.lists(inner, min_size=1) | st.dictionaries(PUNCTUATION, inner, min_size=1),
    max_leaves=12,
)


@settings(derandomize=True, deadline=None)
@given(st.lists(VALUES, min_size=1, max_size=3))
def test_values_are_counted_exactly_whatever_their_strings_hold(value):
    def count(node):
        children = node.values() if isinstance(node, dict) else node if isinstance(node, list) else ()
        return sum(1 + count(child) for child in children)

    def parse(limit):
        return parse_json(json.dumps(value), "it", Settings.model_construct(max_json_values=limit))

    assert parse(count(value)) == value
    with pytest.raises(ApiError, match="MAX_JSON_VALUES"):
        parse(count(value) - 1)


def test_an_agents_longest_conversation_is_within_the_limit_on_values():
    call = {"id": "1", "type": "function", "function": {"name": "f", "arguments": '{"a": [1, 2]}' * 50}}
    message = {"role": "assistant", "content": [{"type": "text", "text": "x"}], "tool_calls": [call]}
    fields = {f"p{n}": {"type": "string", "description": "d", "enum": ["a", "b"]} for n in range(50)}
    tool = {"type": "function", "function": {"name": "f", "parameters": {"properties": fields}}}
    body = {"messages": [message] * 2048, "tools": [tool] * 256}
    assert parse_json(json.dumps(body), "it", Settings.model_construct()) == body


@settings(derandomize=True, deadline=None)
@given(st.lists(st.sampled_from(["%", "%41", "%c3%A9", "%5c", "%2B", "+", "\\", "x", "n", "=", "é", "\n"])))
def test_form_is_decoded_as_the_standard_library_does(pieces):
    form = f"prompt=a{''.join(pieces)}z"
    limits = Settings.model_construct(max_body_bytes=2**22)
    body = Body(form.encode(), URL_ENCODED, limits, asyncio.Event().wait, RequestRecord("id"))
    assert asyncio.run(body.as_form(LLMForm)).prompt == parse_qsl(form)[0][1]


def test_body_in_crumbs_is_refused(server):
    with connect(server) as client:
        client.sendall(b"POST /llm HTTP/1.1\r\nTransfer-Encoding: chunked\r\n\r\n" + b"1\r\n \r\n" * 100_001)
        assert b"over 100,000 chunks" in client.makefile("rb").read()


def test_log_names_the_field_behind_a_400_but_none_of_the_clients_text(server, caplog):
    caplog.set_level("INFO", "app.requests")
    assert server.http.post(CHAT, json={"messages": HELLO, "logit_bias": {"hush": 1}}).status_code == 400
    (line,) = wait_until(lambda: [each for each in caplog.records if each.fields["status"] == 400], "logged")
    assert line.fields["field"] == "logit_bias"


def test_large_body_is_a_413_whether_declared_or_chunked(server):
    piece = b" " * 2**20
    for content in (piece * 5, iter([piece] * 5)):
        response = server.http.post("/llm", content=content)
        assert response.status_code == 413
        assert "MAX_BODY_BYTES" in response.text
    assert "MAX_TOKENIZE_BYTES" in tokens(server, piece * 2).text


def test_slow_upload_holds_no_place(server):
    with connect(server) as slow:
        slow.sendall(b"POST /llm HTTP/1.1\r\nHost: t\r\nExpect: 100-continue\r\nContent-Length: 99\r\n\r\n")
        assert b"100 Continue" in slow.recv(99)  # the route is now reading
        assert server.http.post(CHAT, json={"messages": HELLO, "n": 4, "max_tokens": 1}).status_code == 200


def test_request_that_never_ends_is_dropped(long_model):
    head = b"POST /llm HTTP/1.1\r\nHost: t\r\n"

    def last_words(sent):
        with connect(server) as client:
            client.sendall(sent)
            return client.makefile("rb").read()

    with serving(long_model, receive_timeout_seconds=1) as server, ThreadPoolExecutor() as pool:
        endless_header = head + b"X: " + b"x" * 65_536
        body, headers, silent, huge = pool.map(
            last_words, (head + b"Content-Length: 9\r\n\r\n{", head, b"", endless_header)
        )
    for reply in (body, headers):
        assert reply.startswith(b"HTTP/1.1 408")
        assert b"RECEIVE_TIMEOUT_SECONDS" in reply
    assert silent == b""
    assert huge.startswith(b"HTTP/1.1 400")


def test_a_large_body_is_not_parsed_if_its_client_leaves_before_its_turn(server, monkeypatch):
    def cancelled():
        return metric(server, f'requests_total{{outcome="cancelled",route="{CHAT}"}}')

    parsed, released, before = [], threading.Event(), cancelled()
    monkeypatch.setattr(bodies, "parse_json", lambda *args, **_: parsed.append(args))
    bodies._PARSER_THREAD.submit(released.wait, 60)
    with post_unread(server, CHAT, {"messages": HELLO, "unused": "a" * 100_000}):
        wait_until(lambda: bodies._PARSER_THREAD._work_queue.qsize() >= 2, "the body to queue")
    wait_until(lambda: cancelled() > before, "the hang-up")
    released.set()
    bodies._PARSER_THREAD.submit(int).result()
    assert not parsed
