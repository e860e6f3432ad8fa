"""Builds a conversation in OpenAI's chat shapes, which the library takes, from another API's pieces."""

from typing import Any

from app.routes.fields import Json


class Transcript:
    """Pieces of the assistant's that come in a row make one message."""

    def __init__(self) -> None:
        self._messages: list[Json] = []
        self._next_result: int | None = None  # the position after the latest calls and their results

    @property
    def has_begun(self) -> bool:
        """Whether it holds more than instructions."""
        return any(message["role"] not in ("system", "developer") for message in self._messages)

    def add_message(self, role: str, parts: list[Any]) -> None:
        if role == "assistant":
            self._assistant()["content"] += parts
        else:
            self._messages.append({"role": role, "content": parts})

    def add_reasoning(self, text: str) -> None:
        self._assistant()["reasoning"].append(text)

    def add_call(self, call_id: str, name: str, arguments: str | Json) -> None:
        call = {"id": call_id, "function": {"name": name, "arguments": arguments}}
        self._assistant()["tool_calls"].append(call)
        self._next_result = len(self._messages)

    def add_result(self, call_id: str, parts: list[Any]) -> None:
        """Templates look for a result right after its call, so it passes any message that came between."""
        position = len(self._messages) if self._next_result is None else self._next_result
        self._messages.insert(position, {"role": "tool", "tool_call_id": call_id, "content": parts})
        if self._next_result is not None:
            self._next_result += 1

    def finish(self) -> list[Json]:
        """The messages. Nothing may be added after this."""
        for message in self._messages:
            if message["role"] == "assistant":
                message["reasoning"] = "\n".join(filter(None, message["reasoning"]))
        return self._messages

    def _assistant(self) -> Json:
        if not self._messages or self._messages[-1]["role"] != "assistant":
            self._messages.append({"role": "assistant", "content": [], "reasoning": [], "tool_calls": []})
            self._next_result = None
        return self._messages[-1]


def function_tool(name: str, description: str | None, parameters: Json | None, **options: Any) -> Json:
    function = {"name": name, "description": description, "parameters": parameters, **options}
    return {"type": "function", "function": function}


def function_choice(name: str) -> Json:
    return {"type": "function", "function": {"name": name}}


def tool_reference(name: str) -> Json:
    """The content part that loads a deferred tool."""
    return {"type": "tool_reference", "tool_name": name}
