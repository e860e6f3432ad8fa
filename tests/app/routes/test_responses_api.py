"""`/v1/responses`, through OpenAI's own client, which also checks each reply against its types."""

import openai
import pytest
from pydantic import BaseModel

from tests.app.server import HELLO

SCHEMA = {"type": "object", "properties": {"city": {"enum": ["Köln"]}}, "required": ["city"]}
WEATHER = {"type": "function", "name": "weather", "parameters": SCHEMA, "strict": True}
ASK = {"model": "", "input": "Hello", "max_output_tokens": 200}


@pytest.fixture
def client(thinker):
    options = {"api_key": "key", "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{thinker.url}/v1", **options) as client:
        yield client


def both_ways(client, **fields):
    """The response, which is the same streamed and whole, and the types of its events."""
    fields["extra_body"] = {"seed": 1, "cache_prompt": False} | fields.get("extra_body", {})
    whole = client.responses.create(**ASK | fields)
    with client.responses.stream(**ASK | fields) as stream:
        list(stream)  # its accumulator checks that each delta has an item and a part to go to
    events = list(client.responses.create(**ASK | fields, stream=True))
    unlike = {"id": True, "created_at": True, "output": {"__all__": {"id", "call_id"}}}
    assert events[-1].response.model_dump(exclude=unlike) == whole.model_dump(exclude=unlike)
    assert [event.sequence_number for event in events] == list(range(len(events)))
    assert [event.item for event in events if event.type.endswith("item.done")] == events[-1].response.output
    assert (
        "".join(event.delta for event in events if event.type == "response.output_text.delta")
        == whole.output_text
    )
    return whole, list(dict.fromkeys(event.type.removeprefix("response.") for event in events))


def test_text_streams_as_named_events(client):
    response, kinds = both_ways(client, extra_body={"regex": "abcd"})
    assert (response.output_text, response.status, response.usage.output_tokens) == ("abcd", "completed", 5)
    opening = ["created", "in_progress", "output_item.added", "content_part.added", "output_text.delta"]
    assert kinds == [*opening, "output_text.done", "content_part.done", "output_item.done", "completed"]


def test_a_reply_at_its_limit_is_incomplete(client):
    response, kinds = both_ways(client, max_output_tokens=2, extra_body={"regex": "abcd"})
    assert (response.incomplete_details.reason, response.output[0].status) == (
        "max_output_tokens",
        "incomplete",
    )
    assert kinds[-1] == "incomplete"


def test_a_tool_round_trip_with_reasoning_is_the_same_prompt_as_a_chat_completion(client, thinker):
    fields = {"reasoning": {"effort": "low"}, "extra_body": {"thinking_token_budget": 12}}
    response, _ = both_ways(
        client, tools=[WEATHER], tool_choice={"type": "function", "name": "weather"}, **fields
    )
    thought, call = response.output
    assert thought.content[0].text
    assert 0 < response.usage.output_tokens_details.reasoning_tokens < response.usage.output_tokens - 40
    assert (call.name, call.arguments) == ("weather", '{"city": "Köln"}')

    result = {"type": "function_call_output", "call_id": call.call_id, "output": "Rain", "name": None}
    answer, _ = both_ways(
        client, input=[*HELLO, thought, call, result], instructions="Be brief.", max_output_tokens=1
    )
    function = {"name": call.name, "arguments": call.arguments}
    messages = [
        {"role": "system", "content": "Be brief."},
        *HELLO,
        {"role": "assistant", "tool_calls": [{"function": function}]},
    ]
    counted = thinker.http.post(
        "/tokenize", json={"messages": [*messages, {"role": "tool", "content": "Rain"}]}
    )
    assert answer.usage.input_tokens == counted.json()["count"]


def test_an_answer_is_parsed_as_a_model(client):
    class Verdict(BaseModel):
        ok: bool

    assert isinstance(client.responses.parse(**ASK, text_format=Verdict).output_parsed, Verdict)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"previous_response_id": "resp_1"}, "stores nothing"),
        ({"input": [{"type": "item_reference", "id": "msg_1"}]}, "stores nothing"),
        ({"tools": [{"type": "web_search"}], "tool_choice": "required"}, "runs no tools"),
        (
            {"tools": [WEATHER, {"type": "web_search"}], "tool_choice": {"type": "web_search"}},
            "runs no tools",
        ),
        ({"background": True}, "not supported"),
    ],
)
def test_what_needs_storage_or_a_hosted_tool_is_a_clear_400(client, fields, words):
    with pytest.raises(openai.BadRequestError, match=words) as caught:
        client.responses.create(**ASK | fields)
    assert caught.value.param in fields


def test_a_stream_that_fails_says_so(client, thinker):
    stream = client.responses.create(model="", input="Hello", stream=True, extra_body={"ignore_eos": True})
    next(stream)
    for running in list(thinker.worker.streams):
        running.close()
    assert list(stream)[-1].response.error.code == "server_error"


def test_a_404_under_v1_lists_the_routes(client):
    with pytest.raises(openai.NotFoundError, match=r"POST /v1/messages.*POST /v1/responses"):
        client.responses.retrieve("resp_1")
