"""Keeps a model's file open, so that it can be hashed long after it was loaded."""

import hashlib
import os
import re
import weakref
from collections.abc import Iterator
from pathlib import Path

from runner.errors import StateError

_CHUNK_BYTES = 2**22
_SAMPLES, _SAMPLE_BYTES = 16, 1024


class HeldFile:
    """The file that was at `path` when this was made, whatever has been renamed or deleted since.

    Hashing at start would double the time to load, for the sake of states that most workers never save.
    """

    def __init__(self, path: Path) -> None:
        self.path = path
        blob = path.resolve()
        self._descriptor = os.open(blob, os.O_RDONLY)
        weakref.finalize(self, os.close, self._descriptor)
        self._stamp = self._take_stamp()
        # The hub's cache names a large file by its SHA-256.
        is_blob = blob.parent.name == "blobs" and re.fullmatch("[0-9a-f]{64}", blob.name)
        self._known_digest = blob.name if is_blob else None

    def is_in_place(self) -> bool:
        """Whether opening `path` now gives the same bytes."""
        same = self.path.exists() and os.path.samestat(self.path.stat(), os.fstat(self._descriptor))
        return same and self._take_stamp() == self._stamp

    def sample(self) -> str:
        """A quick digest, by which two machines can tell that their copies differ."""
        size, _, samples = self._stamp
        return f"{size} {hashlib.sha256(b''.join(samples)).hexdigest()}"

    def read(self) -> bytes:
        return b"".join(self._chunks())

    def sha256(self) -> str:
        if self._known_digest:
            return self._known_digest
        digest = hashlib.sha256()
        for chunk in self._chunks():
            digest.update(chunk)
        return digest.hexdigest()

    def _chunks(self) -> Iterator[bytes]:
        offset = 0
        while chunk := os.pread(self._descriptor, _CHUNK_BYTES, offset):
            offset += len(chunk)
            yield chunk
        if self._take_stamp() != self._stamp:
            raise StateError(
                f"{self.path.name} was overwritten after the model was loaded, so no state can be matched "
                "with it; load the model again"
            )

    def _take_stamp(self) -> tuple[int, int, list[bytes]]:
        """Samples too, since a copy may bring the old time with it."""
        status = os.fstat(self._descriptor)
        offsets = [status.st_size * index // _SAMPLES for index in range(_SAMPLES)]
        samples = [os.pread(self._descriptor, _SAMPLE_BYTES, offset) for offset in offsets]
        return status.st_size, status.st_mtime_ns, samples
