"""A PEFT LoRA adapter: its settings and matrices, read without PEFT."""

import re
from collections import defaultdict
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from runner.checkpoint.storage.files import adapter_files, read_json
from runner.checkpoint.storage.tensors import Stored, open_tensors
from runner.checkpoint.vision import is_in_tower, language_name
from runner.errors import ModelLoadError

_PART = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.weight)?")
# Settings with which an adapter computes something other than base + B @ A.
_UNSUPPORTED = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias"),
    *("target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora"),
)
_REWRITES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


@dataclass(frozen=True)
class Update:
    """What is added to one module: `scale * up @ down`."""

    down: Stored  # [rank, inputs]
    up: Stored  # [outputs, rank]
    scale: float
    magnitudes: Stored | None  # DoRA: the length of each output's weights

    @property
    def values(self) -> int:
        return self.down.shape[0] * (self.down.shape[1] + self.up.shape[0])


@dataclass(frozen=True)
class Adapter:
    updates: Mapping[str, Update]  # by module
    replacements: Mapping[str, Stored]  # whole tensors that it trained, such as new tokens' embeddings

    @property
    def vocab_size(self) -> int | None:
        tables = (
            it for name, it in self.replacements.items() if re.search(r"(embed_tokens|lm_head)\.weight", name)
        )
        return next((table.shape[0] for table in tables), None)

    def fitted_to(self, skeleton: Any) -> "Adapter":
        """With `skeleton`'s names, and without what belongs to a tower. Raises if any of it does not fit."""
        modules, tensors = dict(skeleton.named_modules()), skeleton.state_dict()
        updates = _renamed(self.updates, modules)
        for name, update in updates.items():
            module, shape = modules[name], (update.up.shape[0], update.down.shape[1])
            if not isinstance(module, nn.Linear | Conv1D | nn.Embedding):
                raise _misfit(f"{name} is not a linear layer")
            if module.weight.shape != (shape if isinstance(module, nn.Linear) else shape[::-1]):
                raise _misfit(f"{name} has another shape")
            if update.magnitudes and isinstance(module, nn.Embedding):
                raise _unsupported("DoRA on an embedding")
        return Adapter(updates, _renamed(self.replacements, tensors))


def open_adapter(folder: Path) -> Adapter:
    config, weights = adapter_files(folder)
    settings = read_json(config)
    if (kind := settings.get("peft_type") or "LORA") != "LORA":
        raise _unsupported(str(kind))
    if name := next((name for name in _UNSUPPORTED if settings.get(name)), None):
        raise _unsupported(name)
    if str(start := settings.get("init_lora_weights")).lower().startswith(_REWRITES_BASE):
        raise _unsupported(f"init_lora_weights={start}")

    parts: dict[str, dict[str, Stored]] = defaultdict(dict)
    replacements = {}
    is_preview = weights.suffix == ".bin" and not weights.stat().st_size
    for name, tensor in open_tensors([] if is_preview else [weights]).items():
        name = name.removeprefix("base_model.model.")
        if part := _PART.fullmatch(name):
            parts[part[1]][part[2]] = tensor
        else:
            replacements[name.replace(".base_layer.", ".")] = tensor
    if not (parts or replacements or is_preview):
        raise _misfit(f"{weights.name} is empty")
    return Adapter({name: _update(name, own, settings) for name, own in parts.items()}, replacements)


def _update(name: str, parts: Mapping[str, Stored], settings: Mapping[str, Any]) -> Update:
    down, up = parts.get("A"), parts.get("B")
    if not (down and up and len(down.shape) == len(up.shape) == 2 and down.shape[0] == up.shape[1]):
        raise _misfit(f"{name} lacks a matching pair of matrices")
    try:
        patterns = settings.get("alpha_pattern") or {}
        alphas = (alpha for pattern, alpha in patterns.items() if re.fullmatch(rf"(.*\.)?({pattern})", name))
        scale = next(alphas, settings.get("lora_alpha", 8)) / up.shape[1] ** (
            0.5 if settings.get("use_rslora") else 1
        )
    except (AttributeError, TypeError, ZeroDivisionError, re.error) as error:
        raise _misfit(f"its lora_alpha or alpha_pattern is malformed ({error})") from error
    magnitudes = parts.get("magnitude_vector")
    has_magnitudes = magnitudes is not None and magnitudes.shape == up.shape[:1]
    if (magnitudes or settings.get("use_dora")) and not has_magnitudes and not is_in_tower(name):
        raise _misfit(f"it is a DoRA, but {name} lacks a magnitude for each output")
    return Update(down, up, scale, magnitudes)


def _renamed(items: Mapping[str, Any], known: Mapping[str, Any]) -> dict[str, Any]:
    """An adapter may have been trained on the language model inside a wrapper, or alone."""
    names = {language_name(name): name for name in known}
    renamed = {}
    for name, item in items.items():
        if own := names.get(language_name(name)):
            renamed[own] = item
        elif not is_in_tower(name):
            raise _misfit(f"the base model has no {name}")
    return renamed


def _unsupported(feature: str) -> ModelLoadError:
    return ModelLoadError(
        f"the adapter uses {feature}, which is not supported; merge it into its base with PEFT"
    )


def _misfit(reason: str) -> ModelLoadError:
    return ModelLoadError(
        f"the adapter cannot be applied: {reason}; check its base model, or merge it with PEFT"
    )
