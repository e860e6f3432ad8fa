import base64
import gc
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from io import BytesIO

import numpy as np
import psutil
import pytest
from PIL import ExifTags, Image

from runner import LoadOptions
from runner.images.decoder import ImageDecoder
from runner.images.errors import ImageError
from runner.images.reader import ImageReader, Requester
from tests.e2e.worker import wait_until
from tests.images import BLUE, GREEN, RED, WHITE, data_url, flag, image_part, saved

FLAG = [RED, GREEN, BLUE, WHITE]
PNG = saved(flag())
NOISE = Image.fromarray(np.random.default_rng(0).integers(0, 256, (96, 96, 3), dtype=np.uint8))


@pytest.fixture(scope="module")
def reader():
    return ImageReader(LoadOptions(max_image_pixels=100_000))


def corners(pixels):
    assert pixels.mode == "RGB"
    width, height = pixels.size
    return [pixels.getpixel((width * x // 4, height * y // 4)) for y in (1, 3) for x in (1, 3)]


def assert_shows(image, expected):
    assert image.size == (64, 48)
    assert np.abs(np.subtract(image.apply(corners), expected)).max() <= 8


def orientation(value):
    exif = Image.Exif()
    exif[ExifTags.Base.Orientation] = value
    return exif


def greys(*levels):
    return [(level,) * 3 for level in levels]


def with_clear_corner():
    image = flag().convert("RGBA")
    image.paste((0, 0, 0, 0), (0, 0, 32, 24))
    return image


def sixteen_bits():
    levels = np.array([[0, 16384], [32768, 65535]], dtype=np.uint16)
    return Image.fromarray(levels.repeat(24, 0).repeat(32, 1))


LATER_FRAME = {"save_all": True, "append_images": [Image.new("RGB", (64, 48))]}
ORDINARY = {
    **{kind: (saved(flag(), kind), FLAG) for kind in ("PNG", "JPEG", "WEBP", "GIF")},
    **{
        f"animated {kind}": (saved(flag(), kind, **LATER_FRAME), FLAG)
        for kind in ("PNG", "WEBP", "GIF", "MPO")
    },
    **{f"clear {k}": (saved(with_clear_corner(), k), [WHITE, *FLAG[1:]]) for k in ("PNG", "WEBP", "GIF")},
    **{
        f"rotated {kind}": (saved(flag().rotate(90, expand=True), kind, exif=orientation(6)), FLAG)
        for kind in ("JPEG", "PNG", "WEBP")
    },
    "mirrored": (saved(flag().transpose(Image.Transpose.FLIP_LEFT_RIGHT), "JPEG", exif=orientation(2)), FLAG),
    "damaged EXIF": (saved(flag(), "PNG", exif=b"Exif\0\0nonsense"), FLAG),
    "progressive": (saved(flag(), "JPEG", progressive=True), FLAG),
    "followed by a video": (saved(flag(), "JPEG") + NOISE.tobytes(), FLAG),
    "CMYK": (saved(flag().convert("CMYK"), "JPEG"), FLAG),
    "palette": (saved(flag().convert("P")), FLAG),
    "clear colour": (saved(flag(), transparency=GREEN), [RED, WHITE, BLUE, WHITE]),
    "grey": (saved(flag().convert("L"), "JPEG"), greys(76, 150, 29, 255)),
    "clear grey": (saved(with_clear_corner().convert("LA")), greys(255, 150, 29, 255)),
    "one bit": (saved(flag().convert("1", dither=Image.Dither.NONE)), greys(0, 255, 0, 255)),
    "16 bits": (saved(sixteen_bits()), greys(0, 64, 128, 255)),
}


@pytest.mark.parametrize("name", ORDINARY)
def test_an_ordinary_picture_looks_as_it_does_in_a_viewer(reader, name):
    file, expected = ORDINARY[name]
    assert_shows(reader.read(image_part(file)), expected)
    assert_shows(reader.read({"type": "image", "image": Image.open(BytesIO(file))}), expected)


@pytest.mark.parametrize(
    "url",
    [
        data_url(saved(NOISE), "image/jpeg"),
        data_url(saved(NOISE), ""),
        data_url(saved(NOISE), "image/png;charset=utf-8").rstrip("=") + "\n",
        "DATA:IMAGE/PNG;BASE64," + base64.encodebytes(saved(NOISE)).decode().replace("\n", "\r\n"),
        " data:image/png;base64," + base64.urlsafe_b64encode(saved(NOISE)).decode(),
    ],
    ids=range(5),
)
def test_data_urls_are_taken_as_clients_write_them(reader, url):
    parts = [
        image_part(url),
        {"type": "input_image", "image_url": url},
        {"type": "image", "url": url},
        {"type": "image", "source": {"type": "base64", "data": url.partition(",")[2]}},
    ]
    for part in parts:
        assert reader.read(part).apply(Image.Image.tobytes) == NOISE.tobytes()


BAD = {
    "URL": ("https://example.invalid/cat.png", "no URL is fetched"),
    "path": (__file__, "nor any file opened"),
    "file URL": (f"file://{__file__}", "nor any file opened"),
    "missing": (None, "not inline"),
    "empty": (b"", "not a PNG"),
    "not base64": ("data:image/png;base64,A", "base64"),
    "not ASCII": ("data:image/png;base64,é\ud800", "base64"),
    "SVG": (b"<svg xmlns='http://www.w3.org/2000/svg'/>", "not a PNG"),
    "TIFF": (saved(flag(), "TIFF"), "not a PNG"),
    "enormous": (saved(Image.new("1", (400, 251)))[:60], r"400 x 251 pixels, over MAX_IMAGE_PIXELS"),
    "thin": (saved(Image.new("1", (201, 1))), "200 times"),
    **{f"half a {kind}": (saved(NOISE, kind)[:2500], "cut short") for kind in ("PNG", "JPEG", "WEBP", "GIF")},
}


@pytest.mark.parametrize("name", BAD)
def test_a_bad_image_is_refused_with_its_cause(reader, name):
    source, cause = BAD[name]
    for _ in range(2):
        with pytest.raises(ImageError, match=cause):
            reader.read(image_part(source))


def test_a_digest_names_the_picture(reader):
    def digest(image):
        return reader.read({"type": "image", "image": image}).digest

    sizes = [(4, 6), (6, 4)]
    assert digest(flag()) == digest(flag()) != digest(flag().rotate(180))
    assert len({digest(Image.new("RGB", size)) for size in sizes}) == 2
    assert len({reader.read(image_part(Image.new("RGB", size))).digest for size in sizes * 2}) == 2


def test_the_callers_image_is_neither_changed_nor_followed(reader):
    given = Image.open(BytesIO(ORDINARY["rotated JPEG"][0]))
    image = reader.read({"type": "image", "image": given})
    assert given.size == (48, 64)
    given.paste(0, (0, 0, 48, 64))
    assert_shows(image, FLAG)


def test_a_file_is_decoded_once_for_its_first_use_and_not_for_later_turns(monkeypatch):
    decoded = []
    decode = ImageDecoder.decode
    monkeypatch.setattr(ImageDecoder, "decode", lambda *given: decoded.append(1) or decode(*given))
    reader = ImageReader(LoadOptions())
    assert_shows(reader.read(image_part(PNG)), FLAG)
    again = reader.read(image_part(PNG))
    assert len(decoded) == 1
    assert_shows(again, FLAG)
    assert len(decoded) == 2
    reader.read(image_part(PNG), Requester("another tenant"))
    assert len(decoded) == 3


def test_pixels_are_not_kept_for_a_request_that_has_ended(reader):
    image = reader.read(image_part(flag((7, 7))))
    assert reader._unused
    del image
    wait_until(lambda: gc.collect() >= 0 and not reader._unused, "they are freed")


def test_a_crowd_has_only_one_image_in_use_at_a_time(reader):
    in_use = threading.Semaphore()

    def use(pixels):
        assert in_use.acquire(blocking=False)
        time.sleep(0.002)
        in_use.release()
        return pixels.width

    def request(width):
        return reader.read(image_part(flag((width, 9)))).apply(use)

    with ThreadPoolExecutor(16) as crowd:
        assert list(crowd.map(request, range(2, 34))) == list(range(2, 34))


def test_a_large_picture_arrives_whole():
    large = NOISE.resize((1500, 1499), Image.Resampling.NEAREST)
    image = ImageReader(LoadOptions()).read(image_part(saved(large, compress_level=0)))
    assert image.apply(Image.Image.tobytes) == large.tobytes()


def test_a_small_file_that_would_take_minutes_is_stopped_and_the_next_is_read():
    file = saved(Image.new("L", (2000, 2000)), "JPEG", progressive=True)
    last_scan = file[file.rindex(b"\xff\xda") : -2]
    reader = ImageReader(LoadOptions(max_image_seconds=0.5))
    with pytest.raises(ImageError, match="MAX_IMAGE_SECONDS"):
        reader.read(image_part(file[:-2] + last_scan * 50_000 + file[-2:]))
    assert_shows(reader.read(image_part(PNG)), FLAG)


def test_the_decoder_is_replaced_if_it_is_killed_and_ends_with_its_reader():
    def decoders():
        return [child for child in psutil.Process().children() if child not in others]

    others = psutil.Process().children()
    reader = ImageReader(LoadOptions())
    reader.read(image_part(NOISE))
    (first,) = decoders()
    first.kill()
    first.wait()
    assert_shows(reader.read(image_part(PNG)), FLAG)
    assert len(decoders()) == 1
    del reader
    wait_until(lambda: gc.collect() >= 0 and not decoders(), "the decoder has ended")
