"""What a loaded model can be asked to do: generate, embed or rerank."""

import logging
from dataclasses import replace

from runner.checkpoint.contents import Checkpoint
from runner.checkpoint.pooling.pooler import Pooler
from runner.errors import InvalidRequestError, ModelLoadError
from runner.model.interface import ServedModel
from runner.options import LoadOptions
from runner.status import ModelInfo, Task

logger = logging.getLogger(__name__)

_PURPOSES: dict[Task, str] = {"generate": "generating text", "embed": "embedding", "rerank": "reranking"}


def with_tasks(served: ServedModel, checkpoint: Checkpoint, options: LoadOptions) -> ServedModel:
    """Adds the pooler of a model that embeds or reranks."""
    pooler, info = checkpoint.pooler, served.info
    if pooler is None:
        return served
    if pooler.modes and not (info.paged or checkpoint.is_encoder):
        reason = "a decoder gives its hidden states only on the paged path, and this one cannot be paged"
        if not checkpoint.generates:
            raise ModelLoadError(f"the model cannot {pooler.task}: {reason}")
        logger.warning("The model will generate text, but cannot %s: %s", pooler.task, reason)
        return served

    max_length = min(options.max_model_len or pooler.text.max_length, info.max_model_len)
    pooler = replace(pooler, text=replace(pooler.text, max_length=max_length))
    logger.info("The model is for %s, of up to %d tokens at a time", describe_purpose(pooler), max_length)
    tasks: tuple[Task, ...] = (pooler.task, "generate") if checkpoint.generates else (pooler.task,)
    dimensions = pooler.dimensions if pooler.task == "embed" else None
    return replace(served, pooler=pooler, info=replace(info, tasks=tasks, embedding_dimensions=dimensions))


def describe_purpose(pooler: Pooler) -> str:
    """Such as "embedding in 384 dimensions (mean pooling)"."""
    if pooler.task == "rerank":
        return _PURPOSES["rerank"]
    return f"embedding in {pooler.dimensions} dimensions ({' and '.join(pooler.modes)} pooling)"


def require_task(info: ModelInfo, task: Task) -> None:
    if task not in info.tasks:
        raise InvalidRequestError(
            f"this model is for {_PURPOSES[info.tasks[0]]}, not {_PURPOSES[task]}", "model"
        )
