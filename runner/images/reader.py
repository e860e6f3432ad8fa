"""Check requests' images on a few threads, and remember the verdicts, since clients resend their history."""

import hashlib
import threading
from collections import OrderedDict
from collections.abc import Callable, Mapping
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from typing import Any, TypeVar

from PIL import Image

from runner.images.decoder import Decoder
from runner.images.errors import ImageError
from runner.images.pixels import check_size, upright_rgb
from runner.images.sources import Base64, source_of
from runner.options import LoadOptions

Result = TypeVar("Result")
Size = tuple[int, int]  # width, height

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


class ImageReader:
    """Thread-safe. Requests take turns at its threads, an image at a time."""

    def __init__(self, options: LoadOptions, threads: int = 1) -> None:
        self.max_images = options.max_images
        self._max_pixels = options.max_image_pixels
        self._threads = ThreadPoolExecutor(threads, "images")
        self._idle_decoders = [Decoder(self._max_pixels, options.max_image_seconds) for _ in range(threads)]
        self._lock = threading.Lock()
        self._verdicts: OrderedDict[bytes, Size | str] = OrderedDict()  # by digest: a size, or a fault
        self._unused: dict[bytes, Image.Image] = {}  # decoded for the check, and kept for the first `apply`

    def read(self, part: Mapping[str, Any]) -> InputImage:
        """The image in a content part. Blocks, and raises `ImageError`."""
        source = source_of(part)
        if isinstance(source, Base64):
            return self._read_file(source)
        return self._threads.submit(self._read_pillow_image, source).result()

    def _read_file(self, file: Base64) -> InputImage:
        digest = file.digest()
        verdict = self._recall(digest)
        if verdict is None:
            verdict = self._threads.submit(self._check, file, digest).result()
        if isinstance(verdict, str):
            raise ImageError(verdict)
        return InputImage(digest, verdict, lambda: self._pixels(file, digest), self._threads)

    def _read_pillow_image(self, given: Image.Image) -> InputImage:
        check_size(given, self._max_pixels)
        try:
            pixels = upright_rgb(given.copy(), self._max_pixels)  # The caller may go on drawing.
        except (OSError, ValueError) as error:
            raise ImageError(f"cannot be read: {error}") from None
        digest = hashlib.sha256(f"{pixels.size}".encode())  # No base64 begins with a bracket.
        digest.update(pixels.tobytes())
        return InputImage(digest.digest(), pixels.size, lambda: pixels, self._threads)

    def _recall(self, digest: bytes) -> Size | str | None:
        with self._lock:
            if digest in self._verdicts:
                self._verdicts.move_to_end(digest)
            return self._verdicts.get(digest)

    def _check(self, file: Base64, digest: bytes) -> Size | str:
        """Only decoding a file to its end shows that it is whole."""
        verdict = self._recall(digest)  # Another request may have brought it while this one waited.
        if verdict is not None:
            return verdict
        try:
            pixels = self._decode(file)
        except ImageError as error:
            verdict = str(error)
        else:
            verdict = pixels.size
            self._keep_unused(digest, pixels)
        with self._lock:
            self._verdicts[digest] = verdict
            if len(self._verdicts) > _MAX_VERDICTS:
                self._verdicts.popitem(last=False)
        return verdict

    def _keep_unused(self, digest: bytes, pixels: Image.Image) -> None:
        with self._lock:
            held = sum(image.width * image.height for image in self._unused.values())
            while self._unused and held + pixels.width * pixels.height > _MAX_UNUSED_PIXELS:
                oldest = self._unused.pop(next(iter(self._unused)))
                held -= oldest.width * oldest.height
            self._unused[digest] = pixels

    def _pixels(self, file: Base64, digest: bytes) -> Image.Image:
        with self._lock:
            pixels = self._unused.pop(digest, None)
        return self._decode(file) if pixels is None else pixels

    def _decode(self, file: Base64) -> Image.Image:
        decoder = self._idle_decoders.pop()  # There is one for each thread.
        try:
            return decoder.decode(file)
        finally:
            self._idle_decoders.append(decoder)
