"""Find the image in a content part. Only inline data is read."""

import re
from collections.abc import Mapping
from typing import Any

from PIL import Image

from runner.images.errors import ImageError

IMAGE_TYPES = ("image", "image_url", "input_image")
# Clients often mislabel a file, so its media type is ignored.
_DATA_URL = re.compile(r"\s{0,9}data:[^,]{0,200};\s?base64,", re.IGNORECASE)
_NOT_INLINE = (
    "is not inline, and no URL is fetched nor any file opened; send it as data:image/png;base64,<its bytes>"
)


def source_of(part: Mapping[str, Any]) -> str | Image.Image:
    """A data URL, or the caller's own Pillow image."""
    source = part.get("image_url", part.get("image", part.get("url")))
    if isinstance(source, Mapping):
        source = source.get("url")
    if isinstance(source, Image.Image):
        return source
    if isinstance(source, str) and _DATA_URL.match(source):
        return source
    raise ImageError(_NOT_INLINE)


def base64_of(data_url: str) -> bytes:
    try:
        return data_url.partition(",")[2].encode("ascii")
    except UnicodeEncodeError:
        raise ImageError("is not valid base64") from None
