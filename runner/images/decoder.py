"""Decode files in a child process, which can be stopped and can crash. A small JPEG can take hours."""

import json
import os
import signal
import subprocess
import sys
import weakref
from contextlib import suppress

from PIL import Image

from runner.errors import OverloadedError
from runner.images import child
from runner.images.errors import ImageError
from runner.images.sources import Base64

_PIPE_BYTES = 2**20  # Each read or write takes the GIL from the engine, so they should be few.
# How a process dies of its own work. Any other signal was sent, and says nothing about the image.
_CRASHES = ("SIGSEGV", "SIGABRT", "SIGBUS", "SIGILL", "SIGFPE")


class ImageDecoder:
    """For one thread at a time. Its child starts with the first file, and again after it has died."""

    def __init__(self, max_pixels: int, max_seconds: float) -> None:
        self._max_pixels = max_pixels
        self._max_seconds = max_seconds
        self._process: subprocess.Popen[bytes] | None = None

    def decode(self, file: Base64) -> Image.Image:
        """Upright RGB pixels. Raises `ImageError` for the file's faults, and `OverloadedError` for others."""
        if self._process is None or self._process.poll() is not None:
            self._process = self._start()
        try:
            return _exchange(self._process, file)
        except ImageError:
            raise
        except (OSError, ValueError, MemoryError):  # The pipe broke, or the answer stopped short.
            _end(self._process)
            raise self._cause_of_death(self._process.returncode) from None

    def _start(self) -> subprocess.Popen[bytes]:
        try:
            process = subprocess.Popen(
                [sys.executable, "-P", "-m", child.__name__, str(self._max_pixels), str(self._max_seconds)],
                env=os.environ | {"PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path))},
                stdin=subprocess.PIPE,
                stdout=subprocess.PIPE,
                stderr=subprocess.DEVNULL,  # Pillow warns of each flaw in a file.
                start_new_session=True,  # Ctrl-C is for the parent, which may still be draining.
            )
        except OSError as error:
            raise OverloadedError(f"the image decoder could not be started: {error.strerror}") from None
        weakref.finalize(self, _end, process)
        _widen_pipes(process)
        return process

    def _cause_of_death(self, status: int) -> Exception:
        cause = next((each.name for each in signal.Signals if each == -status), None)
        if cause == "SIGPROF":
            return ImageError(f"takes over MAX_IMAGE_SECONDS ({self._max_seconds:g}) to decode; save it anew")
        if cause in _CRASHES:
            return ImageError("is damaged or cut short")
        return OverloadedError("the image decoder was interrupted; send the request again")


def _exchange(process: subprocess.Popen[bytes], file: Base64) -> Image.Image:
    assert process.stdin is not None
    assert process.stdout is not None
    process.stdin.write(b"%d\n" % file.length)
    process.stdin.writelines(file.slices())
    process.stdin.flush()
    answer = json.loads(process.stdout.readline())
    if "error" in answer:
        raise ImageError(answer["error"])
    width, height = answer["size"]
    pixels = Image.new("RGB", (width, height), color=None)
    for left, top, right, bottom in child.strips(pixels.size):
        data = process.stdout.read(3 * width * (bottom - top))
        pixels.paste(Image.frombytes("RGB", (width, bottom - top), data), (left, top, right, bottom))
    return pixels


def _widen_pipes(process: subprocess.Popen[bytes]) -> None:
    """Unlike with `Popen(pipesize=)`, a system that refuses only makes it slower."""
    if sys.platform != "linux":
        return
    import fcntl

    for pipe in filter(None, (process.stdin, process.stdout)):
        with suppress(OSError):
            fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, _PIPE_BYTES)


def _end(process: subprocess.Popen[bytes]) -> None:
    with suppress(OSError), process:  # closes its pipes, and waits for it
        process.kill()
