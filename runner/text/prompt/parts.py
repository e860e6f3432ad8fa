"""Turn a message's content parts into the text that the model reads."""

import logging
from dataclasses import dataclass
from itertools import pairwise
from typing import Any

from runner.text.prompt.checks import invalid, objects
from runner.text.prompt.images import IMAGE_MARK, ConversationImages, is_image
from runner.text.prompt.toolbox import Toolbox
from runner.text.records import Record

logger = logging.getLogger(__name__)

_MAX_LOGGED_TYPES = 64  # a client can make up any number
_logged_types: set[str] = set()


@dataclass(frozen=True)
class Content:
    """Reads one message's content.

    A part that the model cannot read is refused in the question, and becomes a note anywhere else.
    Agents resend their history, so to refuse an old part would end the conversation for good.
    """

    where: str
    role: str
    is_question: bool
    toolbox: Toolbox
    images: ConversationImages | None  # None for a model that reads only text

    def text(self, content: Any) -> str:
        if isinstance(content, str):
            return self._unmarked(content)
        if not isinstance(content, list | tuple):
            raise invalid(self.where, "must be a string or a list of parts")
        parts = objects([{"text": part} if isinstance(part, str) else part for part in content], self.where)
        return _joined([self._part_text(part) for part in parts])

    def _part_text(self, part: Record) -> str:
        kind = part.get("type", "text")
        match kind:
            case "text" | "input_text" | "output_text":
                return self._string(part, "text")
            case "refusal":
                return self._string(part, "refusal")
            case "tool_reference":
                return self.toolbox.load(self._string(part, "tool_name"))
        if self.images is not None and is_image(part):
            return self.images.text_for(part, self.where, self.role, is_question=self.is_question)
        readable = "text" if self.images is None else "text and images"
        if self.is_question:
            raise invalid(
                self.where, f"has a part of type {kind!r:.40}, but this model reads only {readable}"
            )
        return _note(f"{kind!s:.40}", readable)

    def _string(self, part: Record, key: str) -> str:
        value = part.get(key)
        if not isinstance(value, str):
            raise invalid(self.where, f"has a part whose {key} is not a string")
        return self._unmarked(value)

    def _unmarked(self, text: str) -> str:
        if IMAGE_MARK in text:
            raise invalid(self.where, "holds a lone surrogate, which is not valid Unicode")
        return text


def _joined(texts: list[str]) -> str:
    """A line break parts two texts. What surrounds an image is left to the template."""
    pieces = texts[:1]
    for previous, text in pairwise(texts):
        if IMAGE_MARK not in (previous, text):
            pieces.append("\n")
        pieces.append(text)
    return "".join(pieces)


def _note(kind: str, readable: str) -> str:
    noun = kind.removeprefix("input_").removesuffix("_url")  # each API has its own name for an image
    if noun not in _logged_types and len(_logged_types) < _MAX_LOGGED_TYPES:
        _logged_types.add(noun)
        logger.info("The model reads only %s, so a note stands in for each part of type %r", readable, noun)
    return f"[{noun} left out: this model reads only {readable}]"
