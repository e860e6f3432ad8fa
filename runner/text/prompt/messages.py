"""Check messages in OpenAI's shapes, and put them in the shapes that chat templates expect."""

import json
import re
from collections.abc import Mapping
from typing import Any

from runner.images.reader import ImageReader, InputImage, Requester
from runner.text.prompt.checks import invalid, objects
from runner.text.prompt.images import ConversationImages
from runner.text.prompt.parts import Content
from runner.text.prompt.toolbox import Toolbox
from runner.text.records import REASONING_KEYS, Record

_ROLES = {
    "system": "system",
    "developer": "system",
    "user": "user",
    "assistant": "assistant",
    "tool": "tool",
    "function": "tool",
    "ipython": "tool",
}
_ROLE = re.compile(r"\w[\w .-]{0,63}")
_MAX_CONTAINERS = 100_000  # in arguments that are parsed; each takes far more memory than its text
# Claude Code begins its system prompt with this line. It differs between sessions, and so would the prefix.
_BILLING_HEADER = re.compile(r"\s*x-anthropic-billing-header:.*\n?", re.IGNORECASE)


def clean_messages(
    given: Any,
    toolbox: Toolbox,
    reader: ImageReader | None,
    requester: Requester,
    *,
    continues_last: bool,
) -> tuple[list[Record], list[InputImage]]:
    """Every content becomes one string, with a mark for each image, and every call's arguments an object.

    `reader` is None for a model that reads only text.
    """
    messages = objects(given, "messages")
    if not messages:
        raise invalid("messages", "must hold at least one message")
    for index, message in enumerate(messages):
        message["role"] = _clean_role(message.get("role"), f"messages[{index}].role")
    question = _open_question(messages[:-1] if continues_last else messages)
    images = None if reader is None else ConversationImages(reader, messages, question, requester)
    for index, message in enumerate(messages):
        where = f"messages[{index}]"
        content = Content(f"{where}.content", message["role"], index == question, toolbox, images)
        message["content"] = content.text(message.get("content", ""))
        _clean_reasoning(message)
        _clean_calls(message, f"{where}.tool_calls")
    return _without_billing_header(messages), [] if images is None else images.images


def _clean_role(role: Any, where: str) -> str:
    if not isinstance(role, str) or not _ROLE.fullmatch(role.strip()):
        raise invalid(where, f"must be a short name, such as user or assistant, not {role!r:.40}")
    return _ROLES.get(role.strip().lower(), role.strip())


def _open_question(messages: list[Record]) -> int | None:
    """The index of the last user message, unless it has been answered or only carries a tool's output."""
    for index in reversed(range(len(messages))):
        role = messages[index]["role"]
        if role == "assistant":
            return None
        if role == "user":
            follows_result = index > 0 and messages[index - 1]["role"] == "tool"
            return None if follows_result else index
    return None


def _clean_reasoning(message: Record) -> None:
    given = [message.pop(key, None) for key in REASONING_KEYS]
    thoughts = [text for text in given if isinstance(text, str) and text]
    if thoughts and message["role"] == "assistant":
        message["reasoning_content"] = thoughts[0]


def _clean_calls(message: Record, where: str) -> None:
    calls = objects(message.pop("tool_calls", ()), where)
    if calls and message["role"] == "assistant":
        message["tool_calls"] = [_clean_call(call, f"{where}[{index}]") for index, call in enumerate(calls)]


def _clean_call(call: Record, where: str) -> Record:
    function = call.get("function")
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise invalid(f"{where}.function", "must be an object with a name")
    arguments = _decoded(function.get("arguments") or {})
    return {**call, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _decoded(arguments: Any) -> Any:
    """Templates encode the arguments themselves. A call that was cut short stays as the model wrote it."""
    if not isinstance(arguments, str) or arguments.count("[") + arguments.count("{") > _MAX_CONTAINERS:
        return arguments
    try:
        return json.loads(arguments)
    except (ValueError, RecursionError):
        return arguments


def _without_billing_header(messages: list[Record]) -> list[Record]:
    first, *rest = messages
    header = _BILLING_HEADER.match(first["content"])
    if first["role"] != "system" or header is None:
        return messages
    text = first["content"][header.end() :]
    if rest and not text:
        return rest
    return [first | {"content": text}, *rest]
