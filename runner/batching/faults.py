"""Narrows a failure down to the request that causes it, unless the device itself is lost."""

import logging
from collections.abc import Sequence
from traceback import format_tb
from typing import NamedTuple

import torch
from torch import Tensor

from runner.engine.plan import Plan, Span
from runner.errors import EngineError, GenerationError
from runner.model.interface import Executor, StepOutput

logger = logging.getLogger(__name__)

_OUT_OF_MEMORY = ("out of memory", "can't allocate memory", "not enough memory", "alloc_failed")
_DEVICE_FAULTS = ("cuda error", "cublas_status", "device-side assert", "triton error [cuda]")


class Part(NamedTuple):
    """Some of a step's spans with their output, or a single span with its error."""

    spans: Sequence[Span]
    outcome: StepOutput | GenerationError

    def is_whole(self, spans: Sequence[Span]) -> bool:
        """Whether `spans` ran at the first attempt, so that the time taken is that of a usual step."""
        return self.spans is spans and not isinstance(self.outcome, GenerationError)


def try_copy_blocks(executor: Executor, copies: Sequence[tuple[int, int]]) -> bool:
    """False if copying failed, as it can for want of memory."""
    try:
        if copies:
            executor.copy_blocks(copies)
    except Exception as error:
        if _is_fatal(error):
            raise
        logger.warning("Copying cache blocks failed (%s); computing them again", type(error).__name__)
        return False
    return True


def forward_in_parts(executor: Executor, spans: Sequence[Span], drawn: Tensor | None) -> list[Part]:
    """One part, if all goes well. Otherwise halves, down to a single token, which alone may fail."""
    try:
        with torch.inference_mode():
            return [Part(spans, executor.forward(Plan(spans), drawn))]
    except Exception as error:
        if _is_fatal(error):
            raise
        out_of_memory = _is_out_of_memory(error)
        can_be_narrowed = spans[0].narrowed().width < spans[0].width and executor.meter.splits_prompts
        if len(spans) == 1 and not can_be_narrowed:
            logger.exception("A request failed in the model")
            cause = "the worker ran out of memory for" if out_of_memory else "the model failed on"
            return [Part(spans, GenerationError(f"{cause} this request"))]
        width = sum(span.width for span in spans)
        logger.warning("A step of %d tokens failed (%s); retrying it smaller", width, type(error).__name__)
    # Only out here has the traceback let go of the failed step's tensors.
    if out_of_memory and torch.cuda.is_initialized():
        torch.cuda.empty_cache()
    if len(spans) == 1:
        return forward_in_parts(executor, [spans[0].narrowed()], drawn)
    half = len(spans) // 2
    return forward_in_parts(executor, spans[:half], drawn) + forward_in_parts(executor, spans[half:], drawn)


def request_failure(error: Exception, doing: str) -> GenerationError:
    """`report`, on the engine's thread, where an error from a lost device must end the engine."""
    if _is_fatal(error):
        raise error
    return report(error, doing)


def report(error: Exception, doing: str) -> GenerationError:
    """Log one request's error, and put it in words for its client."""
    if isinstance(error, GenerationError):
        logger.error("A request failed: %s", error)
        return error
    # Only the kind and the place: a grammar's or decoder's own message may quote the user's text.
    kind = type(error).__name__
    logger.error("A request failed with %s\n%s", kind, "".join(format_tb(error.__traceback__)))
    return GenerationError(f"{doing} failed ({kind})")


def _is_fatal(error: Exception) -> bool:
    """Whether a rank is lost, or the device: CUDA then refuses every later call in the process."""
    from_device = isinstance(error, torch.AcceleratorError) or _mentions(error, _DEVICE_FAULTS)
    return isinstance(error, EngineError) or (from_device and not _is_out_of_memory(error))


def _is_out_of_memory(error: Exception) -> bool:
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or _mentions(error, _OUT_OF_MEMORY)


def _mentions(error: Exception, phrases: tuple[str, ...]) -> bool:
    return isinstance(error, RuntimeError) and any(phrase in str(error).lower() for phrase in phrases)
