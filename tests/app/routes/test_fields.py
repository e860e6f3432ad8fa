"""Schemathesis seldom gets a body as far as the model. These bodies are valid but for one value."""

import copy

from hypothesis import given, settings
from hypothesis import strategies as st

from app.routes.openai.schemas import ChatRequest, CompletionRequest
from tests.app.server import CHAT

CALL = {"id": "a", "type": "function", "function": {"name": "f", "arguments": "{}"}}
SCHEMA = {"type": "object", "properties": {"a": {"type": "integer"}}}
MESSAGES = [
    {"role": "user", "content": [{"type": "text", "text": "Hi"}]},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "a", "content": "1"},
]
TOOLS = {
    "tools": [{"type": "function", "function": {"name": "f", "parameters": SCHEMA}}],
    "tool_choice": {"type": "function", "function": {"name": "f"}},
}
ITEMS = [
    *MESSAGES[:1],
    {"type": "reasoning", "content": [{"text": "Hmm"}]},
    {"type": "function_call", "call_id": "a", **CALL["function"]},
    {"type": "function_call_output", "call_id": "a", "output": "1"},
    {"type": "additional_tools", "tools": [{"type": "namespace", "name": "n", "tools": [{"name": "f"}]}]},
    {"type": "custom_tool_call", "call_id": "b", "namespace": "n", "name": "f", "input": "x"},
    {"type": "tool_search_output", "call_id": "b", "tools": [{"type": "custom", "name": "g", "format": {}}]},
]
TURNS = [
    *MESSAGES[:1],
    {"role": "assistant", "content": [{"type": "tool_use", "id": "a", "name": "f", "input": {"a": 1}}]},
    {"role": "user", "content": [{"type": "tool_result", "tool_use_id": "a", "content": [{"text": "1"}]}]},
    {
        "role": "user",
        "content": [{"type": "document", "source": {"type": "content", "content": [{"text": "1"}]}}],
    },
    {"role": "system", "content": [{"type": "tool_addition", "tool": {"name": "f"}}]},
]
FORMAT = {"response_format": {"type": "json_schema", "json_schema": {"schema": SCHEMA}}}
REQUESTS = [
    ("/llm", {"messages": MESSAGES, "stream": True, "logit_bias": {"5": 1}, "stop_token_ids": [5]}),
    (CHAT, {"messages": MESSAGES, "chat_template_kwargs": {"messages_": 1}, **TOOLS}),
    (CHAT, {"messages": MESSAGES[:1], "logprobs": True, "stream": True, **FORMAT}),
    ("/v1/completions", {"prompt": [[5, 6], "a"], "echo": True, "logprobs": 1}),
    ("/tokenize", {"messages": MESSAGES, **TOOLS}),
    ("/v1/responses", {"input": ITEMS, "tools": [{"name": "f", "parameters": SCHEMA}], "stream": True}),
    ("/v1/messages", {"messages": TURNS, "tools": [{"name": "f", "input_schema": SCHEMA}], "system": "Hi"}),
]
FIELDS = sorted(
    {*ChatRequest.model_fields, *CompletionRequest.model_fields} - {"max_tokens", "max_completion_tokens"}
)
EDGES = st.sampled_from(
    [0, 1, 2, -1, 1e-45, 1e-300, 0.5, 1e308, 2**31, 2**63, 2**64, -(2**63), "", "\0", "auto"]
)
VALUES = st.recursive(
    EDGES | st.none() | st.booleans() | st.text(max_size=5),
    lambda inner: st.lists(inner, max_size=2) | st.dictionaries(st.text(max_size=3), inner, max_size=2),
    max_leaves=3,
)


def positions(value):
    keys = value if isinstance(value, dict) else range(len(value)) if isinstance(value, list) else ()
    return [position for key in keys for position in [(value, key), *positions(value[key])]]


@settings(max_examples=150, derandomize=True, deadline=None, database=None)
@given(st.sampled_from(REQUESTS), EDGES | VALUES, st.data())
def test_no_value_in_any_field_causes_a_server_error(shared_server, sample, value, data):
    path, body = copy.deepcopy(sample)
    places = positions(body) + [(body, field) for field in FIELDS]
    holder, key = places[data.draw(st.integers(0, len(places) - 1))]
    holder[key] = value
    response = shared_server.http.post(path, json=body | {"max_tokens": 3})
    assert response.status_code < 500, (body, response.text)
    assert '"finish_reason":"error"' not in response.text, body
