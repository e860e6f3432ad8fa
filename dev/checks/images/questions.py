"""Simple questions about drawn pictures, each in another kind of file."""

from dataclasses import dataclass
from io import BytesIO

import numpy as np
from PIL import Image, ImageDraw, ImageFont, ImageOps

from dev.pictures import photograph, saved

_SIZE = (640, 320)
_COLOUR = "What color is the shape?"
_WORD = "What word is written in the image?"


@dataclass(frozen=True)
class Picture:
    file: bytes  # for the worker
    shown: Image.Image  # for transformers. Where the format loses nothing, it is the drawing itself.


@dataclass(frozen=True)
class Question:
    name: str
    pictures: list[Picture]
    text: str
    answer: str  # a word that a right reply holds


def questions() -> list[Question]:
    red, blue, green = _disc("red"), _disc("blue"), _disc("green")
    grey = _word("RIVER", ink="#505050").convert("L")
    deep_grey = Image.fromarray(np.asarray(grey).astype(np.uint16) * 257)
    clear = _word("CLOUD", paper=(0, 0, 0, 0))  # black on black, if its alpha were dropped
    on_white = Image.alpha_composite(Image.new("RGBA", _SIZE, "white"), clear)
    frames = saved(green, "GIF", save_all=True, append_images=[red])
    word_and_disc = [Picture(saved(each), each) for each in (_word("TRAIN"), red)]
    return [
        Question("PNG", [Picture(saved(red), red)], _COLOUR, "red"),
        Question("JPEG", [_as_decoded(saved(_word("STOP"), "JPEG"))], _WORD, "stop"),
        Question(
            "WebP", [Picture(saved(blue, "WEBP", lossless=True), blue)], "What shape is this?", "circle"
        ),
        Question("Animated GIF", [Picture(frames, green)], _COLOUR, "green"),
        Question("Transparent PNG", [Picture(saved(clear), on_white)], _WORD, "cloud"),
        Question("CMYK JPEG", [_as_decoded(saved(blue.convert("CMYK"), "JPEG"))], _COLOUR, "blue"),
        Question("16-bit greyscale PNG", [Picture(saved(deep_grey), grey)], _WORD, "river"),
        Question("Rotated photograph", [_as_decoded(photograph())], "What color is the house?", "red"),
        Question("Two images", word_and_disc, "What word is written in the first image?", "train"),
    ]


def _disc(colour: str) -> Image.Image:
    image = Image.new("RGB", _SIZE, "white")
    ImageDraw.Draw(image).circle((320, 160), 120, fill=colour)
    return image


def _word(text: str, ink: str = "black", paper: str | tuple[int, ...] = "white") -> Image.Image:
    image = Image.new("RGB" if isinstance(paper, str) else "RGBA", _SIZE, paper)
    ImageDraw.Draw(image).text((320, 160), text, ink, ImageFont.load_default(140), anchor="mm")
    return image


def _as_decoded(file: bytes) -> Picture:
    return Picture(file, ImageOps.exif_transpose(Image.open(BytesIO(file))))
