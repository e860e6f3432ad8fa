"""Turn an image file of any ordinary kind into upright RGB pixels, with Pillow."""

import base64
import binascii
from contextlib import suppress
from io import BytesIO

from PIL import Image, ImageOps, UnidentifiedImageError

from runner.images.errors import ImageError

FORMATS = ("PNG", "JPEG", "WEBP", "GIF")  # Pillow's other decoders are never given a stranger's bytes.
_MAX_ASPECT_RATIO = 200  # Qwen's image processors refuse more.


def decode(text: bytes, max_pixels: int) -> Image.Image:
    """The picture in a file that is given in base64. Of an animation, its first frame."""
    try:
        file = BytesIO(base64.b64decode(text + b"==", altchars=b"-_"))  # Spare padding is ignored.
    except binascii.Error:
        raise ImageError("is not valid base64") from None
    try:
        return upright_rgb(Image.open(file, formats=FORMATS), max_pixels)
    except UnidentifiedImageError:
        raise ImageError("is not a PNG, JPEG, WebP or GIF file") from None
    except Image.DecompressionBombError:
        raise _too_large("far too many", max_pixels) from None
    except ImageError:
        raise
    except Exception:  # Each decoder has errors of its own.
        raise ImageError("is damaged or cut short") from None


def check_size(image: Image.Image, max_pixels: int) -> None:
    """This reads only the header."""
    width, height = image.size
    if width * height > max_pixels:
        raise _too_large(f"{width:,} x {height:,}", max_pixels)
    if min(width, height) == 0 or max(width, height) > _MAX_ASPECT_RATIO * min(width, height):
        reason = f"one side is over {_MAX_ASPECT_RATIO} times the other"
        raise ImageError(f"has {width:,} x {height:,} pixels, and {reason}; crop it")


def upright_rgb(image: Image.Image, max_pixels: int) -> Image.Image:
    """What a viewer shows of `image` on a white page. It may be `image` itself, changed."""
    check_size(image, max_pixels)
    image.load()
    with suppress(Exception):  # Viewers show a picture whose EXIF data is damaged.
        ImageOps.exif_transpose(image, in_place=True)
    if image.mode.startswith("I;16"):  # `convert` would clip each level above 255 to white
        image = image.convert("I").point(lambda level: level / 257).convert("L")
    if image.has_transparency_data:
        return _on_white(image)
    return image if image.mode == "RGB" else image.convert("RGB")


def _on_white(image: Image.Image) -> Image.Image:
    if image.mode != "RGBA":
        image = image.convert("RGBA")
    page = Image.new("RGB", image.size, "white")
    page.paste(image, mask=image)
    return page


def _too_large(pixels: str, limit: int) -> ImageError:
    return ImageError(f"has {pixels} pixels, over MAX_IMAGE_PIXELS ({limit:,}); scale it down")
