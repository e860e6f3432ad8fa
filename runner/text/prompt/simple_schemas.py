"""Rewrite a tool for the templates that fail on a schema with a part missing, or with a list of types."""

from collections.abc import Mapping
from typing import Any

from runner.text.records import Record


def simplified_tool(tool: Record) -> Record:
    """The tool with every part that a template may take for granted, and one type for each value."""
    function = tool["function"]
    parameters = {"type": "object", "properties": {}, "required": [], **function.get("parameters", {})}
    return tool | {"function": {"description": "", **function, "parameters": _simplified(parameters)}}


def _simplified(given: Any) -> Record:
    schema = dict(given) if isinstance(given, Mapping) else {}
    types = ["null"] if schema.get("type") == "null" else schema.get("type")
    if isinstance(types, list):
        schema["type"] = next((name for name in types if name != "null"), "string")
        if "null" in types:
            schema["nullable"] = True
    properties = schema.get("properties")
    if isinstance(properties, Mapping):
        schema["properties"] = {
            name: {"description": "", **_simplified(value)} for name, value in properties.items()
        }
    for key in ("items", "additionalProperties"):
        if isinstance(schema.get(key), Mapping):
            schema[key] = _simplified(schema[key])
    return schema
