"""Checks at load that an encoder gives the same result for a text alone and in a batch, and that it fits."""

from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from runner.engine.plan import Plan, Span
from runner.errors import ModelLoadError, summary
from runner.kernels.timing import mismatch
from runner.model.encoder.executor import EncoderExecutor
from runner.model.step_limits import StepLimits

_LENGTHS = (9, 20, 14)


def batching_fault(
    batched: EncoderExecutor, alone: EncoderExecutor, *, vocab_size: int, context: int, tolerance: float
) -> str | None:
    """Why padding cannot be trusted; None if it can. Raises ModelLoadError if the model cannot run."""
    generator = torch.Generator().manual_seed(0)
    texts = [
        torch.randint(vocab_size // 10, vocab_size, (min(length, context),), generator=generator).tolist()
        for length in _LENGTHS
    ]
    expected = _checked(lambda: _results(alone, texts))
    return mismatch(lambda: _results(batched, texts), expected, tolerance)


def rehearse(executor: EncoderExecutor, limits: StepLimits, context: int, vocab_size: int) -> None:
    """Run a full step of the longest texts, so that a card that is too small says so at load."""
    count = max(1, min(limits.sequences, limits.tokens // context))
    _checked(lambda: _results(executor, [[vocab_size // 2] * context] * count))


def _checked(run: Callable[[], Tensor]) -> Tensor:
    try:
        results = run()
    except torch.OutOfMemoryError as error:
        cure = "lower MAX_NUM_BATCHED_TOKENS or MAX_MODEL_LEN"
        raise ModelLoadError(f"the weights leave no room for a full step; {cure}") from error
    except Exception as error:
        cure = "try another DTYPE or QUANTIZATION"
        raise ModelLoadError(f"the model's own forward pass fails ({summary(error)}); {cure}") from error
    if not results.isfinite().all():
        cure = "set DTYPE=float32, or download it again if it is damaged"
        raise ModelLoadError(f"the model's outputs are not finite; {cure}")
    return results


def _results(executor: EncoderExecutor, texts: Sequence[list[int]]) -> Tensor:
    spans = [Span.of(key, text, 0, len(text), blocks=(), outputs=1) for key, text in enumerate(texts)]
    logits, hidden_states = executor.forward(Plan(spans))
    return (logits if hidden_states is None else hidden_states).cpu()
