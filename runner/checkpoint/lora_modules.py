"""Adapters that are served beside their base model: which can be, what they hold, and the room for them."""

import hashlib
import json
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from runner.checkpoint.adapters import Adapter, Update, open_adapter
from runner.checkpoint.hub.download import Finder
from runner.checkpoint.pretrained import reading
from runner.checkpoint.storage.files import ADAPTER_CONFIG, adapter_files, read_json
from runner.checkpoint.vision import is_in_tower, language_name
from runner.errors import ModelLoadError
from runner.options import LoadOptions

# The room that `enable_lora` makes, unless it is told otherwise.
_USUAL_RANK = 16
_FEWEST_ADAPTERS, _FURTHER_ADAPTERS = 4, 2


class LayerShape(NamedTuple):
    inputs: int
    outputs: int


@dataclass(frozen=True)
class LoraRoom:
    """What is set aside for adapters when the model is loaded."""

    layers: Mapping[str, LayerShape]  # that an adapter may change
    max_rank: int
    max_loaded: int
    count: int  # With one more than `max_loaded`, an adapter can be replaced while its requests finish.

    def values_within(self, module: str) -> int:
        """How many numbers are held for that module, or for the layers inside it."""
        shapes = [shape for name, shape in self.layers.items() if f"{name}.".startswith(f"{module}.")]
        return self.count * self.max_rank * sum(map(sum, shapes))


class LowRank(NamedTuple):
    """What is added to one layer: `x @ down.T @ up`."""

    down: Tensor  # [rank, inputs]
    up: Tensor  # [rank, outputs], with the adapter's scale


@dataclass(frozen=True)
class LoraWeights:
    """An adapter that has been read into the host's memory."""

    layers: Mapping[str, LowRank]
    digest: bytes  # of what it computes, whatever its name and its files
    changes_tower: bool
    chat_template: Any  # that it was saved with, if any


def plan_lora_room(skeleton: Any, options: LoadOptions, find: Finder) -> LoraRoom | None:
    """Without `enable_lora`, only what `lora_modules` need. Raises ModelLoadError."""
    modules = options.lora_modules or {}
    if not (modules or options.enable_lora):
        return None
    targets: set[str] = set()
    max_rank = 1
    for name, source in modules.items():
        with refusing_by_name(name):
            _, whole = _open(source, options, find)
            adapter = _shareable(whole, skeleton, options.max_lora_rank)
        targets.update(adapter.updates)
        max_rank = max(max_rank, adapter.rank)

    layers = _linear_layers(skeleton)
    if not options.enable_lora:
        layers = {name: shape for name, shape in layers.items() if name in targets}
        return LoraRoom(layers, max_rank, max_loaded=len(modules), count=len(modules))
    max_rank = options.max_lora_rank or max(max_rank, _USUAL_RANK)
    wanted = options.max_loras or max(_FEWEST_ADAPTERS, len(modules) + _FURTHER_ADAPTERS)
    max_loaded = max(wanted, len(modules))
    return LoraRoom(layers, max_rank, max_loaded, count=max_loaded + 1)


def read_lora(
    source: str | Path, skeleton: Any, max_rank: int, dtype: torch.dtype, options: LoadOptions, find: Finder
) -> LoraWeights:
    """Raises ModelLoadError."""
    folder, whole = _open(source, options, find)
    adapter = _shareable(whole, skeleton, max_rank)
    if not adapter.updates:
        raise not_shareable("it changes none of the language model's layers")
    layers, digest = {}, hashlib.sha256()
    with reading("adapter", source):
        for name in sorted(adapter.updates, key=language_name):
            update = adapter.updates[name]
            down, up = (part.read().to(torch.float32, copy=True) for part in (update.down, update.up))
            digest.update(json.dumps([language_name(name), update.rank, update.scale]).encode())
            digest.update(down.numpy().tobytes() + up.numpy().tobytes())
            layers[name] = LowRank(down.to(dtype), (up.T * update.scale).to(dtype))
            if not all(matrix.isfinite().all() for matrix in layers[name]):
                raise ModelLoadError(f"its weights for {name} are not finite in {dtype}; train it again")
        changes_tower = any(is_in_tower(name) and _is_trained(it) for name, it in whole.updates.items())
        return LoraWeights(layers, digest.digest(), changes_tower, _chat_template(folder))


@contextmanager
def refusing_by_name(name: str) -> Iterator[None]:
    try:
        yield
    except ModelLoadError as error:
        raise ModelLoadError(f"cannot serve the adapter {name!r}: {error}") from error


def not_shareable(reason: str) -> ModelLoadError:
    return ModelLoadError(f"{reason}; serve it as MODEL_ID, on a worker of its own")


def _open(source: str | Path, options: LoadOptions, find: Finder) -> tuple[Path, Adapter]:
    with reading("adapter", source):
        folder = find(source, replace(options, revision=None))
        if not adapter_files(folder):
            raise not_shareable(f"{source} is a whole model, with no {ADAPTER_CONFIG}")
        return folder, open_adapter(folder)


def _shareable(whole: Adapter, skeleton: Any, max_rank: int | None) -> Adapter:
    """With `skeleton`'s names. It must only add low-rank products to linear layers."""
    if whole.replacements:
        raise not_shareable(f"it has a {next(iter(whole.replacements))} of its own")
    adapter = whole.fitted_to(skeleton)
    if not adapter.is_plain_lora:
        raise not_shareable("it is a DoRA")
    layers = _linear_layers(skeleton)
    for name in adapter.updates:
        if name not in layers:
            raise not_shareable(f"it changes {name}, which all requests must have in common")
    if max_rank is not None and adapter.rank > max_rank:
        reason = f"its rank of {adapter.rank} is over MAX_LORA_RANK ({max_rank})"
        raise ModelLoadError(f"{reason}; raise that, or serve it as MODEL_ID")
    return adapter


def _linear_layers(skeleton: Any) -> dict[str, LayerShape]:
    """Those that may have a row for every token, as the output layer and single experts have not."""
    layers, head = {}, skeleton.get_output_embeddings()
    for name, module in skeleton.named_modules():
        if module is head or is_in_tower(name) or ".experts." in name:
            continue
        if isinstance(module, nn.Linear):
            layers[name] = LayerShape(module.in_features, module.out_features)
        elif isinstance(module, Conv1D):
            layers[name] = LayerShape(*module.weight.shape)
    return layers


def _is_trained(update: Update) -> bool:
    """Training on text alone leaves a tower's matrices at the zeros that they start with."""
    return bool(update.up.read().any())


def _chat_template(folder: Path) -> Any:
    path = folder / "chat_template.jinja"
    if path.is_file():
        return path.read_text(encoding="utf-8")
    return read_json(folder / "tokenizer_config.json").get("chat_template")
