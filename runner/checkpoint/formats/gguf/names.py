"""Gives a GGUF file's tensors the model's names, and undoes what llama.cpp's converter did to them."""

import re
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

import gguf
import torch
from torch import Tensor
from transformers.integrations.gguf import GGUF_ARCHS

from runner.checkpoint.formats.coded import Coded, Source, as_coded
from runner.checkpoint.formats.joining import join
from runner.checkpoint.formats.renaming import Rules
from runner.checkpoint.storage.tensors import Stored
from runner.kernels.weights import Weights

_INTERLEAVED_ROPE = ("llama", "mistral3", "smollm3")  # Each head's two halves are stored in pairs.
_NORMS_PLUS_ONE = ("gemma2", "gemma3")  # The model adds 1 to a norm's weights; the converter has done so.
# The converter's own names for what the `gguf` package's table lacks.
_OTHER_NAMES = {"router.scale": "ffn_gate_inp.scale", "router.per_expert_scale": "ffn_down_exps.scale"}


def rename(architecture: str, tensors: Mapping[str, Source], skeleton: Any) -> dict[str, Source]:
    """A layer's tensors that the model has no use for are returned too, under that layer's name."""
    if architecture in GGUF_ARCHS:
        return _by_transformers(Rules(GGUF_ARCHS[architecture](skeleton.config)), tensors)
    return _by_table(architecture, tensors, skeleton)


def _by_table(architecture: str, tensors: Mapping[str, Source], skeleton: Any) -> dict[str, Source]:
    """With the `gguf` package's table of names, which llama.cpp's converter uses too."""
    key = next(key for key, name in gguf.MODEL_ARCH_NAMES.items() if name == architecture)
    table = gguf.get_tensor_name_map(key, skeleton.config.num_hidden_layers)
    named: dict[str, Source] = {}
    used = set()
    for name, parameter in skeleton.state_dict().items():
        stored_names = _stored_names(name, table, tensors)
        if not stored_names:
            continue
        used.update(stored_names)
        source, *up = (tensors[stored_name] for stored_name in stored_names)
        if up:
            source = _joined(source, up[0], interleaved=architecture == "gpt-oss")
        named[name] = _as_in_model(source, name, parameter, architecture, skeleton.config)
    for name, source in tensors.items():
        if name not in used and name.startswith("blk."):
            named[name.replace("blk.", "model.layers.", 1)] = source
    return named


def _stored_names(name: str, table: gguf.TensorNameMap, stored: Mapping[str, Source]) -> list[str]:
    """One name, or a gate's and an up projection's; none if the file lacks it."""
    stem = re.sub(r"[._](weight|bias)$", "", name)
    suffix = "bias" if name.endswith("bias") else "weight"
    choices = [[f"{table.get_name(stem)}.{suffix}"]]
    in_layer = re.match(r"model\.layers\.(\d+)\.(.*)", name)
    if in_layer:
        layer, rest = in_layer.groups()
        if rest in _OTHER_NAMES:
            choices = [[f"blk.{layer}.{_OTHER_NAMES[rest]}"]]
        elif stem.endswith("experts.gate_up_proj"):
            choices.append([f"blk.{layer}.ffn_{half}_exps.{suffix}" for half in ("gate", "up")])
    return next((names for names in choices if all(it in stored for it in names)), [])


def _as_in_model(source: Source, name: str, parameter: Tensor, architecture: str, config: Any) -> Source:
    if parameter.ndim == 3:  # Experts, which a model may hold transposed.
        return as_coded(source)
    if architecture in _INTERLEAVED_ROPE and re.search(r"\.[qk]_proj\.", name):
        return _changed(source, partial(_pairs_to_halves, head_dim=config.head_dim))
    if architecture in _NORMS_PLUS_ONE and name.endswith("norm.weight"):
        return _changed(source, lambda values: values - 1)
    if isinstance(source, Stored) and source.shape == parameter.shape[1:]:  # a matrix of one row
        return _changed(source, lambda values: values[None])
    return source


def _by_transformers(rules: Rules, tensors: Mapping[str, Source]) -> dict[str, Source]:
    named: dict[str, Source] = {}
    for key, source in sorted(tensors.items()):  # so that a gate comes before its up projection
        destination = rules.destination(key)
        if destination.converter and len(destination.converter.source_patterns) == 1:
            for operation in destination.converter.operations:
                source = _converted(source, operation)
        elif destination.converter and destination.name in named:
            source = _joined(named[destination.name], source, interleaved=False)
        named[destination.name] = source
    return named


def _converted(source: Source, operation: Any) -> Source:
    if isinstance(source, Coded) and hasattr(operation, "input_permutation"):
        return source.map(partial(_reordered, order=operation.input_permutation))
    return _changed(source, lambda values: operation.convert({"": values}, [""], [""])[""])


def _changed(source: Source, change: Callable[[Tensor], Tensor]) -> Source:
    """For a quantised matrix, `change` may only move whole rows."""
    if isinstance(source, Coded):
        return source.map(partial(_with_rows_moved, change=change))
    outline = change(torch.empty(source.shape, dtype=source.dtype, device="meta"))
    return Stored(tuple(outline.shape), outline.dtype, lambda: change(source.read()))


def _with_rows_moved(weights: Weights, change: Callable[[Tensor], Tensor]) -> Weights:
    row_numbers = torch.arange(weights.outputs)[:, None]
    return weights.take_outputs(change(row_numbers).flatten())


def _reordered(weights: Weights, order: Tensor) -> Weights:
    if weights.scales is None:
        return Weights(weights.values[:, order.argsort()])
    return replace(weights, order=order.to(weights.values.device))


def _joined(gate: Source, up: Source, *, interleaved: bool) -> Source:
    if isinstance(gate, Stored) and isinstance(up, Stored) and len(gate.shape) == 2:  # gpt-oss's biases
        shape = (gate.shape[0], 2 * gate.shape[1])
        return Stored(shape, gate.dtype, lambda: torch.stack([gate.read(), up.read()], dim=-1).view(shape))
    return join([as_coded(gate), as_coded(up)], interleaved=interleaved)


def _pairs_to_halves(rows: Tensor, head_dim: int) -> Tensor:
    pairs = rows.view(-1, head_dim // 2, 2, *rows.shape[1:])  # [heads, pairs, 2, ...]
    return pairs.transpose(1, 2).flatten(0, 2)
