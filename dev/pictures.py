"""Pictures that the checks draw, and their files as content parts."""

import base64
import math
import struct
import zlib
from functools import cache
from io import BytesIO
from itertools import count
from typing import Any

import numpy as np
from PIL import ExifTags, Image, ImageDraw

from app.client.records import Body

PHOTOGRAPH_SIZE = (4032, 3024)  # a phone's 12 megapixels
_serial = count()


def saved(image: Image.Image, kind: str = "PNG", **options: Any) -> bytes:
    file = BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


def data_url(file: bytes) -> str:
    return f"data:image/png;base64,{base64.b64encode(file).decode()}"


def image_part(file: bytes) -> Body:
    return {"type": "image_url", "image_url": {"url": data_url(file)}}


def landscape(size: tuple[int, int]) -> Image.Image:
    """A red house on grass, under the sun."""
    width, height = size
    image = Image.new("RGB", size, "skyblue")
    draw = ImageDraw.Draw(image)

    def at(*shares: float) -> list[float]:
        """From shares of the width and the height, by turns."""
        return [share * (height if index % 2 else width) for index, share in enumerate(shares)]

    draw.rectangle(at(0, 0.7, 1, 1), fill="forestgreen")
    draw.circle(at(0.85, 0.18), 0.1 * height, fill="yellow")
    draw.rectangle(at(0.25, 0.45, 0.55, 0.8), fill="red")
    draw.polygon(at(0.21, 0.45, 0.4, 0.22, 0.59, 0.45), fill="saddlebrown")
    draw.rectangle(at(0.37, 0.62, 0.43, 0.8), fill="black")
    for left in (0.28, 0.46):
        draw.rectangle(at(left, 0.52, left + 0.06, 0.6), fill="white")
    return image


@cache
def photograph(size: tuple[int, int] = PHOTOGRAPH_SIZE) -> bytes:
    """As a phone writes it: grainy, so that it is megabytes, and on its side with a tag that says so."""
    levels = np.array(landscape(size).transpose(Image.Transpose.ROTATE_90)).clip(0, 240)
    levels += np.random.default_rng(0).integers(0, 16, (*levels.shape[:2], 1), dtype=np.uint8)
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = 6
    return saved(Image.fromarray(levels), "JPEG", quality=95, exif=exif)


def endless_jpeg(scans: int) -> bytes:
    """A small progressive file that repeats its last scan. Each takes a decoder many milliseconds."""
    file = saved(Image.new("L", (4000, 4000)), "JPEG", progressive=True)
    start_of_scan, end_of_image = b"\xff\xda", b"\xff\xd9"
    body = file.removesuffix(end_of_image)
    return body + body[body.rindex(start_of_scan) :] * scans + end_of_image


@cache
def blank(side: int) -> bytes:
    """A square of one colour, which is a small file however many pixels it has."""
    return saved(Image.new("1", (side, side), 1))


def claiming(side: int) -> bytes:
    """A PNG file whose header claims a square with this side."""
    file = blank(8)
    header = b"IHDR" + struct.pack(">II", side, side) + file[24:29]
    return file[:12] + header + struct.pack(">I", zlib.crc32(header)) + file[33:]


@cache
def noise(size: int) -> bytes:
    """A PNG file of nearly `size` bytes, and no more."""
    side = math.isqrt(int(0.99 * size) // 3)
    levels = np.random.default_rng(0).integers(0, 256, (side, side, 3), dtype=np.uint8)
    return saved(Image.fromarray(levels), compress_level=0)


def unseen(file: bytes) -> bytes:
    """The same picture in a file that no cache knows. Decoders ignore what follows the end."""
    return file + b"%d" % next(_serial)
