"""The output file. It is also the record of what is done, so a killed run resumes from it alone."""

import codecs
import json
import os
import shutil
import sqlite3
import sys
from collections.abc import Iterator
from contextlib import closing, contextmanager
from pathlib import Path
from typing import BinaryIO

from app.batch.rows import ID_PREFIX, Row
from app.client.errors import CommandError
from app.client.records import Body

_LINE_START = f'{{"id": "{ID_PREFIX}'.encode()


class Results:
    """Lines are added as rows end, and put in the input's order at the close of a complete run."""

    def __init__(self, path: Path, file: BinaryIO, index: sqlite3.Connection) -> None:
        self.done = 0
        self.failed = 0
        self._path = path
        self._file = file
        self._index = index
        self._last_row = 0
        self._in_order = True
        self._lacks_newline = False  # at the file's end, as some editors save it
        index.execute("CREATE TABLE results (row INTEGER PRIMARY KEY, id TEXT, offset INTEGER)")
        self._read_earlier()

    def has(self, row: Row) -> bool:
        found = self._index.execute("SELECT id FROM results WHERE row = ?", (row.number,)).fetchone()
        if found and found[0] != row.id:
            raise self._of_another_input(f"row {row.number} ({row.entry.place}) is not the same")
        return found is not None

    def check_count(self, rows: int) -> None:
        if self._last_row > rows:
            raise self._of_another_input(f"it has a row {self._last_row}, and the input ends at {rows}")

    def add(self, result: Body) -> None:
        if self._lacks_newline:
            self._file.write(b"\n")
            self._lacks_newline = False
        offset = self._file.seek(0, os.SEEK_END)
        self._file.write(json.dumps(result).encode() + b"\n")
        self._file.flush()
        self._add_to_index(result, offset)

    def put_in_order(self) -> None:
        if self._in_order:
            return
        target = self._path.resolve()
        scratch = target.with_name(f".{target.name}.sorting")  # the next run overwrites one that a kill left
        with scratch.open("wb") as ordered:
            shutil.copymode(target, scratch)
            for (offset,) in self._index.execute("SELECT offset FROM results ORDER BY row"):
                self._file.seek(offset)
                line = self._file.readline().removeprefix(codecs.BOM_UTF8)
                ordered.write(line.rstrip() + b"\n")
            ordered.flush()
            os.fsync(ordered.fileno())
        if sys.platform == "win32":
            self._file.close()
        scratch.replace(target)

    def _read_earlier(self) -> None:
        offset = self._file.seek(0)
        for number, line in enumerate(self._file, 1):
            try:
                if line.strip():
                    self._add_to_index(json.loads(line), offset)
            except (ValueError, RecursionError, LookupError, TypeError, OverflowError, sqlite3.Error):
                if _is_cut_short(line):
                    self._file.truncate(offset)
                    return
                reason = f"line {number} is not a result of this command, or repeats one"
                raise CommandError(f"{self._path} exists, and {reason}; choose another file") from None
            offset += len(line)
            self._lacks_newline = not line.endswith(b"\n")

    def _add_to_index(self, result: Body, offset: int) -> None:
        self._index.execute("INSERT INTO results VALUES (?, ?, ?)", (result["row"], result["id"], offset))
        self._in_order &= result["row"] > self._last_row
        self._last_row = max(self._last_row, result["row"])
        self.done += 1
        self.failed += result["error"] is not None

    def _of_another_input(self, reason: str) -> CommandError:
        return CommandError(f"{self._path} is of another input: {reason}. Delete it, or choose another file")


def _is_cut_short(line: bytes) -> bool:
    """Whether a kill came in the middle of writing this line."""
    return not line.endswith(b"\n") and _LINE_START.startswith(line[: len(_LINE_START)])


@contextmanager
def open_results(path: Path) -> Iterator[Results]:
    try:
        if path.exists() and not path.is_file():
            raise CommandError(f"{path} must be a plain file, since a run resumes from it")
        path.parent.mkdir(parents=True, exist_ok=True)
        # A database with no name lies in a temporary file, and keeps only a small cache in memory.
        with path.open("a+b") as file, closing(sqlite3.connect("")) as index:
            if sys.platform != "win32":
                import fcntl

                fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
            yield Results(path, file, index)
    except BlockingIOError:
        raise CommandError(f"another batch is writing {path}") from None
    except (OSError, sqlite3.OperationalError) as error:
        raise CommandError(f"cannot write {path}: {getattr(error, 'strerror', error)}") from None
