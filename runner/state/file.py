"""The saved-state format. docs/state.md describes it."""

import hashlib
import json
from collections.abc import Collection
from dataclasses import asdict
from typing import Any

import safetensors.torch
import torch
from torch import Tensor

from runner.engine.inputs import LoadedAdapter, with_adapter
from runner.errors import StateError
from runner.params import SamplingParams
from runner.request import Recipe
from runner.sampling.grammar import GrammarSource
from runner.state.snapshot import Snapshot
from runner.text.learning.known import saved_reply_format

FORMAT = "llm-runner-state"
VERSION = "3"
_READABLE = ("1", "2", VERSION)


def encode(snapshot: Snapshot, cache: dict[str, Tensor], fingerprint: dict[str, str]) -> bytes:
    tensors = {name: tensor.contiguous() for name, tensor in cache.items()}
    tensors["tokens"] = torch.tensor(snapshot.tokens, dtype=torch.int32)
    reply = None if snapshot.recipe is None else asdict(snapshot.recipe) | {"mus": snapshot.mus}
    if snapshot.adapter is not None:
        fingerprint = fingerprint | {"adapter": snapshot.adapter.digest.hex()}
    metadata = {
        "format": FORMAT,
        "version": VERSION,
        "fingerprint": json.dumps(fingerprint),
        "state": json.dumps({"cache_salt": snapshot.cache_salt, "reply": reply}),
    }
    return safetensors.torch.save(tensors, metadata | {"checksum": _checksum(metadata, tensors)})


def decode(
    data: bytes, fingerprint: dict[str, str], adapters: Collection[LoadedAdapter | None] = (None,)
) -> tuple[Snapshot, dict[str, Tensor]]:
    """Return the snapshot, with its own among `adapters`, and its cache. Raises `StateError`."""
    metadata = _metadata(data)
    try:
        tensors = safetensors.torch.load(data)
    except Exception as error:  # safetensors raises its own kind, and torch's for shapes that do not fit
        raise StateError("the saved state is truncated or damaged") from error
    if metadata.pop("checksum", None) != _checksum(metadata, tensors):
        raise StateError("the saved state has been altered: its checksum does not match")
    try:
        saved = json.loads(metadata["fingerprint"])
        differences = [part for part in fingerprint if saved[part] != fingerprint[part]]
        snapshot = _snapshot(tensors.pop("tokens"), json.loads(metadata["state"]))
    except (AttributeError, KeyError, RecursionError, TypeError, ValueError) as error:
        raise StateError("the saved state is damaged: its description cannot be read") from error
    matching = [adapter for adapter in adapters if saved.get("adapter") == (adapter and adapter.digest.hex())]
    if matching:
        snapshot.inputs = with_adapter(None, matching[0])
    else:
        differences.append("adapter")
    if differences == ["precision"] and saved["precision"] == "float16":
        return snapshot, {}  # Some models no longer run in float16. The tokens make the cache again.
    if differences:
        raise StateError(f"the saved state belongs to another model: different {' and '.join(differences)}")
    return snapshot, tensors


def _metadata(data: bytes) -> dict[str, str]:
    # safetensors gives the metadata only of a file on disk. It is JSON, after eight bytes of length.
    end = 8 + int.from_bytes(data[:8], "little")
    try:
        metadata = dict(json.loads(data[8:end])["__metadata__"])
    except (KeyError, RecursionError, TypeError, ValueError) as error:
        raise StateError("this is not a saved state, or it is truncated or damaged") from error
    if metadata.get("format") != FORMAT:
        raise StateError("this is not a saved state")
    version = metadata.get("version")
    if version not in _READABLE:
        raise StateError(f"the saved state has format version {version!r:.20}; this release reads 1 to 3")
    return metadata


def _checksum(metadata: dict[str, str], tensors: dict[str, Tensor]) -> str:
    names = sorted(tensors)
    layout = [(name, str(tensors[name].dtype).removeprefix("torch."), tensors[name].shape) for name in names]
    digest = hashlib.sha256(json.dumps([metadata, layout], sort_keys=True).encode())
    for name in names:
        if tensors[name].numel():
            digest.update(tensors[name].reshape(-1).view(torch.uint8).numpy().data)
    return digest.hexdigest()


def _snapshot(tokens: Tensor, state: dict[str, Any]) -> Snapshot:
    if tokens.dtype != torch.int32 or tokens.dim() != 1 or not isinstance(state["cache_salt"], str | None):
        raise TypeError("tokens or cache_salt")
    snapshot = Snapshot(tokens.tolist(), state["cache_salt"])
    reply = state["reply"]
    if reply is not None:
        snapshot.mus = [None if mu is None else float(mu) for mu in reply["mus"]]
        snapshot.recipe = _recipe(reply)
        if snapshot.recipe.start < 1 or snapshot.recipe.start + len(snapshot.mus) != len(snapshot.tokens):
            raise ValueError("the reply does not end where the tokens do")
    return snapshot


def _recipe(reply: dict[str, Any]) -> Recipe:
    params, source = reply["params"], reply["grammar_source"]
    bias = {int(token): amount for token, amount in params["logit_bias"].items()}
    return Recipe(
        params=SamplingParams(**params | {"logit_bias": bias}),
        start=int(reply["start"]),
        continues=bool(reply["continues"]),
        reply_format=saved_reply_format(reply["reply_format"]),
        grammar_source=None if source is None else GrammarSource(**source),
        seed=int(reply["seed"]),
        index=int(reply["index"]),
    )
