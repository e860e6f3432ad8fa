"""Turn a message's content parts into the text that the model reads."""

import logging
from typing import Any

from runner.text.prompt.checks import invalid, objects
from runner.text.prompt.toolbox import Toolbox
from runner.text.records import Record

logger = logging.getLogger(__name__)

_MAX_LOGGED_TYPES = 64  # a client can make up any number
_logged_types: set[str] = set()


def content_text(content: Any, where: str, toolbox: Toolbox, *, is_question: bool) -> str:
    """A part that the model cannot read is refused in the question, and becomes a note anywhere else.

    Agents resend their history, so to refuse an old part would end the conversation for good.
    """
    if isinstance(content, str):
        return content
    if not isinstance(content, list | tuple):
        raise invalid(where, "must be a string or a list of text parts")
    parts = objects([{"text": part} if isinstance(part, str) else part for part in content], where)
    return "\n".join(_part_text(part, where, toolbox, is_question) for part in parts)


def _part_text(part: Record, where: str, toolbox: Toolbox, is_question: bool) -> str:
    kind = part.get("type", "text")
    match kind:
        case "text" | "input_text" | "output_text":
            return _string(part, "text", where)
        case "refusal":
            return _string(part, "refusal", where)
        case "tool_reference":
            return toolbox.load(_string(part, "tool_name", where))
    if is_question:
        raise invalid(where, f"has a part of type {kind!r:.40}, but this model reads only text")
    return _note(f"{kind!s:.40}")


def _string(part: Record, key: str, where: str) -> str:
    value = part.get(key)
    if not isinstance(value, str):
        raise invalid(where, f"has a part whose {key} is not a string")
    return value


def _note(kind: str) -> str:
    noun = kind.removeprefix("input_").removesuffix("_url")  # each API has its own name for an image
    if noun not in _logged_types and len(_logged_types) < _MAX_LOGGED_TYPES:
        _logged_types.add(noun)
        logger.info("The model reads only text, so a note stands in for each part of type %r", noun)
    return f"[{noun} left out: this model reads only text]"
