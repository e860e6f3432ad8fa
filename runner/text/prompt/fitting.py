"""Fit a conversation to what a chat template can take, so that nothing in it is dropped or refused."""

import hashlib
import json
import re
from collections.abc import Iterator, Mapping
from itertools import groupby, pairwise
from typing import Any

from runner.text.learning.abilities import Abilities
from runner.text.records import Record, with_reasoning
from runner.text.tools.formats import HERMES, CallFormat

_TOOLS = "You can call these functions:\n<tools>\n{}\n</tools>\n\n"
_HERMES_WAY = """To call one, write its name and arguments as a JSON object between these tags:
<tool_call>
{"name": <function name>, "arguments": <arguments object>}
</tool_call>"""


def fit(messages: list[Record], can: Abilities, form: CallFormat) -> list[Record]:
    if not can.long_ids:
        messages = [_shorten_ids(message) for message in messages]
    if can.calls and not can.several_calls:
        messages = list(_one_call_a_turn(messages))
    if can.results and not can.question_after_result:
        messages = _acknowledge_results(messages)
    messages = [_fit_assistant(each, can, form) if each["role"] == "assistant" else each for each in messages]
    messages = _as_users(messages, can)

    roles = [message["role"] for message in messages]
    if "system" not in roles:
        return messages
    in_user = not can.system or not (can.system_without_question or roles[-1] == "user")
    if in_user or (not can.later_system and "system" in roles[1:]):
        return _gather_system(messages, in_user=in_user)
    return messages


def describe_tools(messages: list[Record], tools: list[Record], form: CallFormat) -> list[Record]:
    """Put the tools in the system message, with how to call one."""
    example = re.sub("«(.*?)»", r"<\1>", form.example.replace("«arguments»", "«arguments as JSON»"))
    text = _TOOLS.format("\n".join(json.dumps(tool, ensure_ascii=False) for tool in tools))
    text += _HERMES_WAY if form == HERMES else f"To call one, write:\n{example}"
    return _instruct(messages, text)


def describe_answer(messages: list[Record], schema: Mapping[str, Any]) -> list[Record]:
    text = "Once you have what you need, reply with JSON alone that fits this schema: "
    return _instruct(messages, text + json.dumps(dict(schema), ensure_ascii=False))


def _instruct(messages: list[Record], text: str) -> list[Record]:
    if messages[0]["role"] == "system":
        return [{**messages[0], "content": f"{messages[0]['content']}\n\n{text}"}, *messages[1:]]
    return [{"role": "system", "content": text}, *messages]


def completed(tool: Record) -> Record:
    """The tool with every part that a template may take for granted, and one type for each value."""
    function = tool["function"]
    parameters = {"type": "object", "properties": {}, "required": []} | dict(function.get("parameters", {}))
    return tool | {"function": {"description": ""} | function | {"parameters": _plain_schema(parameters)}}


def _plain_schema(schema: Any) -> Record:
    plain = dict(schema) if isinstance(schema, Mapping) else {}
    if isinstance(types := plain.get("type"), list) or types == "null":
        plain["type"] = next((name for name in types if name != "null" and len(str(name)) > 1), "string")
        plain |= {"nullable": True} if "null" in types else {}
    if isinstance(properties := plain.get("properties"), Mapping):
        plain["properties"] = {
            key: {"description": ""} | _plain_schema(each) for key, each in properties.items()
        }
    nested = [key for key in ("items", "additionalProperties") if isinstance(plain.get(key), Mapping)]
    return plain | {key: _plain_schema(plain[key]) for key in nested}


def _fit_assistant(message: Record, can: Abilities, form: CallFormat) -> Record:
    message = dict(message)
    reasoning, calls = message.pop("reasoning_content", ""), message.get("tool_calls")
    if calls and not can.calls:
        message["content"] = "\n".join(
            filter(None, [message["content"], form.write(message.pop("tool_calls"))])
        )
    elif calls and can.arguments_as_text:
        message["tool_calls"] = [call | {"function": _with_text(call["function"])} for call in calls]
    elif calls and form.pairs:  # these templates cannot write arguments that are no object
        message["tool_calls"] = [call | {"function": _with_object(call["function"])} for call in calls]
    if calls and reasoning and not can.text_with_reasoning:
        reasoning, message["content"] = f"{reasoning}\n\n{message['content']}".rstrip(), ""
    return with_reasoning(message, reasoning, in_block=can.reasoning_in_block) if reasoning else message


def _with_text(function: Record) -> Record:
    given = function["arguments"]
    return function | {
        "arguments": given if isinstance(given, str) else json.dumps(given, ensure_ascii=False)
    }


def _with_object(function: Record) -> Record:
    return function if isinstance(function["arguments"], Mapping) else function | {"arguments": {}}


def _as_users(messages: list[Record], can: Abilities) -> list[Record]:
    """Give the user the messages whose roles the template lacks, joined so that turns still alternate."""

    def is_foreign(message: Record) -> bool:
        if (role := message["role"]) == "tool":
            return not can.results
        return not (can.any_role or role in can.roles or role in ("system", "user", "assistant"))

    def text(message: Record) -> str:
        if message["role"] == "tool":
            return f"<tool_response>\n{message['content']}\n</tool_response>"
        return f"{message['role']}: {message['content']}" if is_foreign(message) else str(message["content"])

    fitted: list[Record] = []
    for _, group in groupby(messages, key=lambda message: message["role"] == "user" or is_foreign(message)):
        run = list(group)
        fitted += (
            [{"role": "user", "content": "\n".join(map(text, run))}] if any(map(is_foreign, run)) else run
        )
    return fitted


def _gather_system(messages: list[Record], *, in_user: bool) -> list[Record]:
    texts = [message["content"] for message in messages if message["role"] == "system"]
    rest = [message for message in messages if message["role"] != "system"]
    for number, message in enumerate(rest if in_user else ()):
        if message["role"] == "user":
            rest[number] = {**message, "content": "\n\n".join([*texts, message["content"]])}
            return rest
    return [{"role": "user" if in_user else "system", "content": "\n\n".join(texts)}, *rest]


def _one_call_a_turn(messages: list[Record]) -> Iterator[Record]:
    """Each call becomes a turn, followed by its result: such templates tell whose it is by its place."""
    number = 0
    while number < len(messages):
        message, results = messages[number], dict[str, list[Record]]()
        number += 1
        if len(calls := message.get("tool_calls", ())) < 2:
            yield message
            continue
        while number < len(messages) and messages[number]["role"] == "tool":
            results.setdefault(str(messages[number].get("tool_call_id")), []).append(messages[number])
            number += 1
        for call in calls:
            yield message | {"tool_calls": [call]}
            yield from results.pop(str(call.get("id")), ())
            message = {"role": "assistant", "content": ""}
        yield from (result for rest in results.values() for result in rest)


def _acknowledge_results(messages: list[Record]) -> list[Record]:
    """Mistral's templates want the assistant to speak between a result and the user's next message."""
    fitted = messages[:1]
    for previous, message in pairwise(messages):
        is_abrupt = (previous["role"], message["role"]) == ("tool", "user")
        fitted += [{"role": "assistant", "content": "Noted."}, message] if is_abrupt else [message]
    return fitted


def _shorten_ids(message: Record) -> Record:
    """Mistral's templates refuse any call id that is not nine letters or digits."""
    if message["role"] == "tool":
        return {**message, "tool_call_id": _short_id(message.get("tool_call_id"))}
    if "tool_calls" in message:
        calls = [{**call, "id": _short_id(call.get("id"))} for call in message["tool_calls"]]
        return {**message, "tool_calls": calls}
    return message


def _short_id(call_id: Any) -> str:
    if isinstance(call_id, str) and len(call_id) == 9 and call_id.isalnum():
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:9]
