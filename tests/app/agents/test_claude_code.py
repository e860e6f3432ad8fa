"""Requests in Claude Code's shapes, on `/v1/messages`."""

import anthropic
import pytest

PATH = {"type": "object", "properties": {"path": {"type": "string"}}}
READ = {"name": "read", "description": "Show one file", "input_schema": PATH}
ALARM = {"name": "alarm", "description": "Qfound", "input_schema": PATH, "defer_loading": True}
IMAGE = {"type": "image", "source": {"type": "base64", "media_type": "image/png", "data": "AAAA"}}
ENVIRONMENT = {"role": "system", "content": "These skills are installed. " * 40}


def text(words):
    return {"type": "text", "text": words, "cache_control": {"type": "ephemeral"}}


def user(*blocks):
    return {"role": "user", "content": list(blocks)}


def answered(message, *content):
    """The assistant's message, and its call's result."""
    result = {"type": "tool_result", "tool_use_id": message.content[-1].id, "content": list(content)}
    return [{"role": "assistant", "content": message.content}, user(result)]


@pytest.fixture
def ask(scripted):
    def ask(messages, version="1", tools=(READ, ALARM)):
        system = [text(f"x-anthropic-billing-header: cc_version={version};"), text("Work carefully. " * 200)]
        thinking = {"thinking": {"type": "adaptive"}, "output_config": {"effort": "max"}}
        fields = {"model": "a-name-of-its-own", "max_tokens": 128_000, "system": system, "tools": tools}
        with client.beta.messages.stream(messages=messages, **fields, **thinking) as stream:
            return stream.get_final_message()

    with anthropic.Anthropic(base_url=scripted.url, api_key="unused", max_retries=0) as client:
        yield ask


def cached_share(message):
    cached = message.usage.cache_read_input_tokens
    return cached / (cached + message.usage.input_tokens)


def test_a_screenshot_a_deferred_tool_and_a_second_session_stay_cached(ask, prompts):
    history = [user(text("Qread")), ENVIRONMENT]
    message = ask(history)
    assert (message.content[-1].name, message.content[-1].input) == ("read", {"path": "notes.txt"})

    history += answered(message, IMAGE, {"type": "tool_reference", "tool_name": "alarm"})
    message = ask(history, version="2")
    assert (message.content[-1].name, cached_share(message) > 0.9) == ("alarm", True)
    assert "[image left out: this model reads only text]" in prompts[-1]

    history += [*answered(message, text("Qsecret")), {"role": "system", "content": "It is late."}]
    message = ask(history, version="3")
    assert (message.content[-1].text, cached_share(message) > 0.9) == ("All done.", True)
    assert prompts[-1].endswith("<|im_start|>user\nIt is late.<|im_end|>\n<|im_start|>assistant\n")

    assert cached_share(ask([user(text("Now another task: Qread")), ENVIRONMENT], version="4")) > 0.9
    assert not any("billing" in prompt for prompt in prompts)


def test_an_image_is_refused_in_the_question_and_the_conversation_then_goes_on(ask, prompts):
    with pytest.raises(anthropic.BadRequestError, match=r"'image'.*reads only text"):
        ask([user(IMAGE), ENVIRONMENT])
    assert ask([user(IMAGE), user(text("Then just say: Qsecret"))]).content[-1].text == "All done."


def test_documents_and_search_results_are_read_as_text(ask, prompts):
    plain = {
        "type": "document",
        "title": "A",
        "source": {"type": "text", "media_type": "text/plain", "data": "B"},
    }
    blocks = {"type": "document", "context": "C", "source": {"type": "content", "content": [text("D")]}}
    found = {"type": "search_result", "title": "E", "source": "F", "content": [text("G")]}
    message = ask([user(plain, blocks, found, text("Qread"))])
    pdf = {"type": "document", "source": {"type": "base64", "media_type": "application/pdf", "data": "AAAA"}}
    ask([user(text("Go")), *answered(message, plain, blocks, found, pdf)])
    assert all("Title: A\nB\nContext: C\nD\nTitle: E\nSource: F\nG\n" in prompt for prompt in prompts)
    assert "[document left out" in prompts[1]


def test_server_tools_and_their_blocks_are_left_out(ask, prompts):
    used = {"type": "server_tool_use", "id": "a", "name": "web_search", "input": {}}
    failed = {"type": "web_search_tool_result", "tool_use_id": "a", "content": {"error_code": "unavailable"}}
    for blocks, tools in (
        ([], []),
        ([used, failed], [{"type": "web_search_20250305", "name": "web_search"}]),
    ):
        reply = {"role": "assistant", "content": [*blocks, text("No.")]}
        ask([user(text("Go")), reply, user(text("Why?"))], tools=[READ, *tools])
    assert prompts[0] == prompts[1]


def test_deferred_tools_are_listed_if_only_a_server_tool_could_find_them(ask):
    search = {"type": "tool_search_tool_regex_20251119", "name": "tool_search_tool_regex"}
    assert ask([user(text("Go"))], tools=[READ, ALARM, search]).content[-1].name == "alarm"


def test_a_tool_added_later_is_defined_there(ask, prompts):
    added = {"type": "tool_addition", "tool": {"type": "tool_reference", "name": "alarm"}}
    history = [user(text("Go")), {"role": "assistant", "content": "How?"}, user(text("So"))]
    ask(history)
    assert ask([*history, {"role": "system", "content": [added]}]).content[-1].name == "alarm"
    assert prompts[1].startswith(prompts[0].removesuffix("assistant\n"))


@pytest.mark.parametrize(
    ("max_tokens", "reason"), [(5, "max_tokens"), (999, "model_context_window_exceeded")]
)
def test_a_reply_that_fills_the_context_says_so(scripted, max_tokens, reason):
    body = {"messages": [user(text("a" * 8100))], "max_tokens": max_tokens, "ignore_eos": True}
    assert scripted.http.post("/v1/messages", json=body).json()["stop_reason"] == reason


def test_an_empty_user_message_still_ends_the_assistants_turn(ask, prompts):
    ask([user(text("Go")), {"role": "assistant", "content": "How?"}, user()])
    assert prompts[0].endswith("How?<|im_end|>\n<|im_start|>user\n<|im_end|>\n<|im_start|>assistant\n")
