"""Learns each layer's kind of cache, its shape and its device from what it asks for in one short pass."""

from collections.abc import Callable
from contextlib import ExitStack
from enum import IntEnum
from typing import Any

import torch
from torch import Tensor
from transformers import AttentionInterface, AttentionMaskInterface

from runner.engine.layout import Window
from runner.kernels.paged import HeadShape
from runner.kernels.states import ConvolutionShape, ScanShape
from runner.model.layers.handover import leave_logits
from runner.model.paged.attention import latent_of, paged_attention
from runner.model.paged.layers import AttentionLayer, Layer, NotPageableError, RecurrentLayer
from runner.model.paged.seams import open_seams
from runner.model.passes import input_device

_SERVING, _SURVEYING = "llm_runner", "llm_runner_survey"  # only the second has masks made for it
_ATTENTION_TYPES = frozenset({"full_attention", "sliding_attention", "chunked_attention"})
# Other types, such as attention over keys that an indexer picks, act like these while a sequence is short.
_KNOWN_TYPES = _ATTENTION_TYPES | {"linear_attention", "conv", "hybrid", "hybrid_sliding", "mlp", "moe"}
_HARMLESS_TENSORS = frozenset({"s_aux", "position_ids", "cache_position", "logits_to_keep"})
_TOKENS = 3
_LONGER_THAN_ANY_WINDOW = 2**20


class _MaskKind(IntEnum):
    OTHER = 0
    CAUSAL = 1
    SLIDING = 2
    CHUNKED = 3


def survey_layers(model: Any, undo: ExitStack) -> list[Layer]:
    """Switch `model` to the paged backend until `undo` is closed, and list its layers as it calls them."""
    config = model.config.get_text_config()
    types = set(getattr(config, "layer_types", None) or ())
    unknown = types - _KNOWN_TYPES
    if unknown:
        raise NotPageableError(f"it has {' and '.join(sorted(unknown))} layers")
    for name in (_SERVING, _SURVEYING):
        AttentionInterface.register(name, paged_attention)
    AttentionMaskInterface.register(_SURVEYING, _describe_mask)
    undo.callback(model.set_attn_implementation, model.config._attn_implementation)
    model.set_attn_implementation(_SURVEYING)
    open_seams(model, undo)
    leave_logits(model, undo)

    layers, _ = _run(model)
    _require_pageable(model, layers, types)
    model.set_attn_implementation(_SERVING)
    return layers


def _require_pageable(model: Any, layers: list[Layer], types: set[str]) -> None:
    """Raise if the model does something between tokens that `layers` leave out."""
    if not layers:
        raise NotPageableError("its layers do not use transformers' attention interface")
    config = model.config.get_text_config()
    attention = [layer for layer in layers if isinstance(layer, AttentionLayer)]
    slides = "sliding_attention" in types if types else bool(getattr(config, "sliding_window", None))
    if slides and not any(layer.window for layer in attention):
        raise NotPageableError("only its own cache applies its sliding window")
    every_layer_attends = (
        types <= _ATTENTION_TYPES and len(attention) == len(layers) >= config.num_hidden_layers
    )
    if not every_layer_attends and _mixes_tokens_itself(model):
        raise NotPageableError("it has a recurrence for which there is no kernel")


@torch.inference_mode()
def _run(model: Any) -> tuple[list[Layer], Tensor]:
    survey, tokens = _Survey(), torch.arange(_TOKENS, device=input_device(model))[None]
    logits = model(input_ids=tokens + 3, position_ids=tokens, use_cache=False, paged_step=survey).logits
    return survey.layers, logits[0]


def _mixes_tokens_itself(model: Any) -> bool:
    """Whether a NaN in the first token reaches the last. A faint state could pass the probe as rounding."""

    def poison(_: Any, __: Any, embeddings: Tensor) -> None:
        embeddings[:, 0] = torch.nan

    with model.get_input_embeddings().register_forward_hook(poison):
        return bool(_run(model)[1][-1].isnan().any())


class _Survey:
    """A `Step` in which no token affects another."""

    def __init__(self) -> None:
        self.layers: list[Layer] = []
        self._seen: list[tuple[int, Window | None, Tensor, Tensor]] = []

    def attend(
        self, module: Any, query: Tensor, key: Tensor, value: Tensor, mask: Any, settings: dict[str, Any]
    ) -> Tensor:
        tensors = {name for name, setting in settings.items() if isinstance(setting, Tensor)}
        extra = tensors - _HARMLESS_TENSORS
        if extra:
            raise NotPageableError(f"its attention also takes {' and '.join(sorted(extra))}")
        if len(key) != _TOKENS:
            raise NotPageableError("it attends to more than its own tokens")
        window = _window(mask, settings.get("sliding_window"))
        layer = AttentionLayer(
            heads=query.shape[1],
            shape=HeadShape(key.shape[1], key.shape[2], value.shape[2], latent=latent_of(module) is not None),
            dtype=value.dtype,
            device=value.device,
            scale=float(settings["scaling"]),
            window=window,
            softcap=settings.get("softcap"),
            has_sinks=settings.get("s_aux") is not None,
            repeats=self._repeated_layer(window, key.cpu(), value.cpu()),
        )
        self.layers.append(layer)
        return value.repeat_interleave(query.shape[1] // key.shape[1], dim=1)

    def convolve(self, x: Tensor, weight: Tensor, bias: Tensor | None, *, activate: bool) -> Tensor:
        self.layers.append(RecurrentLayer(ConvolutionShape(*weight.shape), x.dtype, x.device))
        return x

    def scan(
        self, query: Tensor, key: Tensor, value: Tensor, log_decay: Tensor, beta: Tensor | None
    ) -> Tensor:
        self.layers.append(RecurrentLayer(ScanShape.of(key, value, log_decay, beta), key.dtype, key.device))
        return value.contiguous()

    def _repeated_layer(self, window: Window | None, key: Tensor, value: Tensor) -> int | None:
        """The earlier layer that had these very keys and values. Zeros would be equal by chance."""
        for index, its_window, its_key, its_value in self._seen:
            if its_window == window and its_key.equal(key) and its_value.equal(value) and key.any():
                return index
        self._seen.append((len(self.layers), window, key, value))
        return None


def _describe_mask(
    *, mask_function: Callable[..., Tensor], device: torch.device, local_size: int | None = None, **_: Any
) -> Tensor:
    """In place of a mask, a tensor that describes it: each row starts with a `_MaskKind` and a size.

    The description must be a tensor of a mask's shape, since the model hands it to its layers as one.
    """
    size = local_size or _LONGER_THAN_ANY_WINDOW
    description = torch.zeros((1, 1, _TOKENS, _TOKENS), dtype=torch.float64, device=device)
    description[0, 0, :, 0] = int(_mask_kind(mask_function, size, device))
    description[0, 0, :, 1] = size
    return description


def _mask_kind(mask_function: Callable[..., Tensor], size: int, device: torch.device) -> _MaskKind:
    """By what the positions around a window's edges can see."""
    positions = [0, 1, size - 1, size, size + 1, 2 * size - 1, 2 * size]
    columns = torch.tensor(positions, device=device)
    batch = head = columns[0]
    seen = mask_function(batch, head, columns[:, None], columns).tolist()
    for kind, window in _windows_by_kind(size).items():
        firsts = [window.first_seen(own) if window else 0 for own in positions]
        expected = [
            [first <= other <= own for other in positions]
            for first, own in zip(firsts, positions, strict=True)
        ]
        if seen == expected:
            return kind
    return _MaskKind.OTHER  # which is no fault yet: a model may make masks that no layer uses


def _windows_by_kind(size: int) -> dict[_MaskKind, Window | None]:
    return {
        _MaskKind.CAUSAL: None,
        _MaskKind.SLIDING: Window(size),
        _MaskKind.CHUNKED: Window(size, chunked=True),
    }


def _is_description(mask: Tensor) -> bool:
    """Whether it is still as `_describe_mask` made it. A model may have added a bias of its own."""
    if mask.dtype != torch.float64 or mask.shape != (1, 1, _TOKENS, _TOKENS):
        return False
    rows = mask[0, 0]
    return bool(rows.isfinite().all() and (rows == rows[0]).all() and not rows[:, 2:].any())


def _window(mask: Tensor | None, stated: int | None) -> Window | None:
    """The mask decides, as it does in the model's own attention."""
    if mask is None:
        return Window(stated) if stated else None
    if _is_description(mask):
        kind, size = mask[0, 0, 0, :2].tolist()
        windows = _windows_by_kind(int(size))
        if kind in windows:
            return windows[kind]
    raise NotPageableError("its mask is neither causal, nor a sliding window, nor in chunks")
