"""Choose the number formats of the weights and of the arithmetic."""

import logging
from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import torch
from torch.overrides import TorchFunctionMode
from transformers import BitsAndBytesConfig

from runner.options import LoadOptions

logger = logging.getLogger(__name__)

_HALVES = {"BF16": torch.bfloat16, "F16": torch.float16}
_BITS = {"int8": 8, "nf4": 4.5}  # nf4 keeps a float32 scale for every 64 weights


@dataclass(frozen=True)
class Precision:
    """`stored` is narrower than `arithmetic` when native kernels will widen the weights as they read them."""

    arithmetic: torch.dtype
    stored: torch.dtype
    quantization: str = "none"
    linear_bits: float | None = None  # for each quantised weight


def arithmetic_dtype(requested: str, config: Any, gpus: Collection[int]) -> torch.dtype:
    """What `requested` means on these GPUs; with none, on the CPU."""
    lacks_bfloat16 = any(torch.cuda.get_device_capability(gpu)[0] < 8 for gpu in gpus)
    if requested == "bfloat16" and lacks_bfloat16:
        logger.warning("Using float16: a GPU here has no bfloat16")
    elif requested != "auto":
        dtype: torch.dtype = getattr(torch, requested)
        return dtype
    if not gpus:
        return torch.float32
    return torch.float16 if lacks_bfloat16 or config.dtype == torch.float16 else torch.bfloat16


def choose_precision(
    options: LoadOptions, config: Any, arithmetic: torch.dtype, packable: Collection[str]
) -> Precision:
    """`packable` names the checkpoint's types if native CPU kernels will take over its weights."""
    if own := getattr(config, "quantization_config", None):
        if options.quantization != "none":
            logger.warning("Ignoring QUANTIZATION=%s: the model is already quantised", options.quantization)
        kind = "nf4" if own.get("load_in_4bit") else "int8" if own.get("load_in_8bit") else None
        bits = _BITS[kind] if kind else own.get("bits", 8)
        return Precision(arithmetic, arithmetic, kind or str(own.get("quant_method")), bits)
    if options.quantization != "none":
        return Precision(arithmetic, arithmetic, options.quantization, _BITS[options.quantization])
    stored = _HALVES.get(next(iter(packable))) if len(packable) == 1 else None
    return Precision(arithmetic, stored or arithmetic)


def quantization_config(precision: Precision, *, offloads: bool) -> Any:
    """bitsandbytes' settings. Offloaded layers stay unquantised, and it must be told to allow them."""
    return BitsAndBytesConfig(
        load_in_8bit=precision.quantization == "int8",
        load_in_4bit=precision.quantization == "nf4",
        bnb_4bit_quant_type="nf4",
        bnb_4bit_compute_dtype=precision.arithmetic,
        llm_int8_enable_fp32_cpu_offload=offloads,
    )


class WidenedWeights(TorchFunctionMode):
    """While active, half-precision parameters act as float32, with only one widened at a time."""

    def __torch_function__(
        self,
        func: Callable[..., Any],
        types: Any,
        args: Sequence[Any] = (),
        kwargs: Mapping[str, Any] | None = None,
    ) -> Any:
        return func(*map(_widen, args), **{name: _widen(value) for name, value in (kwargs or {}).items()})


def _widen(value: Any) -> Any:
    is_half = isinstance(value, torch.nn.Parameter) and value.dtype in _HALVES.values()
    return value.float() if is_half else value
