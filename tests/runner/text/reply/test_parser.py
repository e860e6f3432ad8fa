"""The parser, on the formats that states of version 1 name, and on tagged ones."""

import json
from dataclasses import replace

import pytest

from runner import Chat
from runner.text.learning.known import saved_reply_format
from runner.text.reply.parser import ReplyParser
from tests import families
from tests.families import ASK, loaded, tool

ARGUMENTS = r'{"city": "a } \" </tool_call>", "at": {"day": [1]}}'
WEATHER, NOW = f'{{"name": "weather", "arguments": {ARGUMENTS}}}', '{"name": "now", "arguments": {}}'
TWO_CALLS = {
    "hermes": f"<tool_call>\n{WEATHER}\n</tool_call>\n<tool_call>\n{NOW}\n</tool_call>\n",
    "llama": f"<|python_tag|>{WEATHER}; {NOW}".replace("arguments", "parameters"),
    "mistral": f"[TOOL_CALLS] [{WEATHER}, {NOW}]",
    "mistral_args": f"[TOOL_CALLS]weather[ARGS]{ARGUMENTS}[TOOL_CALLS]now[ARGS]{{}}",
}


def reply_format(tool_format=None, **options):
    saved = {"tool_names": ["weather", "now"], "parallel_tool_calls": True, "reasoning": False}
    return saved_reply_format(saved | {"tool_format": tool_format, "reasoning_opened": False} | options)


def read(pieces, tool_format=None, stop=(), **options):
    return families.read(reply_format(tool_format, **options), pieces, stop)


@pytest.mark.parametrize("form", TWO_CALLS)
def test_two_calls_are_read_after_the_text(form):
    calls = [("weather", ARGUMENTS), ("now", "{}")]
    assert read("Let me look.\n" + TWO_CALLS[form], form) == ("Let me look.", "", calls)
    assert read(TWO_CALLS[form], form, parallel_tool_calls=False) == ("", "", calls[:1])


def test_arguments_stream_before_the_call_is_complete():
    parser = ReplyParser(reply_format("hermes"))
    (first,) = parser.feed('<tool_call>{"name": "weather", "arguments": {"ci').tool_calls
    (second,) = parser.feed('ty": ').tool_calls
    assert (first.name, first.arguments) == ("weather", '{"ci')
    assert (second.id, second.name, second.arguments) == ("", "", 'ty": ')


@pytest.mark.parametrize(
    ("form", "text"),
    [
        ("hermes", '<tool_call>{"arguments": {}, "name": "now"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now"}'),
        ("hermes", '<tool_call>{"name": "now", "arguments": "{}"}</tool_call>'),
        ("hermes", '<tool_call>{"name": "now", "arguments": {}\n</tool_call>'),
        ("llama", ' {"type": "function", "name": "now", "parameters": {}}'),
        ("mistral", '[TOOL_CALLS][{"name": "now", "arguments": {}, "id": "abc"}]'),
    ],
)
def test_loosely_written_calls_are_read(form, text):
    assert read(text, form) == ("", "", [("now", "{}")])


@pytest.mark.parametrize(
    ("form", "text"),
    [
        (None, TWO_CALLS["hermes"]),
        ("hermes", "a < b <tool "),
        ("hermes", "Write <tool_call> and </tool_call> around it."),
        ("hermes", '<tool_call>{"name": "unknown", "arguments": {}}</tool_call>'),
        ("hermes", '<tool_call>{"name": ["now"]}'),
        ("hermes", "<tool_call>{now}</tool_call>"),
        ("hermes", '<tool_call>{"name": "no'),
        ("llama", '{"name": "Ada", "age": 36}'),
        ("llama", f"For example {NOW}"),
        ("mistral", "[TOOL_CALLS] [1, 2]"),
        ("mistral_args", "[TOOL_CALLS]now[ARGS]"),
    ],
)
def test_what_is_not_a_call_comes_out_as_text(form, text):
    assert read(text, form) == (text, "", [])


@pytest.mark.parametrize(
    ("text", "opened", "answer", "reasoning"),
    [
        ("\n<think>\nOne.\n\nTwo.\n</think>\n\nYes. ", False, "Yes. ", "One.\n\nTwo."),
        ("<think>Hmm.</think>Yes.", True, "Yes.", "Hmm."),
        ("Hmm.</think>Yes.", True, "Yes.", "Hmm."),
        ("<think>Cut short </th", False, "", "Cut short </th"),
        (" Use <think> tags.", False, " Use <think> tags.", ""),
        ("<thi", False, "<thi", ""),
        (f"<think><tool_call>{NOW}</think>No.", False, "No.", f"<tool_call>{NOW}"),
    ],
)
def test_an_opening_think_block_is_reasoning(text, opened, answer, reasoning):
    assert read(text, "hermes", reasoning=True, reasoning_opened=opened) == (answer, reasoning, [])


def test_stop_strings_end_the_answer_and_spare_thoughts_and_calls():
    text = f"<think>On a day</think>{TWO_CALLS['hermes']}Good day <tool_call>{NOW}"
    calls = [("weather", ARGUMENTS), ("now", "{}")]
    assert read(text, "hermes", ["day"], reasoning=True) == ("\nGood ", "On a day", calls)


def test_a_format_saved_before_values_had_escapes_or_nesting_still_reads():
    saved = {
        "thinking": None,
        "answer_openers": [],
        "answer_closer": "",
        "calls": [
            {
                "opener": "<|go|>[",
                "call": "«name»«arguments»",
                "separator": ", ",
                "closer": "]<|stop|>",
                "pairs": {
                    "first": "(",
                    "assign": "=",
                    "assign_text": "=",
                    "between": ", ",
                    "last": ")",
                    "empty": "()",
                    "quotes": ['"', '"'],
                    "padded": False,
                },
                "bare": False,
            }
        ],
        "tools": {"weather": {"city": ["string"], "days": ["integer"]}, "now": {}},
        "parallel_tool_calls": True,
        "constrained": False,
    }
    text = r"<|go|>[weather(city='it\'s', days=2)]<|stop|>"
    calls = [("weather", """{"city": "it's", "days": 2}""")]
    assert families.read(saved_reply_format(saved), text) == ("", "", calls)


def tagged(name, schema):
    tools = [tool("f", x=schema)]
    tools[0]["function"]["parameters"]["$defs"] = {
        "count": {"type": "integer"},
        "loop": {"$ref": "#/$defs/loop"},
    }
    return replace(loaded(name)[1].encode(Chat(ASK, tools=tools)).reply_format, thinking=None)


@pytest.mark.parametrize(
    ("schema", "text", "value"),
    [
        ({"type": "string"}, "007", "007"),
        ({"type": "string"}, '\n  {"a": null} </y>\n', '\n  {"a": null} </y>\n'),
        ({"type": "integer"}, " 2.0\n", 2),
        ({"type": "integer"}, "many", "many"),
        ({"type": "number"}, "NaN", "NaN"),
        ({"type": "boolean"}, "True", True),
        ({"type": ["string", "null"]}, "None", None),
        ({"type": ["string", "null"]}, "12", "12"),
        ({"anyOf": [{"$ref": "#/$defs/count"}, {"type": "string"}]}, "12", 12),
        ({"enum": ["1", "2"]}, "1", "1"),
        (
            {"type": "object"},
            "{'a': [None, 'it\\'s \\d'], b: \"c: d\"}",
            {"a": [None, "it's \\d"], "b": "c: d"},
        ),
        ({"type": "array"}, "[" * 5000, "[" * 5000),
        ({"$ref": "#/$defs/loop"}, "[1]", [1]),
    ],
    ids=lambda value: str(value)[:30],
)
def test_a_tagged_argument_gets_its_type_from_the_schema(schema, text, value):
    ((_, arguments),) = families.read(tagged("elements", schema), f"<use:f><x>{text}</x></use:f>")[2]
    assert arguments == json.dumps({"x": value})


def test_a_tagged_string_streams_as_json():
    parser = ReplyParser(tagged("elements", {"type": "string"}))
    assert parser.feed('<use:f><x>a "b').tool_calls[0].arguments == r'{"x": "a \"b'


@pytest.mark.parametrize(
    "unit", [" ", "<tool_call>", '<tool_call>{"', "<use:f><x>", "<use:f><x></x><", "</thin"]
)
def test_text_is_looked_at_again_only_while_it_may_be_markup(unit):
    for form in (reply_format("hermes", reasoning=True, reasoning_opened=True), tagged("elements", {})):
        parser = ReplyParser(form)
        for _ in range(1000):
            parser.feed(unit)
            assert (
                len(parser._scanner._text) + len(parser._answer.spaces) + len(parser._reasoning.spaces) < 300
            )
