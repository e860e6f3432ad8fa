"""Chooses who reads a checkpoint's quantised weights: a module here, another package, or nobody."""

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from pathlib import Path
from types import ModuleType
from typing import Any

from transformers.quantizers import AutoHfQuantizer

from runner.checkpoint.formats import awq, bnb, compressed_tensors, fp8, gptq, modelopt, mxfp4
from runner.checkpoint.formats.coded import Source
from runner.checkpoint.storage.files import quantization_settings
from runner.errors import ModelLoadError, summary

# By `quant_method`. Each has `obstacle(settings)`, which names what it cannot read, and `read`.
_READERS: Mapping[str, ModuleType] = {
    "auto-round": gptq,
    "awq": awq,
    "bitsandbytes": bnb,
    "compressed-tensors": compressed_tensors,
    "fbgemm_fp8": fp8,
    "fp8": fp8,
    "gptq": gptq,
    "modelopt": modelopt,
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
        gathered = dict(tensors)
        if self.reader:
            self.reader.read(gathered, self.settings)
        return gathered


def find_scheme(folder: Path, tensor_names: Collection[str]) -> Scheme:
    """`tensor_names` is empty if they are not known. Raises ModelLoadError if nothing installed reads it."""
    try:
        settings = quantization_settings(folder, tensor_names)
        if not settings:
            return Scheme()
        if settings.get("load_in_4bit"):
            return Scheme("nf4", bnb, settings)
        if settings.get("load_in_8bit"):
            return Scheme("int8", bnb, settings)
        name = str(settings.get("quant_method") or "an unnamed scheme, such as MLX's")
        reader = awq if "awq" in str(settings.get("packing_format")) else _READERS.get(name.lower())
        obstacle = reader.obstacle(settings) if reader else None
    except (AttributeError, LookupError, TypeError, ValueError) as error:
        raise ModelLoadError(f"the model's quantization_config is malformed ({summary(error)})") from error
    if any(tensor.endswith((".act.scales", ".pre_quant_scale")) for tensor in tensor_names):
        obstacle = obstacle or "scaled activations"  # AWQ of models without a gate, and ModelOpt's AWQ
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
