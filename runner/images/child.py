"""The child process that decodes strangers' files, one after another, until its stdin closes.

For each it reads a line with a length, and that much base64. It writes a line of JSON, `{"error"}` or
`{"size"}`, and after a size the RGB bytes.
"""

import json
import signal
import sys
from collections.abc import Iterator
from typing import IO

from PIL import Image

from runner.images.errors import ImageError
from runner.images.pixels import decode

_STRIP_PIXELS = 2**20
_BASE_MEMORY_BYTES = 2**30
_MEMORY_BYTES_A_PIXEL = 24  # a WebP file is held four times over, at four bytes each


def strips(size: tuple[int, int]) -> Iterator[tuple[int, int, int, int]]:
    """The boxes in which pixels cross the pipe, so that neither side holds them twice."""
    width, height = size
    rows = max(1, _STRIP_PIXELS // width)
    for top in range(0, height, rows):
        yield 0, top, width, min(top + rows, height)


def _answer(text: bytes, max_pixels: int, output: IO[bytes]) -> None:
    try:
        pixels = decode(text, max_pixels)
    except ImageError as error:
        output.write(json.dumps({"error": str(error)}).encode() + b"\n")
        return
    output.write(json.dumps({"size": pixels.size}).encode() + b"\n")
    for box in strips(pixels.size):
        output.write(pixels.crop(box).tobytes())


def _limit_memory(max_pixels: int) -> None:
    if sys.platform != "linux":
        return
    import resource

    resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
    if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
        limit = _BASE_MEMORY_BYTES + _MEMORY_BYTES_A_PIXEL * max_pixels
        resource.setrlimit(resource.RLIMIT_AS, (limit, limit))


def main() -> None:
    max_pixels, max_seconds = int(sys.argv[1]), float(sys.argv[2])
    Image.MAX_IMAGE_PIXELS = max(max_pixels, Image.MAX_IMAGE_PIXELS or 0)  # Ours may be above its own.
    _limit_memory(max_pixels)
    for line in sys.stdin.buffer:
        if sys.platform != "win32":
            # SIGPROF ends the process. It counts processor time, so a busy machine condemns no image.
            signal.setitimer(signal.ITIMER_PROF, max_seconds)
        _answer(sys.stdin.buffer.read(int(line)), max_pixels, sys.stdout.buffer)
        sys.stdout.buffer.flush()


if __name__ == "__main__":
    main()
