"""HF_OVERRIDES: changes to a model's configuration, named as in its config.json."""

import logging
from collections.abc import Mapping
from typing import Any

from transformers import PreTrainedConfig
from transformers.modeling_rope_utils import ROPE_INIT_FUNCTIONS

from runner.errors import ModelLoadError, summary

logger = logging.getLogger(__name__)

_ROPE_NAMES = ("rope_scaling", "rope_parameters")  # the old name and the new
# What describes the trained model, and so outlasts a change in the type of scaling.
_ROPE_BASICS = ("rope_theta", "partial_rotary_factor", "mrope_section", "mrope_interleaved")
_RERANKER_NAMES = ("classifier_from_token", "is_original_qwen3_reranker")  # vLLM's, and in no config.json
_FIXED = {
    "model_type": "edit a copy of config.json",
    "quantization_config": "edit a copy of config.json",
    "dtype": "set DTYPE",
    "torch_dtype": "set DTYPE",
}


def override_config(config: Any, overrides: Mapping[str, Any]) -> None:
    """Change `config` in place. In a model with a vision tower, a name also reaches the language model."""
    for name, value in overrides.items():
        if name in _FIXED:
            raise ModelLoadError(f"HF_OVERRIDES cannot change {name}; {_FIXED[name]} instead")
        try:
            _override(config, name, value)
        except ModelLoadError:
            raise
        except Exception as error:  # transformers checks a value with errors of several kinds
            raise ModelLoadError(
                f"HF_OVERRIDES or ROPE_SCALING has a bad {name}: {summary(error)}"
            ) from error


def _override(config: Any, name: str, value: Any) -> None:
    text_config = config.get_text_config()
    if name in _ROPE_NAMES:
        _override_rope(text_config, value or {"rope_type": "default"})
    elif name == "rope_theta":
        _override_rope(text_config, {name: value})
    elif isinstance(getattr(config, name, None), PreTrainedConfig):
        override_config(getattr(config, name), value)
    else:
        owners = [each for each in (config, text_config) if hasattr(each, name)]
        if not owners and name not in _RERANKER_NAMES:
            logger.warning("HF_OVERRIDES sets %r, which the model's configuration does not have", name)
        for owner in owners or [config]:
            setattr(owner, name, value)


def _override_rope(config: Any, given: Mapping[str, Any]) -> None:
    current = getattr(config, "rope_parameters", None)
    if not current:
        raise ValueError("the model has no rotary embeddings to scale")
    has_layer_types = any(isinstance(value, dict) for value in current.values())
    if not has_layer_types:
        config.rope_parameters = _merged_rope(current, given)
    else:
        # A sliding window sees no further in a longer context, so only full attention is scaled.
        by_type = given if given.keys() <= current.keys() else {"full_attention": given}
        config.rope_parameters = current | {
            name: _merged_rope(current[name], by_type[name]) for name in by_type
        }
    if isinstance(given.get("factor"), str):
        raise ValueError("its factor must be a number")
    config.standardize_rope_params()
    config.validate_rope()


def _merged_rope(current: Mapping[str, Any], given: Mapping[str, Any]) -> dict[str, Any]:
    """transformers keeps `rope_theta` beside the scaling, so a plain replacement would lose it."""
    rope_type = given.get("rope_type", given.get("type", current["rope_type"]))
    if rope_type == current["rope_type"]:
        return {**current, **given}
    if rope_type not in ("default", *ROPE_INIT_FUNCTIONS):
        raise ValueError(f"rope_type must be one of {', '.join(ROPE_INIT_FUNCTIONS)}, not {rope_type!r}")
    basics = {name: current[name] for name in _ROPE_BASICS if name in current}
    return {**basics, **given, "rope_type": rope_type}
