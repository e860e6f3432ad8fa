"""Check a conversation in OpenAI's shapes, and put it in the shapes that chat templates expect."""

import json
import re
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from runner.errors import InvalidRequestError
from runner.text.records import REASONING_KEYS, Record

_ROLES = {role: role for role in ("system", "user", "assistant", "tool")} | {
    "developer": "system",
    "function": "tool",
    "ipython": "tool",
}
_ROLE = re.compile(r"\w[\w .-]{0,63}")
_CONTAINERS = 100_000  # in arguments that are parsed; each takes far more memory than its text
_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)


def clean_messages(messages: Any) -> list[Record]:
    """Every content becomes one string, and every call's arguments an object."""
    if not (records := _objects(messages, "messages")):
        raise InvalidRequestError("messages must hold at least one message", "messages")
    return [_clean_message(message, f"messages[{number}]") for number, message in enumerate(records)]


def clean_tools(tools: Any) -> list[Record]:
    cleaned: dict[str, Record] = {}
    for number, tool in enumerate(_objects(tools or (), "tools")):
        where, function = f"tools[{number}]", tool.get("function")
        if tool.get("type", "function") != "function" or not isinstance(function, Mapping):
            raise _invalid(where, 'must be {"type": "function", "function": {...}}')
        function = _without_nulls(function)
        name = function.get("name")
        if not isinstance(name, str) or not _TOOL_NAME.fullmatch(name):
            raise _invalid(f"{where}.function.name", "must be 1 to 128 letters, digits or any of _ - . : /")
        if name in cleaned:
            raise _invalid(f"{where}.function.name", f"repeats {name!r}; give each tool its own name")
        if not isinstance(function.get("parameters", {}), Mapping):
            raise _invalid(f"{where}.function.parameters", "must be a JSON schema object")
        cleaned[name] = {"type": "function", "function": function}
    return list(cleaned.values())


def allowed_functions(choice: Any, tools: list[Record]) -> tuple[str, list[Record]]:
    """How `tool_choice` binds the model ("none", "auto", "required" or "one"), and to which functions."""
    functions = [tool["function"] for tool in tools]
    if choice in ("auto", "none", None):
        return choice or "auto", [] if choice == "none" else functions
    mode, listed = "one", [choice]
    if choice == "required":
        mode, listed = "required", tools
    elif isinstance(choice, Mapping) and isinstance(allowed := choice.get("allowed_tools"), Mapping):
        mode, listed = (
            allowed.get("mode", "auto"),
            _objects(allowed.get("tools"), "tool_choice.allowed_tools"),
        )
        if mode not in ("auto", "required"):
            raise _invalid("tool_choice.allowed_tools.mode", 'must be "auto" or "required"')
    if not all(isinstance(each, Mapping) and isinstance(each.get("function"), Mapping) for each in listed):
        forms = '"auto", "none", "required", allowed_tools or {"type": "function", "function": {"name": ...}}'
        raise _invalid("tool_choice", f"must be {forms}")
    names = {str(each["function"].get("name")) for each in listed}
    functions = [function for function in functions if function["name"] in names]
    if len(functions) < max(len(names), mode != "auto"):
        raise _invalid("tool_choice", "asks for a function that is not in tools")
    return mode, functions


def _clean_message(message: Record, where: str) -> Record:
    role = message.get("role")
    if not isinstance(role, str) or not _ROLE.fullmatch(role := role.strip()):
        raise _invalid(f"{where}.role", f"must be a short name, such as user or assistant, not {role!r:.40}")
    message["role"] = _ROLES.get(role.lower(), role)
    message["content"] = _text(message.get("content", ""), f"{where}.content")
    thoughts = [text for name in REASONING_KEYS if isinstance(text := message.pop(name, None), str) and text]
    if thoughts and message["role"] == "assistant":
        message["reasoning_content"] = thoughts[0]
    calls = _objects(message.pop("tool_calls", ()), f"{where}.tool_calls")
    if calls and message["role"] == "assistant":
        message["tool_calls"] = [
            _clean_call(call, f"{where}.tool_calls[{n}]") for n, call in enumerate(calls)
        ]
    return message


def _text(content: Any, where: str) -> str:
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise _invalid(where, "must be a string or a list of text parts")
    texts = []
    for part in _objects([{"text": part} if isinstance(part, str) else part for part in content], where):
        kind = part.get("type", "text")
        if kind not in ("text", "input_text", "output_text", "refusal"):
            raise _invalid(where, f"has a part of type {kind!r:.40}, but this model reads only text")
        if not isinstance(text := part.get("refusal" if kind == "refusal" else "text"), str):
            raise _invalid(where, "has a text part whose text is not a string")
        texts.append(text)
    return "\n".join(texts)


def _clean_call(call: Record, where: str) -> Record:
    function = call.get("function")
    if not isinstance(function, Mapping) or not isinstance(function.get("name"), str):
        raise _invalid(f"{where}.function", "must be an object with a name")
    arguments = function.get("arguments") or {}
    # Templates encode the arguments themselves. A call that was cut short stays as the model wrote it.
    if isinstance(arguments, str) and sum(map(arguments.count, "[{")) <= _CONTAINERS:
        with suppress(ValueError, RecursionError):
            arguments = json.loads(arguments)
    return {**call, "type": "function", "function": {"name": function["name"], "arguments": arguments}}


def _objects(value: Any, where: str) -> list[Record]:
    if isinstance(value, str) or not isinstance(value, Sequence):
        raise _invalid(where, "must be a list")
    for number, item in enumerate(value):
        if not isinstance(item, Mapping):
            raise _invalid(f"{where}[{number}]", "must be an object")
    return [_without_nulls(item) for item in value]


def _without_nulls(record: Mapping[str, Any]) -> Record:
    return {key: value for key, value in record.items() if value is not None}


def _invalid(where: str, reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"{where} {reason}", re.split(r"[.\[]", where)[0])
