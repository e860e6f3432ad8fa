"""Builds an encoder: BERT and its like, a decoder made bidirectional, or T5's first half."""

from typing import Any

from transformers import AutoModel, AutoModelForSequenceClassification, AutoModelForTextEncoding

from runner.checkpoint.pooling.pooler import Pooler
from runner.checkpoint.pretrained import build_skeleton


def encoder_skeleton(config: Any, pooler: Pooler, trust_remote_code: bool, *, as_stored: bool) -> Any:
    """As `build_skeleton`. It gives hidden states, or a classifier's logits if `pooler` has no modes."""
    config.use_cache = False
    if not pooler.modes:
        auto_class = AutoModelForSequenceClassification
    elif config.model_type in ("t5", "mt5", "umt5"):
        auto_class = AutoModelForTextEncoding
    else:
        auto_class = AutoModel
    skeleton = build_skeleton(config, trust_remote_code, as_stored=as_stored, auto_class=auto_class)
    if pooler.modes and hasattr(skeleton, "pooler"):
        skeleton.pooler = None  # BERT's own serves only its classifier, and many files leave it out.
    return skeleton


def reserved_positions(skeleton: Any) -> int:
    """RoBERTa and its like number their positions from one past the padding token's id."""
    embeddings = getattr(skeleton.base_model, "embeddings", None)
    padding = getattr(getattr(embeddings, "position_embeddings", None), "padding_idx", None)
    return 0 if padding is None else int(padding) + 1
