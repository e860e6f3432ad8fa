"""Tells an embedding model or a reranker from a chat model, by its files alone."""

import logging
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from transformers import MODEL_FOR_CAUSAL_LM_MAPPING, MODEL_FOR_MASKED_LM_MAPPING

from runner.checkpoint.pooling.layers import LogitScore, Projection
from runner.checkpoint.pooling.modes import LAST_TOKEN
from runner.checkpoint.pooling.modules import (
    read_modules,
    read_text_settings,
    score_activation,
    stated_dimensions,
)
from runner.checkpoint.pooling.pooler import Pooler
from runner.checkpoint.storage.files import MODULES
from runner.checkpoint.storage.tensors import Stored
from runner.checkpoint.vision import has_tower
from runner.errors import ModelLoadError, summary

logger = logging.getLogger(__name__)

_HEAD_NAMES = ("lm_head.", "embed_out.")


def find_pooler(
    folder: Path, config: Any, tokenizer: Any, stored: Mapping[str, Stored] | None
) -> Pooler | None:
    """None for a model that only generates. Raises ModelLoadError for one that can then do nothing."""
    try:
        pooler = _pooler(folder, config, tokenizer, stored)
        if pooler is None:
            return None
        dimensions = _dimensions(pooler, folder, config)
        return replace(pooler, dimensions=dimensions, text=read_text_settings(folder, tokenizer))
    except Exception as error:  # The files are anybody's JSON, and may fail in any way.
        reason = f"its files lack {error}" if isinstance(error, KeyError) else summary(error)
        if is_encoder(config) or not has_output_layer(config, stored):
            raise ModelLoadError(f"the model in {folder} cannot embed or rerank: {reason}") from error
        logger.warning("The model will generate text, but cannot embed or rerank: %s", reason)
        return None


def is_encoder(config: Any) -> bool:
    """Whether a text's tokens see those after them, so that it cannot be read in chunks from a KV cache."""
    text_config = config.get_text_config()
    if getattr(text_config, "use_bidirectional_attention", None) in (True, "all"):
        return True
    if getattr(text_config, "is_causal", None) is False or config.is_encoder_decoder:
        return True
    if type(config) in MODEL_FOR_MASKED_LM_MAPPING:  # BERT and its like have a causal form too.
        return not getattr(config, "is_decoder", False)
    has_own_causal_code = "AutoModelForCausalLM" in getattr(config, "auto_map", {})
    return not (type(config) in MODEL_FOR_CAUSAL_LM_MAPPING or has_own_causal_code or has_tower(config))


def has_output_layer(config: Any, stored: Mapping[str, Stored] | None) -> bool:
    """Whether a decoder's files hold what turns hidden states into the next token's logits."""
    is_tied = any(getattr(each, "tie_word_embeddings", False) for each in (config, config.get_text_config()))
    return is_tied or stored is None or any(head in name for name in stored for head in _HEAD_NAMES)


def _pooler(folder: Path, config: Any, tokenizer: Any, stored: Mapping[str, Stored] | None) -> Pooler | None:
    answers = getattr(config, "classifier_from_token", None)  # vLLM's way to name a reranker's no and yes
    if answers:
        return _yes_or_no(answers, folder, config, tokenizer)
    architecture = (config.architectures or [""])[0]
    if (folder / MODULES).is_file():
        pooler = read_modules(folder, config)
        is_only_a_transformer = not pooler.modes and not list(pooler.layers.children())
        return _classifier(folder, config, stored) if is_only_a_transformer else pooler
    if architecture.endswith("ForSequenceClassification"):
        return _classifier(folder, config, stored)
    is_text_encoder = type(config) in MODEL_FOR_MASKED_LM_MAPPING and not config.is_encoder_decoder
    if is_text_encoder and is_encoder(config) and architecture.endswith(("Model", "ForMaskedLM")):
        logger.warning("The model has no %s, so its embedding is the mean of its tokens", MODULES)
        return Pooler(task="embed", modes=("mean",))
    return None


def _classifier(folder: Path, config: Any, stored: Mapping[str, Stored] | None) -> Pooler:
    if config.num_labels != 1:
        raise ValueError(f"it is a classifier with {config.num_labels} labels, and a reranker has one")
    pooler = Pooler(task="rerank", activation=score_activation(folder, config))
    if is_encoder(config):
        return pooler
    return replace(
        pooler,
        modes=(LAST_TOKEN,),
        layers=Projection(stored or {}, "score"),
        skipped_last_token=config.get_text_config().pad_token_id,
    )


def _yes_or_no(answers: list[str], folder: Path, config: Any, tokenizer: Any) -> Pooler:
    vocabulary = tokenizer.get_vocab()
    if is_encoder(config) or len(answers) != 2 or not all(answer in vocabulary for answer in answers):
        raise ValueError('classifier_from_token must be two tokens of a decoder, such as ["no", "yes"]')
    no, yes = (vocabulary[answer] for answer in answers)
    return Pooler(task="rerank", layers=LogitScore(yes, no), activation=score_activation(folder, config))


def _dimensions(pooler: Pooler, folder: Path, config: Any) -> int:
    """Found by a trial, which also shows that the layers fit the model and each other."""
    text_config = config.get_text_config()
    if pooler.modes:
        width = len(pooler.modes) * text_config.hidden_size
    else:
        width = 1 if is_encoder(config) else text_config.vocab_size
    dimensions: int = pooler.layers(torch.zeros((1, width), dtype=torch.float32)).shape[1]
    if pooler.task == "rerank" and dimensions != 1:
        raise ValueError(f"it gives {dimensions} scores for each document, and a reranker gives one")
    return min(dimensions, stated_dimensions(folder) or dimensions)
