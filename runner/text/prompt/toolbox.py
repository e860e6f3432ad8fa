"""Check a request's tools, and work out which of them the prompt lists and which the model may call."""

import json
import re
from collections.abc import Mapping
from typing import Any

from runner.text.prompt.checks import invalid, objects, without_nulls
from runner.text.records import Record

_TOOL_NAME = re.compile(r"[\w.:/-]{1,128}", re.ASCII)
_CHOICES = '"auto", "none", "required", allowed_tools or {"type": "function", "function": {"name": ...}}'


class Toolbox:
    """One request's tools, under its `tool_choice`.

    A tool with `defer_loading` is not listed. Its definition is written where a message first refers to it,
    so that loading a tool leaves the start of the prompt as it was.
    """

    def __init__(self, tools: Any, choice: Any) -> None:
        self._functions = _functions_by_name(tools)
        self._deferred = {name for name, each in self._functions.items() if each.pop("defer_loading", False)}
        self._loaded: set[str] = set()
        self.mode, self._chosen = _read_choice(choice)
        if not (self._chosen or set()) <= self._functions.keys() or (self.must_call and not self.allowed):
            raise invalid("tool_choice", "asks for a function that is not in tools")

    @property
    def must_call(self) -> bool:
        return self.mode in ("required", "one")

    @property
    def allowed(self) -> list[Record]:
        """The functions that the reply may call."""
        if self.mode == "none":
            return []
        if self._chosen is not None:
            return [function for name, function in self._functions.items() if name in self._chosen]
        # Left free, a model may call a deferred tool that a history, since compacted, had loaded.
        unseen = self._deferred - self._loaded if self.must_call else set()
        return [function for name, function in self._functions.items() if name not in unseen]

    @property
    def is_narrowed(self) -> bool:
        """Whether `tool_choice` allows some of the tools, but not all."""
        return 0 < len(self.allowed) < len(self._functions)

    @property
    def listed(self) -> list[Record]:
        """The tools for the chat template."""
        if not self.allowed:
            return []
        hidden = self._deferred - self._loaded - (self._chosen or set())
        if self._functions.keys() - self._deferred:  # or else nothing would teach the model how to call
            hidden |= self._loaded
        return [_as_tool(function) for name, function in self._functions.items() if name not in hidden]

    def load(self, name: str) -> str:
        """The text of a reference to a tool."""
        if name not in self._deferred or name in self._loaded:
            return f"Tool: {name}"
        self._loaded.add(name)
        definition = json.dumps(_as_tool(self._functions[name]), ensure_ascii=False, default=dict)
        return f"Tool: {name}\nYou can now call it: {definition}"


def _as_tool(function: Record) -> Record:
    return {"type": "function", "function": function}


def _functions_by_name(tools: Any) -> dict[str, Record]:
    functions: dict[str, Record] = {}
    for index, tool in enumerate(objects(tools or (), "tools")):
        where = f"tools[{index}]"
        if tool.get("type", "function") != "function" or not isinstance(tool.get("function"), Mapping):
            raise invalid(where, 'must be {"type": "function", "function": {...}}')
        function = without_nulls(tool["function"])
        name = function.get("name")
        if not isinstance(name, str) or not _TOOL_NAME.fullmatch(name):
            raise invalid(f"{where}.function.name", "must be 1 to 128 letters, digits or any of _ - . : /")
        if name in functions:
            raise invalid(f"{where}.function.name", f"repeats {name!r}; give each tool its own name")
        if not isinstance(function.get("parameters", {}), Mapping):
            raise invalid(f"{where}.function.parameters", "must be a JSON schema object")
        functions[name] = function
    return functions


def _read_choice(choice: Any) -> tuple[str, set[str] | None]:
    """The mode ("none", "auto", "required" or "one"), and the functions that it names, if it names any."""
    if choice in ("auto", "none", "required", None):
        return choice or "auto", None
    allowed = choice.get("allowed_tools") if isinstance(choice, Mapping) else None
    if not isinstance(allowed, Mapping):
        return "one", {_chosen_name(choice)}
    mode = allowed.get("mode", "auto")
    tools = objects(allowed.get("tools"), "tool_choice.allowed_tools")
    if mode not in ("auto", "required"):
        raise invalid("tool_choice.allowed_tools.mode", 'must be "auto" or "required"')
    return mode, set(map(_chosen_name, tools))


def _chosen_name(choice: Any) -> str:
    if not isinstance(choice, Mapping) or not isinstance(choice.get("function"), Mapping):
        raise invalid("tool_choice", f"must be {_CHOICES}")
    return str(choice["function"].get("name"))
