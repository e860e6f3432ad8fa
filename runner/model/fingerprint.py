"""Names the model that a saved state belongs to."""

import hashlib
import json
from collections.abc import Mapping
from typing import Any

from runner.checkpoint.storage.held import HeldFile
from runner.model.interface import ServedModel

# These change when a model is copied or saved again, and say nothing about what it computes.
_INCIDENTAL = ("_name_or_path", "transformers_version")


def fingerprint(model: ServedModel, hf_overrides: Mapping[str, Any] | None) -> dict[str, str]:
    """The parts are kept apart, so that a refusal can say which of them differs."""
    files = sorted(model.weight_files, key=lambda file: file.path.name)
    digests = [_file_digest(file) for file in files]
    if hf_overrides:  # They count as config.json does.
        digests.append(_digest(dict(hf_overrides)))
    return {
        "weights": _digest(digests),
        "tokenizer": _digest(model.tokenizer.get_vocab()),
        "precision": model.info.dtype,
        "quantization": model.info.quantization,
    }


def _file_digest(file: HeldFile) -> str:
    if file.path.name == "config.json":
        config = json.loads(file.read())
        return _digest({name: value for name, value in config.items() if name not in _INCIDENTAL})
    return file.sha256()


def _digest(value: object) -> str:
    return hashlib.sha256(json.dumps(value, sort_keys=True).encode()).hexdigest()
