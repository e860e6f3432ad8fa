"""Puts image files into a chat message. The server judges what is in them."""

import base64
import mimetypes
from collections.abc import Iterable
from pathlib import Path

from app.client.errors import CommandError
from app.client.records import Body


def image_part(path: Path) -> Body:
    try:
        data = path.expanduser().read_bytes()
    except OSError as error:
        raise CommandError(f"cannot read the image {path}: {error.strerror}") from None
    media_type = mimetypes.guess_type(path)[0] or "application/octet-stream"
    url = f"data:{media_type};base64,{base64.b64encode(data).decode()}"
    return {"type": "image_url", "image_url": {"url": url}}


def user_message(text: str, images: Iterable[Body]) -> Body:
    """Images go first, where models expect them."""
    parts = list(images)
    content = [*parts, {"type": "text", "text": text}] if parts else text
    return {"role": "user", "content": content}
