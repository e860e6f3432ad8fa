"""Chooses the number formats of the weights and of the arithmetic."""

import logging
from collections.abc import Collection
from dataclasses import dataclass

import torch

logger = logging.getLogger(__name__)

# By `model_type`, those whose activations grow past float16's largest number.
_OVERFLOW_IN_FLOAT16 = ("gemma2", "gemma3", "gemma3_text", "glm4", "plamo2")


@dataclass(frozen=True)
class Precision:
    arithmetic: torch.dtype
    quantization: str = "none"  # the checkpoint's own scheme, or what is done at load
    is_stored_quantised: bool = False

    @property
    def how_to_shrink(self) -> str:
        """Advice for weights that do not fit."""
        if self.is_stored_quantised:
            return "choose a copy with fewer bits, or a smaller model"
        if self.quantization == "none":
            return "set QUANTIZATION to int8 or int4, or choose a smaller model"
        if self.quantization == "int8":
            return "set QUANTIZATION to int4, or choose a smaller model"
        return "choose a smaller model"


def arithmetic_dtype(
    requested: str, stated: torch.dtype | None, gpus: Collection[int], model_type: str
) -> torch.dtype:
    """What `requested` means on these GPUs; with none, on the CPU. `stated` is the checkpoint's own type."""
    overflows = model_type in _OVERFLOW_IN_FLOAT16
    if requested == "float32" or (requested == "auto" and not gpus):
        return torch.float32
    if requested == "float16":
        if overflows:
            logger.warning("%s overflows in float16, and may then answer wrongly; unset DTYPE", model_type)
        return torch.float16

    if all(torch.cuda.get_device_capability(gpu)[0] >= 8 for gpu in gpus):
        keeps_float16 = requested == "auto" and stated == torch.float16 and not overflows
        return torch.float16 if keeps_float16 else torch.bfloat16
    if overflows:
        logger.warning("Using float32: a GPU here has no bfloat16, and %s overflows in float16", model_type)
        return torch.float32
    if requested == "bfloat16":
        logger.warning("Using float16: a GPU here has no bfloat16")
    return torch.float16


def quantization_at_load(requested: str, stored: str) -> str:
    """A checkpoint that is `stored` in any scheme but "none" keeps that."""
    if stored == "none":
        return requested
    if requested != "none":
        logger.warning("Ignoring QUANTIZATION=%s: the model is already quantised", requested)
    return "none"
