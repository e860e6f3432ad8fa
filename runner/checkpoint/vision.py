"""Tells the language model from the towers, in a checkpoint that also has a vision or audio tower."""

import re
from collections.abc import Mapping
from copy import deepcopy
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from torch import nn
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING

from runner.checkpoint.storage.tensors import Stored

_WRAPPED_PREFIX = re.compile(r"^(model\.)?(language_model|text_model)\.(model\.)?")
_TOWER = re.compile(r"(^|\.)(vision|visual|audio|embed_vision|embed_audio|multi_modal|connector)\w*\.")


@dataclass(frozen=True)
class TowerFiles:
    """Where a checkpoint's tower is, should it be wanted."""

    folder: Path
    config: Any  # of the whole model
    tensors: Mapping[str, Stored] | None  # all that the files hold, by their names there


def is_in_tower(name: str) -> bool:
    """Whether a tensor or module belongs to a tower, or to what connects one to the language model."""
    return _TOWER.search(name) is not None


def is_in_vision_tower(name: str) -> bool:
    return is_in_tower(name) and "audio" not in name


def has_tower(config: Any) -> bool:
    """Such a model takes images through a wrapper around its language model."""
    is_wrapper = type(config) in MODEL_FOR_IMAGE_TEXT_TO_TEXT_MAPPING
    return is_wrapper and not (config.is_encoder_decoder or config.get_text_config().is_encoder_decoder)


def language_config(config: Any, *, has_head: bool) -> Any:
    """The language model's own configuration, if transformers can run that alone; otherwise `config`."""
    text = config.get_text_config()
    if not has_tower(config) or text is config or type(text) not in MODEL_FOR_CAUSAL_LM_MAPPING:
        return config
    text = deepcopy(text)
    text.name_or_path = config.name_or_path
    if getattr(config, "tie_word_embeddings", False) and not has_head:
        text.tie_word_embeddings = True
    return text


def language_name(name: str) -> str:
    """A wrapped language model's tensor or module, by the name that it has when it stands alone."""
    return _WRAPPED_PREFIX.sub("model.", name).replace("model.lm_head.", "lm_head.")


def drop_towers(model: Any) -> None:
    """Leave a wrapper with only its language model and its head."""
    if not has_tower(model.config):
        return
    _keep_only(model, [model.get_decoder(), model.get_output_embeddings(), model.get_input_embeddings()])


def keep_only_vision_tower(model: Any) -> None:
    """Leave a wrapper with only its vision tower, and what connects that to the language model."""
    parts = model.base_model.named_children()
    _keep_only(model, [part for name, part in parts if is_in_vision_tower(f"{name}.")])


def keep_same_parts(model: Any, skeleton: Any) -> None:
    """Take from a new wrapper what has been taken from its skeleton."""
    for name, child in list(model.named_children()):
        pattern = getattr(skeleton, name, child)
        if pattern is None:
            setattr(model, name, None)
        else:
            keep_same_parts(child, pattern)


def _keep_only(module: nn.Module, kept: list[nn.Module]) -> None:
    for name, child in list(module.named_children()):
        if child in kept:
            continue
        if any(inner in kept for inner in child.modules()):
            _keep_only(child, kept)
        else:
            setattr(module, name, None)
