"""Gives a GGUF file's tensors the model's names, and undoes what llama.cpp's converter did to them."""

import re
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers.core_model_loading import WeightConverter, rename_source_key
from transformers.integrations.gguf import GGUF_ARCHS

from runner.checkpoint.formats.coded import Coded, Source, as_coded, join
from runner.checkpoint.storage.tensors import Stored
from runner.kernels.weights import Weights

_INTERLEAVED_ROPE = ("llama", "mistral3", "smollm3")  # Each head's two halves are stored in pairs.
_NORMS_FROM_ONE = ("gemma2", "gemma3")
# The converter's own names for what the `gguf` package's table lacks.
_OTHER_NAMES = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}


def rename(architecture: str, tensors: Mapping[str, Source], skeleton: Any) -> dict[str, Source]:
    if architecture in GGUF_ARCHS:
        return _by_transformers(GGUF_ARCHS[architecture](skeleton.config), tensors)
    config, named = skeleton.config, {}
    key = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(key, config.num_hidden_layers)
    for name, parameter in skeleton.state_dict().items():
        parts = [tensors[own] for own in _stored_names(name, table, tensors)]
        if not parts:
            continue
        source = parts[0] if len(parts) == 1 else _joined(parts, interleaved=architecture == "gpt-oss")
        if parameter.ndim == 3:  # Experts, which a model may hold transposed.
            source = as_coded(source)
        elif architecture in _INTERLEAVED_ROPE and re.search(r"\.[qk]_proj\.", name):
            source = _changed(source, partial(_in_halves, head_dim=config.head_dim))
        elif architecture in _NORMS_FROM_ONE and name.endswith("norm.weight"):
            source = _changed(source, lambda values: values - 1)
        elif isinstance(source, Stored) and source.shape == parameter.shape[1:]:
            source = _changed(source, lambda values: values[None])
        named[name] = source
    return named


def _stored_names(name: str, table: gguf.TensorNameMap, stored: Mapping[str, Source]) -> list[str]:
    """One name, or a gate's and an up projection's; none if the file lacks it."""
    stem, end = re.sub(r"[._](weight|bias)$", "", name), "bias" if name.endswith("bias") else "weight"
    layer = re.match(r"model\.layers\.(\d+)\.(.*)", name)
    choices = [[f"{table.get_name(stem)}.{end}"]]
    if layer and layer[2] in _OTHER_NAMES:
        choices = [[f"blk.{layer[1]}.{_OTHER_NAMES[layer[2]]}"]]
    elif layer and stem.endswith("experts.gate_up_proj"):
        choices.append([f"blk.{layer[1]}.ffn_{half}_exps.{end}" for half in ("gate", "up")])
    return next((names for names in choices if all(own in stored for own in names)), [])


def _by_transformers(transforms: Sequence[Any], tensors: Mapping[str, Source]) -> dict[str, Source]:
    converters = [it for it in transforms if isinstance(it, WeightConverter)]
    renamings = [it for it in transforms if not isinstance(it, WeightConverter)]
    by_pattern = {pattern: converter for converter in converters for pattern in converter.source_patterns}
    named: dict[str, Source] = {}
    for own, source in sorted(tensors.items()):  # so that a gate comes before its up projection
        name, pattern = rename_source_key(own, renamings, converters)
        converter = by_pattern.get(pattern)
        if converter and len(converter.source_patterns) > 1:
            source = _joined([named[name], source], interleaved=False) if name in named else source
        elif converter:
            for operation in converter.operations:
                source = _converted(source, operation)
        named[name] = source
    return named


def _converted(source: Source, operation: Any) -> Source:
    if isinstance(source, Coded) and hasattr(operation, "input_permutation"):
        return source.map(partial(_reordered, order=operation.input_permutation))
    return _changed(source, lambda values: operation.convert({"": values}, [""], [""])[""])


def _changed(source: Source, change: Callable[[Tensor], Tensor]) -> Source:
    """For a quantised matrix, `change` may only move whole rows."""
    if isinstance(source, Coded):
        return source.map(lambda it: it.take_outputs(change(torch.arange(it.outputs)[:, None]).flatten()))
    outline = change(torch.empty(source.shape, dtype=source.dtype, device="meta"))
    return Stored(tuple(outline.shape), outline.dtype, lambda: change(source.read()))


def _reordered(weights: Weights, order: Tensor) -> Weights:
    if weights.scales is None:
        return Weights(weights.values[:, order.argsort()])
    return replace(weights, order=order.to(weights.values.device))


def _joined(parts: Sequence[Source], *, interleaved: bool) -> Source:
    gate, up = parts
    if isinstance(gate, Stored) and isinstance(up, Stored) and len(gate.shape) == 2:  # gpt-oss's biases
        shape = (gate.shape[0], 2 * gate.shape[1])
        return Stored(shape, gate.dtype, lambda: torch.stack([gate.read(), up.read()], dim=-1).view(shape))
    return join([as_coded(gate), as_coded(up)], interleaved=interleaved)


def _in_halves(rows: Tensor, head_dim: int) -> Tensor:
    return rows.view(-1, head_dim // 2, 2, *rows.shape[1:]).transpose(1, 2).flatten(0, 2)
