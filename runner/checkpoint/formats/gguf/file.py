"""Opens a GGUF model: its settings, its tensors and its tokenizer."""

import logging
import re
from collections import Counter
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import gguf
import torch
from tokenizers import pre_tokenizers
from transformers import PreTrainedTokenizerFast

from runner.checkpoint.formats.coded import Coded, Source, fused, single
from runner.checkpoint.formats.gguf import blocks
from runner.checkpoint.formats.gguf.config import read_settings, require_architecture
from runner.checkpoint.formats.gguf.header import Header, TensorEntry, read_header
from runner.checkpoint.formats.gguf.names import rename
from runner.checkpoint.storage.files import damaged
from runner.checkpoint.storage.tensors import Stored, stored_at
from runner.errors import ModelLoadError

logger = logging.getLogger(__name__)

_FLOATS = {"F32": torch.float32, "F16": torch.float16, "BF16": torch.bfloat16}
# A file has room for three end tokens and often states one, so readers know the others by their text.
_TURN_ENDS = {
    *("<|im_end|>", "<|endoftext|>", "<|eot_id|>", "<|eom_id|>", "<|end_of_text|>", "<|end|>"),
    *("<eos>", "<end_of_turn>", "<turn|>", "<|tool_response>", "<|return|>", "<|call|>"),
}
# GGUF's names for advised sampling settings, and those in generation_config.json.
_SAMPLING = {"temp": "temperature", "top_p": "top_p", "top_k": "top_k", "min_p": "min_p"}


class GgufModel:
    """Only headers are read. Raises ModelLoadError if they cannot be served or a file is cut short."""

    def __init__(self, files: Sequence[Path]) -> None:
        self._path = files[0]
        self._stored: dict[str, Stored] = {}
        self._kinds: dict[str, gguf.GGMLQuantizationType] = {}
        self._metadata: dict[str, Any] = {}
        for path in files:
            try:
                self._add(path)
            except (ValueError, OSError) as error:
                raise damaged(path, error) from error
        self.is_quantised = any(kind.name not in _FLOATS for kind in self._kinds.values())
        try:
            self.settings = read_settings(self._metadata, self._stored)
            self.generation = self._generation()
        except (LookupError, TypeError, ValueError, ZeroDivisionError) as error:
            raise ModelLoadError(
                f"{self._path.name} does not describe a whole model (it lacks or misstates {error}); "
                "choose another copy of it"
            ) from error

    def tensors(self, skeleton: Any) -> dict[str, Source]:
        """By the names that `skeleton` has for them."""
        self._warn_of_dequantising()
        sources: dict[str, Source] = dict(self._stored)
        for name, kind in self._kinds.items():
            if kind.name not in _FLOATS:
                sources[name] = self._quantised(name)
        return rename(self._metadata["general.architecture"], sources, skeleton)

    def tokenizer(self) -> Any:
        tokenizer = PreTrainedTokenizerFast(gguf_file=self._path.name, name_or_path=str(self._path.parent))
        if self._metadata.get("tokenizer.ggml.pre") in ("smollm", "starcoder", "command-r"):
            backend = tokenizer.backend_tokenizer
            digits = pre_tokenizers.Digits(individual_digits=True)  # a step that transformers leaves out
            backend.pre_tokenizer = pre_tokenizers.Sequence([digits, backend.pre_tokenizer])
        prefix = "tokenizer.chat_template."
        named = {key.removeprefix(prefix): it for key, it in self._metadata.items() if key.startswith(prefix)}
        if named and tokenizer.chat_template:
            tokenizer.chat_template = {"default": tokenizer.chat_template, **named}
        return tokenizer

    def _quantised(self, name: str) -> Coded:
        kind, parts = self._kinds[name], {"": self._stored[name]}
        scale_name = name.removesuffix(".weight") + blocks.GLOBAL_SCALE
        # Gemma 4's router applies that scale of its experts' down projections.
        is_routers = self._metadata["general.architecture"] == "gemma4" and "ffn_down_exps" in name
        if kind.name == "NVFP4" and scale_name in self._stored and not is_routers:
            parts[blocks.GLOBAL_SCALE] = self._stored[scale_name]
        make = fused if len(parts[""].shape) > 3 else single
        return make(parts, blocks.decoder(kind))

    def _warn_of_dequantising(self) -> None:
        """Experts' gate and up projections become one matrix, so both must be of types that are kept."""
        counts: Counter[str] = Counter()
        for name, kind in self._kinds.items():
            halves = [re.sub("ffn_(gate|up)_exps", f"ffn_{half}_exps", name) for half in ("gate", "up")]
            is_kept = all(self._kinds.get(half, kind).name in blocks.KEPT for half in halves)
            if kind.name not in _FLOATS and not is_kept:
                counts[kind.name] += 1
        if counts:
            logger.warning(
                "Dequantising matrices to 16 bits (%s); a file such as Q2_K or Q4_K_M takes less memory",
                ", ".join(f"{count} of {kind}" for kind, count in counts.items()),
            )

    def _add(self, path: Path) -> None:
        with path.open("rb") as file:
            header = read_header(file.read)
        _require_readable(header)
        self._metadata = header.metadata | self._metadata
        size = path.stat().st_size
        for name, entry in header.entries.items():
            self._kinds[name] = gguf.GGMLQuantizationType(entry.kind)
            self._stored[name] = _stored(path, entry)
            if entry.offset + self._stored[name].nbytes > size:
                raise ValueError(f"it ends before {name}")

    def _generation(self) -> dict[str, Any]:
        """The contents of a generation_config.json."""
        generation = {"eos_token_id": sorted(self._end_tokens())}
        for key, name in _SAMPLING.items():
            if f"general.sampling.{key}" in self._metadata:
                generation[name] = self._metadata[f"general.sampling.{key}"]
        return generation

    def _end_tokens(self) -> set[int]:
        metadata = self._metadata
        keys = [f"tokenizer.ggml.{name}_token_id" for name in ("eos", "eot", "eom")]
        ends = {metadata[key] for key in keys if key in metadata}
        texts = metadata["tokenizer.ggml.tokens"]
        kinds = metadata.get("tokenizer.ggml.token_type") or [gguf.TokenType.CONTROL] * len(texts)
        turn_ends = _TURN_ENDS
        if "<|return|>" in texts:  # gpt-oss, whose <|end|> only ends a thought
            turn_ends = _TURN_ENDS - {"<|end|>"}
        for token, text in enumerate(texts):
            if text in turn_ends and kinds[token] != gguf.TokenType.NORMAL:
                ends.add(token)
        return ends


def _require_readable(header: Header) -> None:
    """Refuse by name an architecture or a type of tensor that cannot be read."""
    is_first_part = not header.metadata.get("split.no")  # Only that describes the model.
    if is_first_part:
        if header.metadata.get("general.type") == "adapter":
            raise ModelLoadError("this GGUF file is an adapter, not a model; use PEFT's folder of it instead")
        require_architecture(str(header.metadata.get("general.architecture")))
    known = {kind.value: kind for kind in gguf.GGMLQuantizationType}
    for number in {entry.kind for entry in header.entries.values()}:
        kind = known.get(number)
        if kind is None or not (kind.name in _FLOATS or blocks.can_decode(kind)):
            name = f"number {number}" if kind is None else kind.name
            raise ModelLoadError(f"GGUF tensors of type {name} cannot be read; choose a copy such as Q4_K_M")


def _stored(path: Path, entry: TensorEntry) -> Stored:
    """Floats as they are; anything else as [..., blocks, bytes of a block]."""
    kind = gguf.GGMLQuantizationType(entry.kind)
    if kind.name in _FLOATS:
        return stored_at(path, entry.offset, entry.shape, _FLOATS[kind.name])
    block_weights, block_bytes = gguf.GGML_QUANT_SIZES[kind]
    *rows, inputs = entry.shape
    return stored_at(path, entry.offset, (*(rows or [1]), inputs // block_weights, block_bytes), torch.uint8)
