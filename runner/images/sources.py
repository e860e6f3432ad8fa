"""Find the image in a content part. Only inline data is read."""

import hashlib
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import Any

from PIL import Image

from runner.images.errors import ImageError

IMAGE_TYPES = ("image", "image_url", "input_image")
# Clients often mislabel a file, so its media type is ignored.
_DATA_URL = re.compile(r"\s{0,9}data:[^,]{0,200};\s?base64,", re.IGNORECASE)
_NOT_INLINE = "is not inline, and no URL is fetched nor any file opened; send its bytes in base64"
_SLICE_CHARS = 2**20


@dataclass(frozen=True)
class Base64:
    """A file, as the ASCII `text` from `start` on. It may be many megabytes, so it is never copied whole."""

    text: str = field(repr=False)
    start: int

    @property
    def length(self) -> int:
        return len(self.text) - self.start

    def slices(self) -> Iterator[bytes]:
        for start in range(self.start, len(self.text), _SLICE_CHARS):
            yield self.text[start : start + _SLICE_CHARS].encode()

    def digest(self) -> bytes:
        digest = hashlib.sha256()
        for piece in self.slices():
            digest.update(piece)
        return digest.digest()


def source_of(part: Mapping[str, Any]) -> Base64 | Image.Image:
    """The part may have OpenAI's shapes, Anthropic's or transformers'."""
    match part:
        case {"image": Image.Image() as image}:
            return image
        case {"source": {"type": "base64", "data": str(text)}}:
            return _base64(text, needs_header=False)
        case (
            {"image_url": {"url": str(url)}}
            | {"image_url": str(url)}
            | {"image": str(url)}
            | {"url": str(url)}
        ):
            return _base64(url, needs_header=True)
    raise ImageError(_NOT_INLINE)


def _base64(text: str, *, needs_header: bool) -> Base64:
    header = _DATA_URL.match(text)
    if header is None and needs_header:
        raise ImageError(f"{_NOT_INLINE}, as data:image/png;base64,...")
    if not text.isascii():
        raise ImageError("is not valid base64")
    return Base64(text, header.end() if header else 0)
