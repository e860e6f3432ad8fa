"""Requests in Codex's shapes, on `/v1/responses`."""

import logging

import openai
import pytest

from tests.app.agents.conftest import SCRIPT
from tests.app.server import metric

INSTRUCTIONS = {"type": "message", "role": "developer", "content": "Work in small steps. " * 150}
PATH = {"type": "object", "properties": {"path": {"type": "string"}}}
READ = {"type": "function", "name": "read", "description": "Show one item", "parameters": PATH}
FILES = {"type": "namespace", "name": "files", "description": "The workspace.", "tools": [READ]}
MAIL = FILES | {"name": "mail", "description": "The inbox."}
GRAMMAR = {"type": "grammar", "syntax": "lark", "definition": "start: /[+-].*/"}
PATCH = {"type": "custom", "name": "apply_patch", "description": "Edit a file", "format": GRAMMAR}
TOOLS = [FILES, MAIL, PATCH, {"type": "web_search", "external_web_access": False}]
USUAL = {
    "model": "a-name-of-its-own",
    "include": ["reasoning.encrypted_content"],
    "reasoning": {"effort": "high", "summary": "auto"},
    "prompt_cache_key": "a-session",
    "store": False,
}


def user(text):
    return {"type": "message", "role": "user", "content": [{"type": "input_text", "text": text}]}


@pytest.fixture
def client(scripted):
    options = {"api_key": "unused", "max_retries": 0, "_strict_response_validation": True}
    with openai.OpenAI(base_url=f"{scripted.url}/v1", **options) as client:
        yield client


def respond(client, items, **fields):
    """The response, and its items as Codex keeps them: from the events that end them."""
    events = list(client.responses.create(input=items, stream=True, **USUAL | fields))
    done = [event.item.to_dict() for event in events if event.type == "response.output_item.done"]
    assert done == [item.to_dict() for item in events[-1].response.output]
    return events[-1].response, done


@pytest.mark.parametrize("tools_in", ["tools", "input"])
@pytest.mark.parametrize(
    ("cue", "expected"),
    [
        ("Qread", {"type": "function_call", "namespace": "files", "name": "read"}),
        ("Qtwin", {"type": "function_call", "namespace": "mail", "name": "read"}),
        ("Qpatch", {"type": "custom_tool_call", "name": "apply_patch", "input": '+say "é"\n'}),
    ],
)
def test_a_round_trip_with_each_kind_of_tool_stays_cached(client, prompts, tools_in, cue, expected):
    history, fields = [INSTRUCTIONS, INSTRUCTIONS | {"content": "Stay here."}, user("<cwd>"), user(cue)], {}
    if tools_in == "tools":
        fields["tools"] = TOOLS
    else:
        history.insert(0, {"type": "additional_tools", "role": "developer", "tools": TOOLS})
    _, (thought, call) = respond(client, history, **fields)
    assert expected.items() <= call.items()

    approval = INSTRUCTIONS | {"content": "That was allowed."}
    result = {"type": f"{call['type']}_output", "call_id": call["call_id"], "output": "Qsecret"}
    response, _ = respond(client, [*history, thought, call, approval, result], **fields)
    assert response.output_text == "All done."
    assert response.usage.input_tokens_details.cached_tokens > 0.9 * response.usage.input_tokens
    first, second = prompts
    written = SCRIPT[cue].replace("\\u00e9", "é")  # as the template's `tojson` has it
    assert second.startswith(f"{first}{written}<|im_end|>\n<|im_start|>tool\nQsecret")
    assert "<|im_start|>user\nThat was allowed." in second
    assert all(text in first for text in ("effort=xhigh", "Part of mail. The inbox.", GRAMMAR["definition"]))


@pytest.mark.parametrize(
    ("choice", "name"),
    [
        ({"type": "custom", "name": "apply_patch"}, "apply_patch"),
        ({"type": "allowed_tools", "mode": "required", "tools": [TOOLS[-1], PATCH]}, "apply_patch"),
        ({"type": "function", "namespace": "mail", "name": "read"}, "read"),
    ],
)
def test_each_kind_of_tool_can_be_forced(client, choice, name):
    _, items = respond(
        client, [user("Go")], tools=TOOLS, tool_choice=choice, max_output_tokens=99, reasoning={}
    )
    assert (items[0]["name"], items[0].get("namespace")) == (name, choice.get("namespace"))


def test_a_tool_that_a_search_finds_is_defined_there_and_can_be_called(client, prompts):
    search = {"type": "tool_search", "execution": "client", "description": "Find tools", "parameters": PATH}
    alarm = READ | {"name": "alarm", "description": "Qfound", "defer_loading": True}
    _, (thought, call) = respond(client, [user("Qsearch")], tools=[search, alarm])
    assert (call["type"], call["arguments"]) == ("tool_search_call", {"query": "clocks"})
    found = {"type": "tool_search_output", "call_id": call["call_id"], "tools": [alarm]}
    _, (_, call) = respond(client, [user("Qsearch"), thought, call, found], tools=[search, alarm])
    assert (call["name"], call["arguments"]) == ("alarm", '{"at": 7}')
    assert prompts[1].startswith(prompts[0])


def test_the_reasoning_before_each_call_reaches_the_template(client, prompts):
    items = [user("Go")]
    for word in ("First", "Second"):
        items.append(
            {"type": "reasoning", "summary": [], "content": [{"type": "reasoning_text", "text": word}]}
        )
        items.append({"type": "function_call", "call_id": word, "name": "read", "arguments": "{}"})
    respond(client, items, tools=[READ])
    assert "<think>First\nSecond</think>" in prompts[0]


def test_a_hosted_tool_and_its_items_are_left_out_and_logged_once(client, prompts, caplog):
    tool = {"type": "image_generation"}
    item = {"type": "computer_call_output", "call_id": "a", "output": {"type": "computer_screenshot"}}
    with caplog.at_level(logging.INFO, "app"):
        for _ in range(2):
            respond(client, [user("Go"), item], tools=[tool])
    respond(client, [user("Go")])
    assert len(set(prompts)) == 1
    assert caplog.text.count("'image_generation'") == caplog.text.count("'computer_call_output'") == 1


def test_a_prompt_that_is_too_long_fails_inside_the_stream_for_codex_alone(client, scripted):
    invalid = 'requests_total{outcome="invalid",route="/v1/responses"}'
    before, long = metric(scripted, invalid), {"model": "", "input": "a" * 9000, "stream": True}
    response = scripted.http.post("/v1/responses", json=long, headers={"originator": "codex_exec"})
    *_, name, data = response.text.strip().splitlines()
    assert (response.status_code, name) == (200, "event: response.failed")
    assert '"error":{"code":"context_length_exceeded"' in data
    assert metric(scripted, invalid) == before + 1
    with pytest.raises(openai.BadRequestError, match="too long"):
        client.responses.create(**long)
