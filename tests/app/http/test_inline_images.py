"""A body's images are set aside while its text is parsed, and only real images get the extra room."""

import asyncio
import json
from typing import Any

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from pydantic import RootModel

from app.http.body import URL_ENCODED, Body
from app.http.errors import ApiError
from app.http.record import RequestRecord
from app.settings import Settings

LIMIT = 20_000
BASE64 = "ab+/" * 6000  # over the limit
URL = f"data:image/png;base64,{BASE64}"
OPENAI = {"type": "image_url", "image_url": {"url": URL}}
RESPONSES = {"type": "input_image", "image_url": URL}
ANTHROPIC = {"type": "image", "source": {"type": "base64", "data": BASE64}}


def body_of(data, content_type="", limit=LIMIT):
    limits = Settings.model_construct(max_body_bytes=limit)
    record = RequestRecord("id")
    return Body(bytearray(data), content_type, limits, asyncio.Event().wait, record, may_hold_images=True)


def parsed(data, **options):
    return asyncio.run(body_of(data, **options).as_json(RootModel[Any])).root


def asking(*parts, **fields):
    return {"messages": [{"role": "user", "content": list(parts), **fields}]}


WRITERS = {
    "compact": lambda fields: json.dumps(fields, separators=(",", ":"), ensure_ascii=False).encode(),
    "Notepad": lambda fields: json.dumps(fields, indent=2).replace("\n", "\r\n").encode("utf-8-sig"),
    "PHP": lambda fields: json.dumps(fields).replace("/", "\\/").encode(),
    ".NET": lambda fields: json.dumps(fields).replace("+", "\\u002B").encode(),
}


@pytest.mark.parametrize("write", WRITERS.values(), ids=WRITERS)
@pytest.mark.parametrize(
    "fields",
    [
        asking(OPENAI, "café 🙂", OPENAI),
        asking(ANTHROPIC, {"type": "tool_result", "content": [ANTHROPIC]}),
        asking({"type": "document", "source": {"type": "content", "content": [ANTHROPIC]}}),
        {"input": [{"content": [RESPONSES]}, {"type": "function_call_output", "output": [RESPONSES]}]},
        asking(OPENAI, {"type": "tool_use", "input": {"data": "a" * 5000, "url": '"' * 3000}}, OPENAI),
    ],
    ids=range(5),
)
def test_images_come_on_top_of_the_limit_and_arrive_unchanged(fields, write):
    assert parsed(write(fields)) == fields


@pytest.mark.parametrize(
    "fields",
    [
        asking(OPENAI, URL),
        asking(URL, OPENAI),
        asking({"type": "text", "text": URL}),
        asking({"type": "text", "url": URL}),
        asking({"type": "document", "source": {"type": "text", "data": BASE64}}),
        asking({"type": "search_result", "title": OPENAI}),
        asking({"type": "tool_use", "input": {"content": [OPENAI]}}),
        asking(output=[OPENAI]),
        {"tools": [OPENAI]},
    ],
    ids=range(9),
)
def test_text_gets_no_room_by_looking_like_an_image(fields):
    with pytest.raises(ApiError, match=r"apart from its images, exceeds MAX_BODY_BYTES") as refusal:
        parsed(json.dumps(fields).encode())
    assert refusal.value.status == 413


def test_a_form_gets_no_room_for_images():
    with pytest.raises(ApiError, match="MAX_BODY_BYTES"):
        asyncio.run(body_of(f"prompt={BASE64}".encode(), URL_ENCODED).as_form(RootModel[Any]))


@pytest.mark.parametrize("ending", [b"", b'\\x"}}]}]}', b'\xff"}}]}]}'])
def test_an_image_that_breaks_the_json_is_a_400(ending):
    with pytest.raises(ApiError) as refusal:
        parsed(json.dumps(asking(OPENAI)).encode()[:-7] + ending, limit=10**6)
    assert refusal.value.status == 400


TRICKY = st.lists(st.sampled_from(['"', "\\", '"url":"', "a" * 4100, ":"]), max_size=4).map("".join)
KEYS = st.sampled_from(["url", "data", "image_url", "source", "content", 'a"url'])
PARTS = st.recursive(
    TRICKY,
    lambda inner: (
        st.lists(inner, max_size=2)
        | st.dictionaries(KEYS, inner, max_size=2)
        | st.dictionaries(KEYS, inner, max_size=2).map(lambda part: part | {"type": "image"})
    ),
    max_leaves=6,
)


@settings(derandomize=True, deadline=None)
@given(st.lists(PARTS, max_size=3))
def test_any_body_within_the_limit_is_parsed_as_plain_json(parts):
    fields = asking(*parts)
    assert parsed(json.dumps(fields).encode(), limit=10**6) == fields
