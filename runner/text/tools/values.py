"""Give arguments that were written as plain text the types that their tool's schema names."""

import ast
import json
import re
from collections.abc import Collection
from typing import Any

from runner.text.tools.schemas import type_of

_CONSTANTS = {"true": "true", "false": "false", "null": "null", "none": "null"}
_BLANK_VALUES = {"array": "[]", "object": "{}", "null": "null"}
_TOKEN = r"""
    "(?:[^"\\]|\\.)*+"?                     # a JSON string, which stays as it is
  | (?P<single>'(?:[^'\\]|\\.)*+'?)         # a Python string
  | (?P<word>[\w.+$@-]++)(?P<colon>\s*+:)?  # a number, a constant or a bare key
"""


def as_json(text: str, types: Collection[str], quotes: tuple[str, str] | None) -> str:
    """`text` as a JSON value of one of `types`, or else as a string. With `quotes`, it is a literal."""
    literal = text.strip()
    if not literal and "string" not in types:
        for kind, blank in _BLANK_VALUES.items():
            if kind in types:
                return blank
    try:
        value = _load(literal, quotes)
        if isinstance(value, float) and value.is_integer() and "integer" in types:
            value = int(value)
        if _is_meant(type_of(value), types, has_quotes=quotes is not None):
            encoded = json.dumps(value, ensure_ascii=False, allow_nan=False)
            return encoded.encode(errors="replace").decode()  # an escape may stand for a lone surrogate
    except (ValueError, SyntaxError, RecursionError):
        if quotes and re.fullmatch(r"""(["']).*\1""", literal, re.DOTALL):  # it holds an unescaped quote
            text = literal[1:-1]
    return json.dumps(text, ensure_ascii=False)


def _is_meant(kind: str, types: Collection[str], *, has_quotes: bool) -> bool:
    """Whether text that reads as a value of `kind` stands for that value, and not for itself."""
    if kind == "string":
        return has_quotes
    return kind in types or (kind == "integer" and "number" in types) or "string" not in types


def _load(text: str, quotes: tuple[str, str] | None) -> Any:
    """Read JSON, Python's spelling of it, or one with bare keys and quotes of its own."""
    token = _TOKEN
    if quotes and quotes[0] not in "\"'":
        opener, closer = map(re.escape, quotes)
        token = rf"{opener}(?P<own>.*?)(?:{closer}|\Z) | {token}"
    return json.loads(re.sub(token, _as_json_token, text, flags=re.DOTALL | re.VERBOSE), strict=False)


def _as_json_token(match: re.Match[str]) -> str:
    own = match.groupdict().get("own")
    if own is not None:
        return json.dumps(own)
    if match["single"]:
        return json.dumps(_python_string(match["single"]))
    if match["colon"]:
        return json.dumps(match["word"]) + ":"
    return _CONSTANTS.get(match[0].lower(), match[0])


def _python_string(literal: str) -> Any:
    """A backslash that begins no known escape stands for itself, and so does a line break."""
    escaped = re.sub(r"\\([\\'\"nrtux])|\\", lambda found: found[0] if found[1] else r"\\", literal)
    return ast.literal_eval(escaped.replace("\n", r"\n"))
