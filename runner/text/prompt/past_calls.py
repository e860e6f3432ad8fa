"""Put a conversation's past tool calls, and their results, in the form that a chat template can write."""

import hashlib
import json
from collections import defaultdict
from collections.abc import Mapping
from typing import Any

from runner.text.learning.abilities import Abilities
from runner.text.markup import INDEX, NAME
from runner.text.records import Record
from runner.text.tools.formats import CallFormat

_SHORT_ID_LENGTH = 9


def fit_calls(message: Record, can: Abilities, form: CallFormat) -> Record:
    """Where the template cannot write a message's calls, they become its text."""
    if "tool_calls" not in message:
        return message
    message = dict(message)
    calls = message.pop("tool_calls")
    if can.calls:
        return message | {"tool_calls": [_fit_arguments(call, can, form) for call in calls]}
    return message | {"content": "\n".join(filter(None, [message["content"], form.write(calls)]))}


def _fit_arguments(call: Record, can: Abilities, form: CallFormat) -> Record:
    arguments = call["function"]["arguments"]
    if can.arguments_as_text:
        if not isinstance(arguments, str):
            arguments = json.dumps(arguments, ensure_ascii=False)
    elif form.pairs and not isinstance(arguments, Mapping):
        arguments = {}  # a template that writes them key by key needs an object
    return call | {"function": call["function"] | {"arguments": arguments}}


def one_call_a_turn(messages: list[Record]) -> list[Record]:
    """Each call becomes a turn, followed by its result: such templates tell whose it is by its place."""
    fitted: list[Record] = []
    position = 0
    while position < len(messages):
        message = messages[position]
        position += 1
        calls = message.get("tool_calls", ())
        if len(calls) < 2:
            fitted.append(message)
            continue
        results: defaultdict[str, list[Record]] = defaultdict(list)
        while position < len(messages) and messages[position]["role"] == "tool":
            results[str(messages[position].get("tool_call_id"))].append(messages[position])
            position += 1
        for call in calls:
            fitted.append(message | {"tool_calls": [call]})
            fitted += results.pop(str(call.get("id")), ())
            message = {"role": "assistant", "content": ""}  # the first turn had the text and the reasoning
        for unmatched in results.values():
            fitted += unmatched
    return fitted


def fit_call_ids(messages: list[Record], can: Abilities) -> list[Record]:
    if can.own_call_id:
        return _with_own_ids(messages, can.own_call_id)
    if not can.long_ids:
        return list(map(_with_short_ids, messages))
    return messages


def _with_own_ids(messages: list[Record], pattern: str) -> list[Record]:
    """Give each result the id that the template writes for its call."""
    own_ids: dict[str, str] = {}
    fitted = []
    for message in messages:
        for index, call in enumerate(message.get("tool_calls", ())):
            own_id = pattern.replace(INDEX, str(index)).replace(NAME, call["function"]["name"])
            own_ids[str(call.get("id"))] = own_id
        given_id = str(message.get("tool_call_id"))
        if message["role"] == "tool" and given_id in own_ids:
            message = message | {"tool_call_id": own_ids[given_id]}
        fitted.append(message)
    return fitted


def _with_short_ids(message: Record) -> Record:
    """Mistral's templates refuse any call id that is not nine letters or digits."""
    if message["role"] == "tool":
        return message | {"tool_call_id": _short_id(message.get("tool_call_id"))}
    if "tool_calls" in message:
        calls = [call | {"id": _short_id(call.get("id"))} for call in message["tool_calls"]]
        return message | {"tool_calls": calls}
    return message


def _short_id(call_id: Any) -> str:
    if isinstance(call_id, str) and len(call_id) == _SHORT_ID_LENGTH and call_id.isalnum():
        return call_id
    return hashlib.sha256(ascii(call_id).encode()).hexdigest()[:_SHORT_ID_LENGTH]
