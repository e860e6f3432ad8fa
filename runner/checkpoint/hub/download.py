"""Finds a model's files, and turns to the hub only when no cache holds all of them."""

import logging
import os
import tempfile
from collections.abc import Callable, Mapping
from contextlib import suppress
from pathlib import Path

from huggingface_hub import constants, snapshot_download
from huggingface_hub.errors import HFValidationError
from huggingface_hub.utils import validate_repo_id  # type: ignore[attr-defined]

from runner.checkpoint.hub.repository import HubError, Repository
from runner.checkpoint.storage.files import (
    ADAPTER_CONFIG,
    GGUF_COMPANIONS,
    MODELOPT_CONFIG,
    POOLING_FILES,
    USUAL_GGUF,
    WEIGHTS,
    adapter_base,
    choose_gguf,
    gguf_parts,
    indexed_tensors,
    is_gguf,
    is_usual_gguf,
    large_files,
    may_need_modelopt_config,
    missing_files,
    model_in,
    read_json,
    small_files,
)
from runner.errors import ModelLoadError, summary
from runner.options import LoadOptions

logger = logging.getLogger(__name__)

Finder = Callable[[str | Path, LoadOptions], Path]  # gives a name's folder or GGUF file

# A model starts without these, and then ends its replies, formats its chats or answers wrongly.
_OPTIONAL = ["generation_config.json", "tokenizer_config.json", "chat_template.*", ADAPTER_CONFIG]
_OPTIONAL += [name for name in POOLING_FILES if not name.endswith(WEIGHTS)]


def download_model(
    model: str | Path,
    *,
    model_dir: str | Path | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: bool = True,
    lora_modules: Mapping[str, str | Path] | None = None,
) -> Path:
    """Fetch what serving `model` needs into `model_dir`, or else the default cache.

    Return its folder, or its GGUF file. An adapter's base model is fetched too, and so are `lora_modules`.
    Files that are already there are kept, so this also completes an interrupted download.
    """
    path = _update(model, model_dir, revision, trust_remote_code, progress)
    base = adapter_base(path)
    if base:
        base_name, base_revision = base
        _update(base_name, model_dir, base_revision, trust_remote_code, progress)
    for adapter in (lora_modules or {}).values():
        _update(adapter, model_dir, None, False, progress)
    return path


def find_local(model: str | Path, options: LoadOptions) -> Path | None:
    """All of `model`: where it says, or in `model_dir`, or in the default cache."""
    if path := _own_path(model):
        return path
    caches = [Path(constants.HF_HUB_CACHE)]
    if options.model_dir:
        model_dir = Path(options.model_dir).expanduser()
        caches = [model_dir, model_dir / "hub", *caches]
        path = None if options.revision else _whole_copy(model_dir / model)
        if path:
            return path
    name, tag = _hub_id(model)
    for cache in caches:
        path = _whole_snapshot(Repository(name, options.revision, cache), tag, options.trust_remote_code)
        if path:
            return path
    return None


def resolve_model(model: str | Path, options: LoadOptions) -> Path:
    """The model's folder or GGUF file, downloaded first if need be."""
    if path := find_local(model, options):
        return path
    model_dir = options.model_dir
    if model_dir and not _writable(Path(model_dir).expanduser()):
        logger.info("%s is read-only and lacks %s; using the default cache", model_dir, model)
        model_dir = None
    logger.info("Downloading %s to %s", model, model_dir or constants.HF_HUB_CACHE)
    return _update(model, model_dir, options.revision, options.trust_remote_code, progress=False)


def preview_model(model: str | Path, options: LoadOptions, scratch: Path) -> Path:
    """As `resolve_model`, but a model that is not here comes to `scratch`, with only its weights' headers."""
    if path := find_local(model, options):
        return path
    name, tag = _hub_id(model)
    repository = Repository(name, options.revision, scratch)
    listing = repository.listing()
    if gguf := choose_gguf(listing, tag, name):
        repository.download_headers(gguf_parts(gguf), scratch)
        return scratch / gguf
    folder = repository.download(small_files(listing, with_code=options.trust_remote_code))
    repository.download_headers(large_files(listing, folder), folder)
    return _complete(folder, name)


def _update(
    model: str | Path, model_dir: str | Path | None, revision: str | None, with_code: bool, progress: bool
) -> Path:
    """Download what the cache lacks of the model's newest files. Offline, a whole cached copy does."""
    if path := _own_path(model):
        return path
    name, tag = _hub_id(model)
    repository = Repository(name, revision, Path(model_dir or constants.HF_HUB_CACHE).expanduser())
    try:
        return _complete(_fetch(repository, tag, with_code, progress), name)
    except HubError as error:
        path = _whole_snapshot(repository, tag, with_code)
        if not path:
            raise
        logger.info("Using the cached %s, which the hub did not serve (%s)", model, summary(error))
        return path


def _fetch(repository: Repository, tag: str | None, with_code: bool, progress: bool) -> Path:
    """What cannot be read is refused before its weights are fetched. Only that check imports torch."""
    listing = repository.listing()
    if gguf := choose_gguf(listing, tag, repository.name):
        from runner.checkpoint.formats.gguf.file import GgufModel

        with tempfile.TemporaryDirectory() as scratch:
            repository.download_headers(gguf_parts(gguf), Path(scratch))
            GgufModel([Path(scratch, part) for part in gguf_parts(gguf)])
        return repository.download(gguf_parts(gguf), progress=progress) / gguf
    folder = repository.download(small_files(listing, with_code=with_code))
    if "quantization_config" in str(read_json(folder / "config.json")) or MODELOPT_CONFIG in listing:
        from runner.checkpoint.formats.schemes import find_scheme

        find_scheme(folder, indexed_tensors(folder))
    return repository.download(large_files(listing, folder), progress=progress)


def _complete(path: Path, name: str) -> Path:
    if missing := missing_files(path):
        raise ModelLoadError(
            f"{name} has no {', '.join(missing)}; choose a repository in transformers' format or GGUF"
        )
    return path


def _own_path(model: str | Path) -> Path | None:
    """`model` as a folder or a file, if it is one."""
    path = _on_disk(Path(model).expanduser()) if str(model) else None
    missing = missing_files(path) if path else []
    if missing:
        raise ModelLoadError(f"{model} lacks {', '.join(missing)}; copy or download the model again")
    return path


def _whole_copy(path: Path) -> Path | None:
    """The model at `path`, if all of it is there and may be read."""
    with suppress(PermissionError):
        found = _on_disk(path)
        if found and not missing_files(found):
            return found
    return None


def _on_disk(path: Path) -> Path | None:
    """`path` is a folder, a folder and the tag of a GGUF file in it, or a GGUF file."""
    folder, _, tag = str(path).rpartition(":")
    if os.path.isdir(path):  # noqa: PTH112 (never raises)
        return model_in(path, None)
    if folder and os.path.isdir(folder):  # noqa: PTH112
        return model_in(Path(folder), tag)
    return path if is_gguf(path) and os.path.isfile(path) else None  # noqa: PTH113


def _hub_id(model: str | Path) -> tuple[str, str | None]:
    """The repository, and what follows its colon."""
    name, _, tag = str(model).partition(":")
    try:
        validate_repo_id(name)
    except HFValidationError:
        raise ModelLoadError(
            f"{str(model)!r} is neither a folder nor a hub id such as HuggingFaceTB/SmolLM2-360M-Instruct, "
            "and no GGUF file has that name"
        ) from None
    return name, tag or None


def _whole_snapshot(repository: Repository, tag: str | None, with_code: bool) -> Path | None:
    """Only reads. Where the cache kept the repository's listing, optional files on it must be there too."""

    def snapshot(patterns: list[str], ignored: list[str] | None = None) -> Path:
        """Raises OSError unless the cache has each file of the listing that the patterns select."""
        folder = snapshot_download(
            repository.name,
            revision=repository.revision,
            cache_dir=repository.cache,
            allow_patterns=patterns,
            ignore_patterns=ignored,
            local_files_only=True,
        )
        return Path(folder)

    try:
        path = model_in(snapshot([]), tag)
        if path.is_dir():
            snapshot([*_OPTIONAL, "*.py"] if with_code else _OPTIONAL)
            if may_need_modelopt_config(path, indexed_tensors(path)):
                snapshot([MODELOPT_CONFIG])
        elif not tag:  # A file that was once asked for by its tag is not the repository's default.
            snapshot([f"{name}*" for name in WEIGHTS])
            if not is_usual_gguf(path.name):
                snapshot([f"*{USUAL_GGUF}.gguf"], ignored=GGUF_COMPANIONS)
        return None if missing_files(path) else path
    except PermissionError:
        logger.warning("This user may not read %s in %s", repository.name, repository.cache)
    except (OSError, ModelLoadError):
        logger.debug("%s does not hold all of %s", repository.cache, repository.name)
    return None


def _writable(folder: Path) -> bool:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return os.access(nearest, os.W_OK)
