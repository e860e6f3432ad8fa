"""Text of our own that joins a conversation, where the template leaves something unsaid."""

import json
import re
from collections.abc import Mapping
from typing import Any

from runner.text.records import Record
from runner.text.tools.formats import HERMES, CallFormat

_TOOLS = "You can call these functions:\n<tools>\n{}\n</tools>\n\n"
_HOW_TO_CALL_HERMES = """To call one, write its name and arguments as a JSON object between these tags:
<tool_call>
{"name": <function name>, "arguments": <arguments object>}
</tool_call>"""
_HOW_TO_ANSWER = "Once you have what you need, reply with JSON alone that fits this schema: "


def describe_tools(messages: list[Record], tools: list[Record], form: CallFormat) -> list[Record]:
    """Put the tools in the system message, with how to call one."""
    listing = "\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools)
    text = _TOOLS.format(listing) + _how_to_call(form)
    if messages[0]["role"] == "system":
        return _appended(messages, 0, text)
    return [{"role": "system", "content": text}, *messages]


def describe_answer(messages: list[Record], schema: Mapping[str, Any]) -> list[Record]:
    """Put the answer's schema after the first tool result, if there is one.

    The grammar rules out the prose that the model has in mind, which would leave another call likeliest.
    In the system message, the text would change the start of a prompt that is already cached.
    """
    for index, message in enumerate(messages):
        if message["role"] == "tool":
            return _appended(messages, index, _HOW_TO_ANSWER + json.dumps(dict(schema), ensure_ascii=False))
    return messages


def _how_to_call(form: CallFormat) -> str:
    if form == HERMES:
        return _HOW_TO_CALL_HERMES
    example = form.example.replace("«arguments»", "«arguments as JSON»")
    return "To call one, write:\n" + re.sub("«(.*?)»", r"<\1>", example)


def _appended(messages: list[Record], index: int, text: str) -> list[Record]:
    messages = list(messages)
    messages[index] = messages[index] | {"content": f"{messages[index]['content']}\n\n{text}"}
    return messages
