"""Serve one Hugging Face language model to many callers at once.

The names in `__all__` are the public interface. Those that need torch are imported on first use,
so a server can open its port, and a client can run, without waiting for it.
"""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from runner.errors import (
    ContextBusyError,
    EngineError,
    GenerationError,
    InvalidRequestError,
    ModelLoadError,
    OverloadedError,
    RunnerError,
    StateError,
)
from runner.options import LoadOptions
from runner.params import Chat, Infill, PoolingParams, Prompt, SamplingParams
from runner.replies import Choice, Chunk, PoolingOutput, RankedDocument, Reply, TokenLogprob, ToolCall, Usage
from runner.status import EngineStats, ModelInfo

if TYPE_CHECKING:
    from runner.checkpoint.hub.download import download_model
    from runner.model.machine import check_machine
    from runner.model.parallel.ranks import run_rank
    from runner.pipeline import LLMPipeline
    from runner.request import PoolingRequest, Request
    from runner.self_test import run_self_test
    from runner.state.context import Context
    from runner.state.slots import Slot
    from runner.stream import Stream

_LAZY = {
    "Context": "runner.state.context",
    "LLMPipeline": "runner.pipeline",
    "PoolingRequest": "runner.request",
    "Request": "runner.request",
    "Slot": "runner.state.slots",
    "Stream": "runner.stream",
    "check_machine": "runner.model.machine",
    "download_model": "runner.checkpoint.hub.download",
    "run_rank": "runner.model.parallel.ranks",
    "run_self_test": "runner.self_test",
}

__all__ = [
    "Chat",
    "Choice",
    "Chunk",
    "Context",
    "ContextBusyError",
    "EngineError",
    "EngineStats",
    "GenerationError",
    "Infill",
    "InvalidRequestError",
    "LLMPipeline",
    "LoadOptions",
    "ModelInfo",
    "ModelLoadError",
    "OverloadedError",
    "PoolingOutput",
    "PoolingParams",
    "PoolingRequest",
    "Prompt",
    "RankedDocument",
    "Reply",
    "Request",
    "RunnerError",
    "SamplingParams",
    "Slot",
    "StateError",
    "Stream",
    "TokenLogprob",
    "ToolCall",
    "Usage",
    "check_machine",
    "download_model",
    "run_rank",
    "run_self_test",
]


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module 'runner' has no attribute {name!r}")
    return getattr(import_module(_LAZY[name]), name)
