"""`/v1/messages`, through Anthropic's own client, which also checks each reply against its types."""

import json

import anthropic
import pytest
from pydantic import BaseModel

from tests.app.server import ENDLESS, HELLO, post_unread

SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Köln"]}}, "required": ["city"]}
WEATHER = {"name": "weather", "description": "A forecast", "input_schema": SCHEMA}
ASK = {"model": "", "messages": HELLO, "max_tokens": 200}
THINK = {"thinking": {"type": "enabled", "budget_tokens": 12}}


def connect(server, key="key"):
    return anthropic.Anthropic(
        base_url=server.url, api_key=key, max_retries=0, _strict_response_validation=True
    )


@pytest.fixture
def client(thinker):
    with connect(thinker) as client:
        yield client


def both_ways(client, **fields):
    """The message, which is the same streamed and whole."""
    fields["extra_body"] = {"seed": 1, "cache_prompt": False} | fields.get("extra_body", {})
    whole = client.messages.create(**ASK | fields)
    with client.messages.stream(**ASK | fields) as stream:
        text, streamed = "".join(stream.text_stream), stream.get_final_message()
    unlike = {"id": True, "content": {"__all__": {"id", "signature", "parsed_output"}}}
    assert streamed.model_dump(exclude=unlike, warnings=False) == whole.model_dump(exclude=unlike)
    assert text == "".join(block.text for block in whole.content if block.type == "text")
    return whole


@pytest.mark.parametrize(
    ("fields", "text", "reason", "sequence"),
    [
        ({}, "abENDcd", "end_turn", None),
        ({"stop_sequences": ["x", "END"]}, "ab", "stop_sequence", "END"),
        ({"max_tokens": 3}, "abE", "max_tokens", None),
    ],
)
def test_text_streams_and_says_why_it_ended(client, fields, text, reason, sequence):
    message = both_ways(client, extra_body={"regex": "abENDcd"}, **fields)
    assert [block.text for block in message.content] == [text]
    assert (message.stop_reason, message.stop_sequence) == (reason, sequence)
    assert message.usage.input_tokens == client.messages.count_tokens(model="", messages=HELLO).input_tokens


def test_a_tool_round_trip_with_thinking_is_the_same_prompt_as_in_openais_shape(client, thinker):
    choice = {"type": "any", "disable_parallel_tool_use": True}
    message = both_ways(client, tools=[WEATHER], tool_choice=choice, **THINK)
    thought, call = message.content
    assert (thought.type, call.name, call.input) == ("thinking", "weather", {"city": "Köln"})
    assert message.stop_reason == "tool_use"

    result = {"type": "tool_result", "tool_use_id": call.id, "content": [{"type": "text", "text": "Rain"}]}
    turns = [*HELLO, {"role": "assistant", "content": message.content}, {"role": "user", "content": [result]}]
    system = [{"type": "text", "text": "Be brief.", "cache_control": {"type": "ephemeral"}}]
    turns.append({"role": "user", "content": "So?"})
    answer = both_ways(
        client,
        messages=turns,
        system=system,
        tools=[WEATHER],
        extra_body={"choice": ["Wet"]},
        tool_choice={"type": "none"},
    )
    assert answer.content[0].text == "Wet"

    function = {"name": "weather", "arguments": json.dumps(call.input)}
    messages = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "tool_calls": [{"function": function}]},
    ]
    messages += [{"role": "tool", "content": "Rain"}, turns[-1]]
    counted = thinker.http.post("/tokenize", json={"messages": messages, "reasoning_effort": "none"})
    assert answer.usage.input_tokens == counted.json()["count"]


def test_a_last_message_of_the_assistants_is_continued(client):
    counts = [
        client.messages.count_tokens(
            model="", messages=[*HELLO, {"role": "assistant", "content": text}]
        ).input_tokens
        for text in ("", "It is")
    ]
    assert counts[1] - counts[0] == len("It is")


def test_an_answer_is_parsed_as_a_model(client):
    class Verdict(BaseModel):
        ok: bool

    assert isinstance(client.messages.parse(**ASK, output_format=Verdict).parsed_output, Verdict)


@pytest.mark.parametrize(
    ("key", "fields", "kind", "words"),
    [
        ("wrong", {}, "authentication_error", "missing or wrong"),
        ("key", {"model": "other"}, "not_found_error", "serves"),
        (
            "key",
            {
                "tools": [{"type": "web_search_20250305", "name": "web_search"}],
                "tool_choice": {"type": "any"},
            },
            "invalid_request_error",
            "runs no tools",
        ),
        (
            "key",
            {"messages": [{"role": "user", "content": [{"type": "image"}]}]},
            "invalid_request_error",
            "image",
        ),
        ("key", {"system": "a" * 40_000}, "invalid_request_error", "prompt is too long"),
    ],
)
def test_errors_have_anthropics_shape(thinker, key, fields, kind, words):
    with connect(thinker, key) as client, pytest.raises(anthropic.APIStatusError, match=words) as caught:
        client.messages.create(**ASK | fields)
    assert anthropic.types.ErrorResponse.model_validate(caught.value.body).error.type == kind


def test_a_full_gate_is_an_overloaded_error(client, thinker):
    with post_unread(thinker, "/v1/chat/completions", ENDLESS | {"n": 2}, "x-api-key: key\r\n"):
        thinker.wait_in_flight(2)
        with pytest.raises(anthropic.APIStatusError) as caught:
            client.messages.create(**ASK)
    thinker.wait_idle()
    assert (caught.value.status_code, caught.value.body["error"]["type"]) == (503, "overloaded_error")


def test_a_stream_that_fails_raises(client, thinker):
    with client.messages.create(
        **ASK | {"max_tokens": 20_000}, stream=True, extra_body={"ignore_eos": True}
    ) as stream:
        next(stream)
        for running in list(thinker.worker.streams):
            running.close()
        with pytest.raises(anthropic.APIStatusError, match="api_error"):
            list(stream)
