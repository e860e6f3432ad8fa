"""Pictures for tests, as files and as content parts."""

import base64
from io import BytesIO

from PIL import Image

RED, GREEN, BLUE, WHITE = (255, 0, 0), (0, 255, 0), (0, 0, 255), (255, 255, 255)


def flag(size=(64, 48)):
    """Red, green above and blue, white below, so that any turn or flip shows."""
    corners = Image.new("RGB", (2, 2))
    corners.putdata([RED, GREEN, BLUE, WHITE])
    return corners.resize(size, Image.Resampling.NEAREST)


def saved(image, kind="PNG", **options):
    file = BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(file, media_type="image/png"):
    return f"data:{media_type};base64,{base64.b64encode(file).decode()}"


def image_part(source):
    """Of a URL, a file's bytes or a Pillow image."""
    if isinstance(source, Image.Image):
        source = saved(source)
    if isinstance(source, bytes):
        source = data_url(source)
    return {"type": "image_url", "image_url": {"url": source}}


def text_part(text):
    return {"type": "text", "text": text}
