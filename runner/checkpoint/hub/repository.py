"""A repository on the hub: its listing, its files, and the headers of files that are too large to fetch."""

import glob
import io
from collections.abc import Generator, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any, BinaryIO

from huggingface_hub import HfApi, get_hf_file_metadata, get_session, hf_hub_url, snapshot_download
from huggingface_hub.errors import GatedRepoError, RepositoryNotFoundError, RevisionNotFoundError
from huggingface_hub.utils import build_hf_headers, hf_raise_for_status, tqdm  # type: ignore[attr-defined]

from runner.checkpoint.formats.gguf.header import read_header
from runner.checkpoint.storage.files import is_gguf
from runner.errors import ModelLoadError, summary

_TIMEOUT_SECONDS = 15
_FIRST_RANGE = 2**14
_MOST_HEADER_BYTES = 10**8  # safetensors' own limit


class _NoProgress(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})  # type: ignore[no-untyped-call]


@dataclass(frozen=True)
class Repository:
    """Each method raises ModelLoadError with one line of advice."""

    name: str
    revision: str | None
    cache: Path

    def listing(self) -> list[str]:
        with self._explained():
            files = HfApi().model_info(self.name, revision=self.revision, timeout=_TIMEOUT_SECONDS).siblings
        return [file.rfilename for file in files or ()]

    def download(self, files: list[str], *, progress: bool = False) -> Path:
        """Return the folder in the cache that holds them."""
        with self._explained():
            snapshot = snapshot_download(
                self.name,
                revision=self.revision,
                cache_dir=self.cache,
                allow_patterns=[glob.escape(name) for name in files],
                tqdm_class=None if progress else _NoProgress,
            )
        return Path(snapshot)

    def download_headers(self, files: list[str], folder: Path) -> None:
        """Write each file with its header, and a hole that takes no room in place of its tensors.

        Whatever opens a whole model can then open these. A pickle has no header, and is left empty.
        """
        with self._explained(), ThreadPoolExecutor(8) as pool:
            list(pool.map(lambda name: self._download_header(name, folder / name), files))

    def _download_header(self, name: str, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        with path.open("wb") as file:
            if not is_gguf(name) and path.suffix != ".safetensors":
                return
            url = hf_hub_url(self.name, name, revision=self.revision)
            size = get_hf_file_metadata(url, timeout=_TIMEOUT_SECONDS).size or 0
            with closing(_ranges(url, size)) as chunks:
                remote = io.BufferedReader(_Copying(chunks, file))  # Reading it writes the file.
                try:
                    if is_gguf(name):
                        read_header(remote.read)
                    else:
                        header_bytes = int.from_bytes(remote.read(8), "little")
                        remote.read(min(header_bytes, _MOST_HEADER_BYTES))
                except ValueError as error:
                    raise ModelLoadError(
                        f"{name} in {self.name} is damaged ({error}); choose another copy"
                    ) from error
            file.truncate(size)

    @contextmanager
    def _explained(self) -> Iterator[None]:
        try:
            yield
        except ModelLoadError:
            raise
        except Exception as error:
            raise HubError(self._explain(error)) from error

    def _explain(self, error: Exception) -> str:
        model, cache = self.name, self.cache
        if isinstance(error, GatedRepoError):
            return (
                f"{model} is gated; accept its terms on its hub page and set HF_TOKEN to that account's token"
            )
        if isinstance(error, RevisionNotFoundError):
            return f"{model} has no revision {self.revision!r}; name a branch, tag or commit that it has"
        if isinstance(error, RepositoryNotFoundError):
            return (
                f"{model} is not a folder or a model on the hub; check the name, or set HF_TOKEN if private"
            )
        if isinstance(error, OSError) and error.errno:
            return f"cannot write {model} to {cache} ({error.strerror}); free some room or change MODEL_DIR"
        is_begun = (cache / f"models--{model.replace('/', '--')}").exists()
        return (
            f"{model} is {'only partly' if is_begun else 'not'} in {cache}, and the hub cannot be reached "
            f"({summary(error)}); run `llm-runner download {model}` where it can"
        )


class HubError(ModelLoadError):
    """The hub did not serve what was asked, so a cached copy may still do."""


def _ranges(url: str, size: int) -> Generator[bytes, None, None]:
    """The file's bytes, in growing ranges. A mirror that ignores ranges is read as far as needed."""
    start, count = 0, _FIRST_RANGE
    while start < size:
        headers = build_hf_headers() | {
            "Range": f"bytes={start}-{start + count - 1}",
            "Accept-Encoding": "identity",
        }
        with get_session().stream(
            "GET", url, headers=headers, follow_redirects=True, timeout=_TIMEOUT_SECONDS
        ) as reply:
            hf_raise_for_status(reply)
            yield from reply.iter_bytes()
            if reply.status_code != 206:
                return
        start += count
        count *= 4


class _Copying(io.RawIOBase):
    """Reads `chunks` as a file, and writes each to `copy` as it arrives."""

    def __init__(self, chunks: Iterator[bytes], copy: BinaryIO) -> None:
        self._chunks = chunks
        self._copy = copy
        self._unread = io.BytesIO()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        if count := self._unread.readinto(buffer):
            return count
        chunk = next(self._chunks, b"")
        self._copy.write(chunk)
        self._unread = io.BytesIO(chunk)
        return self._unread.readinto(buffer)
