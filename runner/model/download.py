"""Find a model's folder, and turn to the hub only when no cache holds all of it."""

import logging
import os
from pathlib import Path
from typing import Any

from huggingface_hub import HfApi, constants, snapshot_download
from huggingface_hub.errors import (
    GatedRepoError,
    HFValidationError,
    RepositoryNotFoundError,
    RevisionNotFoundError,
)
from huggingface_hub.utils import tqdm, validate_repo_id  # type: ignore[attr-defined]

from runner.errors import ModelLoadError
from runner.model.checkpoint import missing_files, needed_files, summary

logger = logging.getLogger(__name__)

_HUB_TIMEOUT_SECONDS = 15


class _NoProgress(tqdm):
    def __init__(self, *args: Any, **kwargs: Any) -> None:
        super().__init__(*args, **{**kwargs, "disable": True})  # type: ignore[no-untyped-call]


def download_model(
    model: str | Path,
    *,
    model_dir: str | Path | None = None,
    revision: str | None = None,
    trust_remote_code: bool = False,
    progress: bool = True,
) -> Path:
    """Fetch what serving `model` needs into `model_dir`, or else the default cache; return its folder.

    Files that are already there are kept, so this also completes an interrupted download.
    """
    if folder := _own_folder(model):
        return folder
    cache = Path(model_dir or constants.HF_HUB_CACHE).expanduser()
    try:
        files = HfApi().model_info(str(model), revision=revision, timeout=_HUB_TIMEOUT_SECONDS).siblings
        needed = needed_files([file.rfilename for file in files or ()], with_code=trust_remote_code)
        snapshot = snapshot_download(
            str(model),
            revision=revision,
            cache_dir=cache,
            allow_patterns=needed,
            tqdm_class=None if progress else _NoProgress,
        )
    except Exception as error:
        cached = _snapshot(str(model), cache, revision)
        if cached and not missing_files(cached):
            logger.info("Using the cached %s: the hub did not serve it (%s)", model, summary(error))
            return cached
        raise ModelLoadError(_explain(error, str(model), cache, revision)) from error
    if missing := missing_files(Path(snapshot)):
        raise ModelLoadError(
            f"{model} has no {', '.join(missing)}; choose a repository in transformers' format "
            "(not GGUF, ONNX or an adapter)"
        )
    return Path(snapshot)


def find_local(model: str | Path, model_dir: str | Path | None, revision: str | None) -> Path | None:
    """The folder that holds all of `model`: itself, or one in `model_dir`, or in the default cache."""
    if folder := _own_folder(model):
        return folder
    candidates = [_snapshot(str(model), Path(constants.HF_HUB_CACHE), revision)]
    if model_dir:
        root = Path(model_dir).expanduser()
        cached = [_snapshot(str(model), cache, revision) for cache in (root, root / "hub")]
        candidates = [*cached, None if revision else root / model, *candidates]
    return next((folder for folder in candidates if folder and not missing_files(folder)), None)


def resolve_model(
    model: str | Path, *, model_dir: str | Path | None, revision: str | None, trust_remote_code: bool
) -> Path:
    """The model's folder, downloaded first if need be."""
    if folder := find_local(model, model_dir, revision):
        return folder
    if model_dir and not _writable(Path(model_dir).expanduser()):
        logger.info("%s is read-only and lacks %s; using the default cache", model_dir, model)
        model_dir = None
    logger.info("Downloading %s to %s", model, model_dir or constants.HF_HUB_CACHE)
    return download_model(
        model, model_dir=model_dir, revision=revision, trust_remote_code=trust_remote_code, progress=False
    )


def _own_folder(model: str | Path) -> Path | None:
    """`model` as a folder, or None if it is a hub id."""
    folder = Path(model).expanduser()
    if str(model) and folder.is_dir():
        if missing := missing_files(folder):
            raise ModelLoadError(f"{folder} lacks {', '.join(missing)}; copy or download the model again")
        return folder
    try:
        validate_repo_id(str(model))
    except HFValidationError:
        raise ModelLoadError(
            f"{str(model)!r} is neither a folder nor a hub id such as HuggingFaceTB/SmolLM2-360M-Instruct"
        ) from None
    return None


def _snapshot(model: str, cache: Path, revision: str | None) -> Path | None:
    """A cache's folder for the model, whole or not. Reads only."""
    repository = cache / f"models--{model.replace('/', '--')}"
    commit = revision or "main"
    try:
        if (reference := repository / "refs" / commit).is_file():
            commit = reference.read_text().strip()
        folder = repository / "snapshots" / commit
        return folder if folder.is_dir() else None
    except PermissionError:
        logger.warning("This user may not read %s", repository)
        return None


def _writable(folder: Path) -> bool:
    nearest = next(path for path in (folder, *folder.absolute().parents) if path.exists())
    return os.access(nearest, os.W_OK)


def _explain(error: Exception, model: str, cache: Path, revision: str | None) -> str:
    if isinstance(error, GatedRepoError):
        return f"{model} is gated; accept its terms on its hub page and set HF_TOKEN to that account's token"
    if isinstance(error, RevisionNotFoundError):
        return f"{model} has no revision {revision!r}; name a branch, tag or commit that it has"
    if isinstance(error, RepositoryNotFoundError):
        return f"{model} is not a folder or a model on the hub; check the name, or set HF_TOKEN if private"
    if isinstance(error, OSError) and error.errno:
        return f"cannot write {model} to {cache} ({error.strerror}); free some room or change MODEL_DIR"
    partial = _snapshot(model, cache, revision)
    state = f"is only partly in {cache} (no {', '.join(missing_files(partial))})" if partial else None
    return (
        f"{model} {state or f'is not in {cache}'} and the hub cannot be reached ({summary(error)}); "
        f"run `llm-runner download {model}` where it can"
    )
