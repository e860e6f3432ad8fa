"""Take the images out of a conversation, and mark their places for the chat template."""

from collections.abc import Mapping
from typing import Any

from runner.images.errors import ImageError
from runner.images.reader import ImageReader, InputImage, Requester
from runner.images.sources import IMAGE_TYPES
from runner.text.learning.abilities import Abilities
from runner.text.prompt.checks import invalid
from runner.text.records import Record

# Stands for an image in a message's text while the messages are fitted. No valid text has a lone surrogate.
IMAGE_MARK = "\udfff"
_ROLES_WITH_IMAGES = ("user", "tool")


class ConversationImages:
    """Reads one conversation's images, in order. `question` is the index of the unanswered user message.

    An image that cannot be used is refused in the question. Anywhere else it becomes a note: a client
    resends its history, and cannot take back a tool's result, so a refusal there would be for good.
    """

    def __init__(
        self,
        reader: ImageReader,
        messages: list[Record],
        question: int | None,
        requester: Requester,
    ) -> None:
        self.images: list[InputImage] = []
        self._reader = reader
        self._requester = requester
        counts = list(map(_count_images, messages))
        in_question = 0 if question is None else counts[question]
        if in_question > reader.max_images:
            reason = f"has {in_question:,} images, over MAX_IMAGES ({reader.max_images:,}); send fewer"
            raise invalid(f"messages[{question}].content", reason)
        self._left_to_drop = _images_to_drop(sum(counts), in_question, reader.max_images)

    def text_for(self, part: Record, where: str, role: str, *, is_question: bool) -> str:
        """The mark, or a note."""
        if role not in _ROLES_WITH_IMAGES:
            return _note("is in neither a user's message nor a tool's")
        if self._left_to_drop and not is_question:
            self._left_to_drop -= 1
            return _note("is among the oldest of too many")
        try:
            self.images.append(self._reader.read(part, self._requester))
        except ImageError as error:
            if is_question:
                raise invalid(where, f"has an image that {error}") from None
            return _note(str(error).partition(";")[0])  # without the cure, which is for the client
        return IMAGE_MARK


def place_images(message: Record, can: Abilities) -> Record:
    """Replace the marks with the parts that a template expects, or with what it would write for them."""
    content = message["content"]
    if not isinstance(content, str) or IMAGE_MARK not in content:
        return message
    if message["role"] == "tool" and not can.images_in_results:
        return message | {"content": content.replace(IMAGE_MARK, can.image_placeholder)}
    parts: list[Record] = []
    for index, text in enumerate(content.split(IMAGE_MARK)):
        if index > 0:
            parts.append({"type": "image"})
        if text:
            parts.append({"type": "text", "text": text})
    return message | {"content": parts}


def is_image(part: Any) -> bool:
    return isinstance(part, Mapping) and part.get("type") in IMAGE_TYPES


def _count_images(message: Record) -> int:
    content = message.get("content")
    if message["role"] not in _ROLES_WITH_IMAGES or not isinstance(content, list | tuple):
        return 0
    return sum(map(is_image, content))


def _images_to_drop(total: int, in_question: int, limit: int) -> int:
    """Half the limit goes at once. To drop one each turn would change the cached prefix each turn."""
    if total <= limit:
        return 0
    step = max(1, limit // 2)
    steps = -((limit - total) // step)  # rounded up
    return min(steps * step, total - in_question)


def _note(reason: str) -> str:
    return f"[image left out: it {reason}]"
