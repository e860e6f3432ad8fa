"""A tokenizer's `response_template` gives the format where the chat template shows none."""

import pytest

from runner import Chat
from tests.families import ASK, FAMILIES, OSLO, TOOLS, encoder_for, read_tokens, tokenizer_for
from tests.tiny import tiny_tokenizer

BY_NAME = {"type": "function", "function": {"name": "{name}", "arguments": "{content}"}}
CALLS = {
    '<go>{"name": "weather", "arguments": {"city": "Oslo", "days": 2}}</go>': {
        "open": "<go>",
        "close": "</go>",
        "content": "json",
        "transform": {"type": "function", "function": "{content}"},
    },
    '<go>[{"tool": "weather", "with": {"city": "Oslo", "days": 2}}]</go>': {
        "open": ["<go>", "<run>"],
        "close": "</go>",
        "content": "json",
        "repeats": False,
        "transform_each": True,
        "transform": {"type": "function", "function": {"name": "{tool}", "arguments": "{with}"}},
    },
    "<|go|>run:weather{city:<|q|>Oslo<|q|>,days:2}<|went|>": {
        "open_pattern": r"<\|go\|>run:(?P<name>\w+)",
        "close": "<|went|>",
        "content": "json",
        "content_args": {"unquoted_keys": True, "string_delims": [["<|q|>", "<|q|>"]]},
        "transform": BY_NAME,
    },
    "<go>\n<f=weather>\n<p=city>\nOslo\n</p>\n<p=days>\n2\n</p>\n</f>\n</go>": {
        "open_pattern": r"\s*<go>\s*<f=(?P<name>[^>\n]+)>",
        "close_pattern": r"</f>\s*</go>",
        "content": "xml-inline",
        "content_args": {"tag_pattern": r"<p=(?P<key>[^>\n]+)>\s*(?P<value>.*?)\s*</p>"},
        "transform": BY_NAME,
    },
    "<go weather>city: Oslo\ndays: 2\n</go>": {
        "open_pattern": r"<go (?P<name>\w+)>",
        "close": "</go>",
        "content": "kv-lines",
        "transform": BY_NAME,
    },
    '<go>[weather(city="Oslo", days=2)]</go>': {
        "open": "<go>",
        "close": "</go>",
        "content": "python-call-list",
        "repeats": False,
        "transform_each": True,
        "transform": {"type": "function", "function": {"name": "{name}", "arguments": "{arguments}"}},
    },
}


def format_with(tokenizer, calls):
    fields = {
        "thinking": {"open": "<hm>", "close": "</hm>"},
        "tool_calls": {"repeats": True} | calls,
        "content": {},
    }
    tokenizer.response_template = {"start_anchor": "assistant\n", "fields": fields}
    return encoder_for(tokenizer).encode(Chat(ASK, tools=TOOLS)).reply_format


@pytest.mark.parametrize("call", CALLS)
def test_replies_are_read_as_the_response_template_describes_them(call):
    form = format_with(tokenizer := tiny_tokenizer(), CALLS[call])
    text = f"<hm>Hmm.</hm>I look.{call}{call}"
    assert read_tokens(tokenizer, form, tokenizer.encode(text)) == (
        "I look.",
        "Hmm.",
        [("weather", OSLO)] * 2,
    )


@pytest.mark.parametrize("content", ["json", "xml-inline", "unheard-of"])
def test_one_that_cannot_be_used_is_reported_and_leaves_the_learnt_format(caplog, content):
    form = format_with(
        tokenizer_for(FAMILIES["name_as_key"]), {"open_pattern": "[a-z]{3}", "content": content}
    )
    assert form.calls[0].opener == '<|act|>{"'
    assert "response_template" in caplog.text
