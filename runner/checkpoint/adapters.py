"""A PEFT LoRA adapter: its settings and matrices, read without PEFT."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from transformers.pytorch_utils import Conv1D

from runner.checkpoint.storage.files import adapter_files, is_placeholder, read_json
from runner.checkpoint.storage.tensors import Stored, open_tensors
from runner.checkpoint.vision import is_in_tower, language_name
from runner.errors import ModelLoadError

_PART = re.compile(r"(.+)\.lora_(?:embedding_)?(A|B|magnitude_vector)(?:\.weight)?")
# Settings with which an adapter computes something other than base + B @ A.
_UNSUPPORTED = (
    *("alora_invocation_tokens", "arrow_config", "kasa_config", "layer_replication", "lora_bias"),
    *("target_parameters", "trainable_token_indices", "use_bdlora", "use_qalora"),
)
# Ways to start training that also change the base model's weights.
_REWRITES_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga", "astra")


@dataclass(frozen=True)
class Update:
    """What is added to one module: `scale * up @ down`."""

    down: Stored  # [rank, inputs]
    up: Stored  # [outputs, rank]
    scale: float
    magnitudes: Stored | None  # DoRA: the length of each output's weights

    @property
    def rank(self) -> int:
        return self.down.shape[0]

    @property
    def values(self) -> int:
        """How many numbers the two matrices hold."""
        return math.prod(self.down.shape) + math.prod(self.up.shape)


@dataclass(frozen=True)
class Adapter:
    """An adapter whose tensors are still in its file."""

    updates: Mapping[str, Update]  # by module
    replacements: Mapping[str, Stored]  # whole tensors that it trained, such as new tokens' embeddings

    @property
    def is_plain_lora(self) -> bool:
        return not self.replacements and not any(update.magnitudes for update in self.updates.values())

    @property
    def rank(self) -> int:
        """The largest, since each module may have its own."""
        return max((update.rank for update in self.updates.values()), default=0)

    @property
    def vocab_size(self) -> int | None:
        """If it brings embeddings or a head of its own."""
        for name, tensor in self.replacements.items():
            if re.search(r"(embed_tokens|lm_head)\.weight", name):
                return tensor.shape[0]
        return None

    def fitted_to(self, skeleton: Any) -> "Adapter":
        """With `skeleton`'s names, and without what belongs to a tower. Raises if any of it does not fit."""
        modules = dict(skeleton.named_modules())
        updates = _renamed(self.updates, modules)
        for name, update in updates.items():
            _require_fit(name, update, modules[name])
        return Adapter(updates, _renamed(self.replacements, skeleton.state_dict()))


def open_adapter(folder: Path) -> Adapter:
    """Raises ModelLoadError."""
    config, weights = adapter_files(folder)
    settings = read_json(config)
    _require_supported(settings)
    if is_placeholder(weights):
        return Adapter({}, {})
    tensors = open_tensors([weights])
    if not tensors:
        raise _misfit(f"{weights.name} is empty")

    parts: dict[str, dict[str, Stored]] = defaultdict(dict)  # by module, then "A", "B" or "magnitude_vector"
    replacements = {}
    for key, tensor in tensors.items():
        name = key.removeprefix("base_model.model.")
        match = _PART.fullmatch(name)
        if match:
            module, part = match.groups()
            parts[module][part] = tensor
        else:
            replacements[name.replace(".base_layer.", ".")] = tensor
    updates = {module: _update(module, parts[module], settings) for module in parts}
    return Adapter(updates, replacements)


def _require_supported(settings: Mapping[str, Any]) -> None:
    kind = settings.get("peft_type") or "LORA"
    if kind != "LORA":
        raise _unsupported(str(kind))
    for name in _UNSUPPORTED:
        if settings.get(name):
            raise _unsupported(name)
    start = str(settings.get("init_lora_weights"))
    if start.lower().startswith(_REWRITES_BASE):
        raise _unsupported(f"init_lora_weights={start}")


def _update(name: str, parts: Mapping[str, Stored], settings: Mapping[str, Any]) -> Update:
    down, up, magnitudes = parts.get("A"), parts.get("B"), parts.get("magnitude_vector")
    if not (down and up and len(down.shape) == len(up.shape) == 2 and down.shape[0] == up.shape[1]):
        raise _misfit(f"{name} lacks a matching pair of matrices")
    outputs, rank = up.shape
    try:
        scale = _alpha(name, settings) / (math.sqrt(rank) if settings.get("use_rslora") else rank)
    except (AttributeError, TypeError, ZeroDivisionError, re.error) as error:
        raise _misfit(f"its lora_alpha or alpha_pattern is malformed ({error})") from error
    is_dora = magnitudes is not None or settings.get("use_dora")
    has_magnitudes = magnitudes is not None and magnitudes.shape == (outputs,)
    if is_dora and not has_magnitudes and not is_in_tower(name):
        raise _misfit(f"it is a DoRA, but {name} lacks a magnitude for each output")
    return Update(down, up, scale, magnitudes)


def _alpha(module: str, settings: Mapping[str, Any]) -> Any:
    for pattern, alpha in (settings.get("alpha_pattern") or {}).items():
        if re.fullmatch(rf"(.*\.)?({pattern})", module):
            return alpha
    return settings.get("lora_alpha", 8)


def _require_fit(name: str, update: Update, module: Any) -> None:
    if not isinstance(module, nn.Linear | Conv1D | nn.Embedding):
        raise _misfit(f"{name} is not a linear layer")
    outputs, inputs = update.up.shape[0], update.down.shape[1]
    shape = (outputs, inputs) if isinstance(module, nn.Linear) else (inputs, outputs)
    if module.weight.shape != shape:
        raise _misfit(f"{name} has another shape")
    if update.magnitudes and isinstance(module, nn.Embedding):
        raise _unsupported("DoRA on an embedding")


def _renamed(items: Mapping[str, Any], model_names: Iterable[str]) -> dict[str, Any]:
    """An adapter may have been trained on the language model inside a wrapper, or alone."""
    by_language_name = {language_name(name): name for name in model_names}
    renamed = {}
    for name, item in items.items():
        model_name = by_language_name.get(language_name(name))
        if model_name:
            renamed[model_name] = item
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
