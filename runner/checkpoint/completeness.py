"""Checks that a checkpoint's tensors make the whole model that its configuration describes, and no more."""

import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from torch import nn

from runner.checkpoint.storage.files import is_gguf
from runner.checkpoint.storage.tensors import Stored
from runner.checkpoint.vision import is_in_tower
from runner.errors import ModelLoadError

_IN_LAYER = re.compile(r"(?P<stack>\D+)\.(?P<number>\d+)\.")
_PREDICTION_HEAD = re.compile(r"(^|\.)(mtp\w*|nextn|eh_proj|enorm|hnorm|shared_head)\.")  # multi-token
_HEAD_COUNTS = ("num_nextn_predict_layers", "num_mtp_layers")
# What tools leave beside a layer's weights. It says nothing of how those are laid out.
_INCIDENTAL = re.compile(r"(scales?|scale_inv|scale_2|zero_point|zeros|g_idx|shape|format|bias|inv_freq)$")


def require_complete(skeleton: Any, supplies: Mapping[str, object], unused: Collection[str]) -> None:
    """transformers would fill what is missing with random numbers, and pass over the `unused` tensors."""
    missing, misshapen = [], []
    for name, parameter in skeleton.named_parameters():
        supply = supplies.get(name)
        if supply is None and not _matches_any(name, skeleton._keys_to_ignore_on_load_missing):
            missing.append(name)
        elif isinstance(supply, Stored) and not _fits(supply, parameter):
            misshapen.append(name)

    unused = [name for name in unused if not _matches_any(name, skeleton._keys_to_ignore_on_load_unexpected)]
    strays = _strays(skeleton, unused)
    if missing and strays:
        raise ModelLoadError(
            f"the weights in {skeleton.config.name_or_path} have an unsupported layout: "
            f"{len(missing)} are missing, such as {missing[0]}, and {len(strays)} are unused, "
            f"such as {strays[0]}; choose another copy of the model"
        )
    if missing or misshapen:
        raise mismatch(skeleton, missing + misshapen)
    _require_no_more_layers(skeleton, unused)


def mismatch(model: Any, names: Sequence[str], reason: str = "") -> ModelLoadError:
    """For parameters that the files lack or misshape. `reason` is about the first."""
    fault = f"{len(names)} are missing or of another shape, such as {names[0]}"
    if reason:
        fault = f"{names[0]}: {reason}"
    return _disagreement(model, f"{fault}; download the model again")


def _disagreement(model: Any, detail: str) -> ModelLoadError:
    source = model.config.name_or_path
    description = "its header" if is_gguf(source) else "config.json"
    return ModelLoadError(f"the weights in {source} do not match {description}: {detail}")


def _fits(stored: Stored, parameter: nn.Parameter) -> bool:
    is_unscaled_code = stored.dtype.itemsize == 1 and parameter.is_floating_point()
    return stored.shape == parameter.shape and not is_unscaled_code


def _strays(skeleton: Any, unused: Collection[str]) -> list[str]:
    """Of the unused tensors, those that may hold weights of the model."""
    past_the_end = {name for names in _layers_past_the_end(skeleton, unused).values() for name in names}
    return [
        name
        for name in unused
        if not (name in past_the_end or is_in_tower(name))
        and not (_PREDICTION_HEAD.search(name) or _INCIDENTAL.search(name))
    ]


def _require_no_more_layers(skeleton: Any, unused: Collection[str]) -> None:
    """Some models store their multi-token prediction heads as further layers. Those are not needed."""
    layers = _layers_past_the_end(skeleton, unused)
    config = skeleton.config.get_text_config()
    stated_heads = max(getattr(config, name, None) or 0 for name in _HEAD_COUNTS)
    evident_heads = sum(any(map(_PREDICTION_HEAD.search, names)) for names in layers.values())
    if len(layers) > max(stated_heads, evident_heads):
        raise _disagreement(
            skeleton,
            f"they have more layers than it states, such as {next(iter(layers))}; "
            "correct its number of layers, or download the model again",
        )


def _layers_past_the_end(skeleton: Any, unused: Collection[str]) -> dict[str, list[str]]:
    """By layer, the tensors that belong to one of the model's lists of layers, beyond its length."""
    stacks = {name: it for name, it in skeleton.named_modules() if isinstance(it, nn.ModuleList)}
    prefix = f"{skeleton.base_model_prefix}."  # which the files may leave out
    lengths = {name.removeprefix(prefix): len(stack) for name, stack in stacks.items()}
    layers = defaultdict(list)
    for name in unused:
        match = _IN_LAYER.match(name)
        length = lengths.get(match["stack"].removeprefix(prefix)) if match else None
        if match and length and int(match["number"]) >= length:
            layers[f"{match['stack']}.{match['number']}"].append(name)
    return layers


def _matches_any(name: str, patterns: Collection[str] | None) -> bool:
    return any(re.search(pattern, name) for pattern in patterns or ())
