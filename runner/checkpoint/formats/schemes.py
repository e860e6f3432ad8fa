"""Chooses who reads a checkpoint's quantised weights: a module here, another package, or nobody."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass
from types import ModuleType
from typing import Any

from transformers.quantizers import AutoHfQuantizer

from runner.checkpoint.formats import awq, bnb, compressed_tensors, fp8, gptq, mxfp4
from runner.checkpoint.formats.coded import Source
from runner.errors import ModelLoadError, summary

# By `quant_method`. Each has `obstacle(settings)`, which names what it cannot read, and `read`.
_FORMATS: Mapping[str, ModuleType] = {
    "auto-round": gptq,
    "awq": awq,
    "bitsandbytes": bnb,
    "compressed-tensors": compressed_tensors,
    "fbgemm_fp8": fp8,
    "fp8": fp8,
    "gptq": gptq,
    "mxfp4": mxfp4,
}


@dataclass(frozen=True)
class Scheme:
    """How a checkpoint is quantised."""

    name: str = "none"  # A saved state's fingerprint holds it.
    reader: ModuleType | None = None
    settings: Mapping[str, Any] | None = None

    @property
    def is_foreign(self) -> bool:
        """Whether transformers loads it with another package, whose modules we leave as they are."""
        return self.settings is not None and self.reader is None

    def read(self, tensors: Mapping[str, Source]) -> dict[str, Source]:
        """`tensors`, with the parts of each quantised matrix made one, under the name of its weight."""
        folded = dict(tensors)
        if self.reader:
            self.reader.read(folded, self.settings)
        return folded


def find_scheme(config: Mapping[str, Any], tensors: Iterable[str] = ()) -> Scheme:
    """From config.json and the tensors' names. Raises ModelLoadError if nothing installed can read it."""
    settings = config.get("quantization_config") or (config.get("text_config") or {}).get(
        "quantization_config"
    )
    if not settings:
        return Scheme()
    try:
        if settings.get("load_in_4bit") or settings.get("load_in_8bit"):
            return Scheme("nf4" if settings.get("load_in_4bit") else "int8", bnb, settings)
        name = str(settings.get("quant_method") or "an unnamed scheme, such as MLX's")
        reader = awq if "awq" in str(settings.get("packing_format")) else _FORMATS.get(name.lower())
        obstacle = reader and reader.obstacle(settings)
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelLoadError(f"config.json's quantization_config is malformed ({summary(error)})") from error
    if any(tensor.endswith(".act.scales") for tensor in tensors):  # AWQ, of models without a gate
        obstacle = "scaled activations"
    if reader and not obstacle:
        return Scheme(name, reader, settings)
    _require_package(f"{name} with {obstacle}" if obstacle else name, settings)
    return Scheme(name, None, settings)


def _require_package(description: str, settings: Mapping[str, Any]) -> None:
    try:
        quantizer = AutoHfQuantizer.from_config(dict(settings), pre_quantized=True)
        quantizer.validate_environment(device_map=None, weights_only=True)
    except Exception as error:
        lacks = f" ({summary(error)})" if isinstance(error, ImportError | RuntimeError) else ""
        raise ModelLoadError(
            f"the model is quantised as {description}, which nothing installed here reads{lacks}; "
            "choose an AWQ, GPTQ, FP8, compressed-tensors or GGUF copy of it"
        ) from error
