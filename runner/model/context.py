"""The longest context that a model is to be served with, before that is fitted to the cache."""

import logging
from typing import Any

from runner.checkpoint.contents import Checkpoint
from runner.checkpoint.pooling.encoders import reserved_positions
from runner.model.rope_scaling import stretched_context

logger = logging.getLogger(__name__)

_CONTEXT_NAMES = ("max_position_embeddings", "n_positions", "max_seq_len", "seq_length", "context_length")
_USUAL_CONTEXT = 2048  # for models that state none
_AGENT_CONTEXT = 32_000  # A coding agent's first prompt takes up to half of this.


def context_length(checkpoint: Checkpoint, requested: int | None) -> int:
    config = checkpoint.skeleton.config.get_text_config()
    context = _within_models_limit(config, requested)
    if checkpoint.pooler is None or checkpoint.generates:
        return context
    reserved = reserved_positions(checkpoint.skeleton)
    if reserved:
        context = min(context, config.max_position_embeddings - reserved)
    return min(context, requested or checkpoint.pooler.text.max_length)


def wanted_context(context: int, requested: int | None) -> int:
    """How much of it is worth filling a card, moving experts to host memory, or leaving a tower out."""
    return context if requested else min(context, _AGENT_CONTEXT)


def _within_models_limit(config: Any, requested: int | None) -> int:
    stated = _stated_context(config)
    if stated <= 0:
        return requested or _USUAL_CONTEXT
    limit = max(stated, stretched_context(config))
    if requested and requested > limit:
        logger.info("Context: %d tokens, the model's limit, not the %d asked for", limit, requested)
    return min(requested or stated, limit)


def _stated_context(config: Any) -> int:
    for name in _CONTEXT_NAMES:
        if getattr(config, name, None):
            return int(getattr(config, name))
    return 0
