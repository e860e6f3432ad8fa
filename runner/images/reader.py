"""Check requests' images on a few threads, and remember the verdicts, since clients resend their history."""

import hashlib
import threading
import weakref
from collections import OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from functools import partial
from typing import Any, TypeVar

from PIL import Image

from runner.errors import GenerationError
from runner.images.decoder import ImageDecoder
from runner.images.errors import ImageError
from runner.images.pixels import check_size, upright_rgb
from runner.images.sources import Base64, source_of
from runner.options import LoadOptions

Result = TypeVar("Result")
Size = tuple[int, int]  # width, height
Verdict = Size | str  # a sound file's size, or what is wrong with it
Key = tuple[str, bytes]  # a cache salt and a digest

_MAX_VERDICTS = 16_384
_MAX_UNUSED_PIXELS = 2**26  # four bytes each


@dataclass(frozen=True, eq=False)
class InputImage:
    """An image that is known to decode. It holds its file, so its pixels take memory only while in use."""

    digest: bytes
    size: Size  # when upright
    _pixels: Callable[[], Image.Image] = field(repr=False)
    _threads: ThreadPoolExecutor = field(repr=False)

    def apply(self, function: Callable[[Image.Image], Result]) -> Result:
        """Wait for `function(pixels)`, such as an image processor. It must not change or keep the RGB image.

        It runs on the reader's threads, so only a few images are at full size however many requests come.
        """
        return self._threads.submit(lambda: function(self._pixels())).result()


@dataclass(frozen=True)
class Requester:
    """What matters here of the request that an image is in."""

    cache_salt: str | None = None  # Verdicts are not shared across salts, or speed would show who sent what.
    cancelled: threading.Event | None = None


ANYONE = Requester()


class ImageReader:
    """Thread-safe. Requests take turns at its threads, an image at a time."""

    def __init__(self, options: LoadOptions, threads: int = 1) -> None:
        self.max_images = options.max_images
        self._max_pixels = options.max_image_pixels
        self._threads = ThreadPoolExecutor(threads, "images")
        self._idle_decoders = [
            ImageDecoder(self._max_pixels, options.max_image_seconds) for _ in range(threads)
        ]
        self._lock = threading.Lock()
        self._verdicts: OrderedDict[Key, Verdict] = OrderedDict()  # least recently used first
        # Decoded for the check, and kept for the first `apply`. Any thread may pop one, without the lock.
        self._unused: dict[Key, Image.Image] = {}

    def read(self, part: Mapping[str, Any], requester: Requester = ANYONE) -> InputImage:
        """The image in a content part. Blocks, and raises `ImageError`."""
        source = source_of(part)
        if isinstance(source, Base64):
            return self._read_file(source, requester)
        return self._threads.submit(self._read_pillow_image, source).result()

    def _read_file(self, file: Base64, requester: Requester) -> InputImage:
        digest = file.digest()
        key = (requester.cache_salt or "", digest)
        verdict = self._recall(key)
        if verdict is None:
            verdict = self._threads.submit(self._check, file, key, requester).result()
        if isinstance(verdict, str):
            raise ImageError(verdict)
        image = InputImage(digest, verdict, partial(self._pixels, file, key), self._threads)
        weakref.finalize(image, self._unused.pop, key, None)  # if its request ends before the tower runs
        return image

    def _read_pillow_image(self, given: Image.Image) -> InputImage:
        check_size(given, self._max_pixels)
        try:
            pixels = upright_rgb(given.copy(), self._max_pixels)  # The caller may go on drawing.
        except (OSError, ValueError) as error:
            raise ImageError(f"cannot be read: {error}") from None
        digest = hashlib.sha256(f"é{pixels.size}".encode())  # A file's base64 is ASCII, so none is the same.
        digest.update(pixels.tobytes())
        return InputImage(digest.digest(), pixels.size, lambda: pixels, self._threads)

    def _recall(self, key: Key) -> Verdict | None:
        with self._lock:
            if key in self._verdicts:
                self._verdicts.move_to_end(key)
            return self._verdicts.get(key)

    def _check(self, file: Base64, key: Key, requester: Requester) -> Verdict:
        """Only decoding a file to its end shows that it is whole."""
        if requester.cancelled is not None and requester.cancelled.is_set():
            raise GenerationError("the request was cancelled")
        verdict = self._recall(key)  # Another request may have brought it while this one waited.
        if verdict is not None:
            return verdict
        try:
            pixels = self._decode(file)
        except ImageError as error:
            verdict = str(error)
        else:
            verdict = pixels.size
            self._keep_unused(key, pixels)
        with self._lock:
            self._verdicts[key] = verdict
            if len(self._verdicts) > _MAX_VERDICTS:
                self._verdicts.popitem(last=False)
        return verdict

    def _keep_unused(self, key: Key, pixels: Image.Image) -> None:
        """If there is room. Those already here have the earlier turns at the tower."""
        with self._lock:
            held = sum(image.width * image.height for image in self._unused.copy().values())
            if held + pixels.width * pixels.height <= _MAX_UNUSED_PIXELS:
                self._unused[key] = pixels

    def _pixels(self, file: Base64, key: Key) -> Image.Image:
        pixels = self._unused.pop(key, None)
        return self._decode(file) if pixels is None else pixels

    def _decode(self, file: Base64) -> Image.Image:
        decoder = self._idle_decoders.pop()  # There is one for each thread.
        try:
            return decoder.decode(file)
        finally:
            self._idle_decoders.append(decoder)
