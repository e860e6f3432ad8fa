"""Expand each image's placeholder to the tokens that the model expects, and find those among the ids."""

from collections.abc import Sequence
from typing import NamedTuple, Protocol

import numpy as np

from runner.engine.inputs import Bidirectional, Embeddings
from runner.errors import InvalidRequestError
from runner.images.reader import InputImage, Size


class ImageLayout(NamedTuple):
    """How an image of some size stands in a prompt."""

    text: str  # in place of the template's placeholder
    tokens: int  # the image tokens in `text`, each of which takes a row of the tower's features
    grid: tuple[int, int] | None = None  # their rows and columns, if each has a rotary position (M-RoPE)


class ImageFormat(Protocol):
    """What a model's own processor would write for an image, and how its language model reads that."""

    placeholder: str  # in the chat template's text
    image_token_id: int
    input_id: int | None  # what the language model is given in its place, if not itself
    bidirectional: Bidirectional

    def layout(self, size: Size) -> ImageLayout:
        """From the size alone, so that an image whose blocks are cached is never resized."""


def expand_placeholders(text: str, layouts: Sequence[ImageLayout], form: ImageFormat) -> str:
    """In the text and not among the ids, since a line break beside an image may join the one before it."""
    if not all(layout.tokens for layout in layouts):
        raise InvalidRequestError("messages hold an image too narrow for this model; crop it", "messages")
    first, *others = text.split(form.placeholder)
    if len(others) != len(layouts):
        raise _miscounted(form)
    return first + "".join(layout.text + after for layout, after in zip(layouts, others, strict=True))


def place_embeddings(
    ids: list[int],
    images: Sequence[InputImage],
    layouts: Sequence[ImageLayout],
    form: ImageFormat,
    *,
    is_truncated: bool,
) -> tuple[list[int], tuple[Embeddings, ...]]:
    """The ids, and where each image lies in them. An image that truncation has cut is dropped whole."""
    positions = np.flatnonzero(np.array(ids) == form.image_token_id)
    counts = [layout.tokens for layout in layouts]
    if len(positions) > sum(counts) or (len(positions) < sum(counts) and not is_truncated):
        raise _miscounted(form)
    dropped = 0
    while sum(counts[dropped:]) > len(positions):
        dropped += 1
    leftover = len(positions) - sum(counts[dropped:])
    if leftover:
        cut = positions[leftover - 1] + 1
        ids, positions = ids[cut:], positions[leftover:] - cut

    runs = []
    for image, layout in zip(images[dropped:], layouts[dropped:], strict=True):
        own, positions = np.split(positions, [layout.tokens])
        runs.append(image_embeddings(own, layout, form, image))
    return ids, tuple(runs)


def image_embeddings(
    positions: np.ndarray, layout: ImageLayout, form: ImageFormat, image: InputImage | None = None
) -> Embeddings:
    # The axes are time, row and column.
    offsets = None if layout.grid is None else np.indices((1, *layout.grid), np.int32).reshape(3, -1)
    digest = b"" if image is None else image.digest
    return Embeddings(positions, digest, offsets, form.bidirectional, form.input_id, image)


def _miscounted(form: ImageFormat) -> InvalidRequestError:
    reason = f"the chat template did not write one {form.placeholder} for each image in the messages"
    return InvalidRequestError(f"{reason}; remove any that the text holds, or send fewer images", "messages")
