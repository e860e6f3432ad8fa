"""The folder of saved slots. Its methods block, and run one at a time."""

from __future__ import annotations

import errno
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path

import runner
from app.http.errors import ApiError
from app.settings import Settings, SettingsError

logger = logging.getLogger(__name__)

_NAME = re.compile(r"\w[\w .@+=,()-]*")
_MAX_NAME_BYTES = 200  # leaves room for the temporary name


@dataclass(frozen=True)
class SlotFolder:
    path: Path
    max_bytes: int

    @classmethod
    def from_settings(cls, settings: Settings) -> SlotFolder | None:
        path = settings.slot_save_path
        if path is None:
            return None
        try:
            path.mkdir(mode=0o700, parents=True, exist_ok=True)  # saved slots hold prompts
        except OSError as error:
            raise SettingsError(f"SLOT_SAVE_PATH={path}: cannot be made a folder: {error.strerror}") from None
        for leftover in path.glob(".saving-*"):  # of a save that was killed; it would count against the quota
            try:
                leftover.unlink(missing_ok=True)
            except OSError as error:
                logger.warning("Could not remove an unfinished save: %s", error)
        return cls(path.resolve(), settings.slot_save_max_bytes)

    def save(self, slot: runner.Slot, name: str) -> tuple[int, int]:
        """Returns the tokens and the bytes saved."""
        with self._explained("save", name):
            target = self._file(name)
            used = sum(file.lstat().st_size for file in self.path.iterdir() if file != target)
            room = max(self.max_bytes - used, 0)
            try:
                return slot.save(target, max_bytes=room)
            except runner.StateError as error:
                space = f"{room:,} of SLOT_SAVE_MAX_BYTES ({self.max_bytes:,}) are left"
                raise runner.StateError(f"{error} ({space})") from None

    def restore(self, slot: runner.Slot, name: str) -> tuple[int, int]:
        with self._explained("restore", name):
            source = self._file(name)
            if not source.exists():
                raise ApiError(400, f"filename: there is no saved slot named {name!r}", field="filename")
            return slot.restore(source)

    def _file(self, name: str) -> Path:
        file = self.path / name
        if not _NAME.fullmatch(name) or len(name.encode()) > _MAX_NAME_BYTES:
            rule = f"start with a letter or digit, name no folder and fit in {_MAX_NAME_BYTES} bytes"
            raise ApiError(400, f"filename must {rule}, not {name!r:.60}", field="filename")
        if file.is_symlink() or (file.exists() and not file.is_file()):
            raise ApiError(400, f"filename: {name!r} is not a plain file", field="filename")
        return file

    @contextmanager
    def _explained(self, action: str, name: str) -> Iterator[None]:
        """Turn failures into replies that do not reveal where the folder is."""
        try:
            yield
        except runner.StateError as error:
            reason = str(error).replace(f"{self.path}{os.sep}", "")
            raise ApiError(400, f"cannot {action} {name!r}: {reason}", field="filename") from None
        except OSError as error:
            logger.error("Could not %s a slot: %s", action, error)
            if error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG):
                message = f"cannot save {name!r}: the disk is full; any earlier file is whole"
                raise ApiError(507, message) from None
            raise ApiError(500, f"cannot {action} {name!r}: {error.strerror or 'disk error'}") from None
