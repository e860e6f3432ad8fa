"""Turns a GGUF file's metadata into the contents of a config.json.

transformers' own table leaves out rotary scaling, head sizes and experts' widths, and a model that lacks them
loads and then answers wrongly. So only architectures that were checked against their originals are served.
"""

import math
from collections.abc import Callable, Mapping
from typing import Any

from transformers.integrations.gguf import GGUF_CONFIG_ARCHS, get_gguf_config

from runner.checkpoint.storage.tensors import Stored
from runner.errors import ModelLoadError

Settings = dict[str, Any]
Tensors = Mapping[str, Stored]

# GGUF's names, and those in config.json.
_NAMES = {
    "context_length": "max_position_embeddings",
    "block_count": "num_hidden_layers",
    "embedding_length": "hidden_size",
    "feed_forward_length": "intermediate_size",
    "attention.head_count": "num_attention_heads",
    "attention.head_count_kv": "num_key_value_heads",
    "attention.key_length": "head_dim",
    "attention.layer_norm_rms_epsilon": "rms_norm_eps",
    "attention.sliding_window": "sliding_window",
    "attn_logit_softcapping": "attn_logit_softcapping",
    "final_logit_softcapping": "final_logit_softcapping",
    "expert_used_count": "num_experts_per_tok",
    "expert_feed_forward_length": "moe_intermediate_size",
    "expert_shared_feed_forward_length": "shared_expert_intermediate_size",
}
_ROPE_NAMES = {
    "rope.freq_base": "rope_theta",
    "rope.scaling.factor": "factor",
    "rope.scaling.original_context_length": "original_max_position_embeddings",
    "rope.scaling.yarn_attn_factor": "attention_factor",
    "rope.scaling.yarn_beta_fast": "beta_fast",
    "rope.scaling.yarn_beta_slow": "beta_slow",
    "rope.scaling.yarn_log_multiplier": "mscale_all_dim",
    "attention.temperature_scale": "llama_4_scaling_beta",
}


def read_settings(metadata: Mapping[str, Any], tensors: Tensors) -> Settings:
    architecture = metadata["general.architecture"]
    layers = metadata[f"{architecture}.block_count"]
    if not 0 < layers <= len(tensors):  # Building a model of billions of layers would never end.
        raise ValueError(f"its number of layers, {layers:,}")
    if architecture in GGUF_CONFIG_ARCHS:
        # transformers wants the number of tokens in place of their list.
        counted = {**metadata, "tokenizer.ggml.tokens": len(metadata["tokenizer.ggml.tokens"])}
        return dict(get_gguf_config(counted, tuple(tensors)))
    require_architecture(architecture)
    stated = {key.removeprefix(f"{architecture}."): value for key, value in metadata.items()}
    settings = {name: stated[key] for key, name in _NAMES.items() if stated.get(key)}
    settings |= {
        "rope_parameters": _rope(stated),
        "vocab_size": tensors["token_embd.weight"].shape[0],
        "tie_word_embeddings": "output.weight" not in tensors,
        "pad_token_id": None,
    }
    settings.setdefault("num_key_value_heads", settings["num_attention_heads"])
    settings.setdefault("head_dim", settings["hidden_size"] // settings["num_attention_heads"])
    return settings | _ARCHITECTURES[architecture](settings, stated, tensors)


def require_architecture(architecture: str) -> None:
    if architecture == "clip":
        raise ModelLoadError(
            "this GGUF file is a vision tower (mmproj), which is not supported; "
            "name the model's own file for text, or a copy in safetensors for images"
        )
    known = sorted({*_ARCHITECTURES, *GGUF_CONFIG_ARCHS})
    if architecture not in known:
        raise ModelLoadError(
            f"GGUF files of the architecture {architecture!r:.40} cannot be read, only those of "
            f"{', '.join(known)}; choose a copy of the model in safetensors"
        )


def _rope(stated: Settings) -> Settings:
    scaling = stated.get("rope.scaling.type", "none")
    defaults = {"rope_type": "default" if scaling == "none" else scaling, "rope_theta": 10_000.0}
    return defaults | {name: stated[key] for key, name in _ROPE_NAMES.items() if stated.get(key)}


# Each function below gives what its architecture adds to the common `settings`. `stated` is the metadata.


def _llama(settings: Settings, stated: Settings, tensors: Tensors) -> Settings:
    rope = settings["rope_parameters"]
    if "rope_freqs.weight" in tensors:
        rope |= _llama3_scaling(tensors["rope_freqs.weight"].read().tolist(), rope["rope_theta"])
    if stated.get("expert_count"):
        return {"model_type": "mixtral", "num_local_experts": stated["expert_count"]}
    if "llama_4_scaling_beta" in rope:
        return {"model_type": "ministral3", "rope_parameters": rope | {"mscale": 1.0}}
    return {"model_type": "llama", "attention_bias": "blk.0.attn_q.bias" in tensors}


def _llama3_scaling(divisors: list[float], theta: float) -> Settings:
    """Llama 3's settings, from the divisor that they gave each frequency, which is all that the file has.

    A frequency is kept if it makes more than `high` turns in the original context, and divided by the factor
    if fewer than `low`. In between, the share that is kept rises linearly, so two such points give both.
    """
    factor = max(divisors)
    if factor <= 1:
        return {}
    length, low, high = 8192, 1.0, 4.0
    points = []
    for index, divisor in enumerate(divisors):
        if 1 < divisor < factor:
            turns = length * theta ** (-index / len(divisors)) / math.tau
            points.append((turns, (factor / divisor - 1) / (factor - 1)))
    if len(points) > 1:
        (most_turns, most_kept), (fewest_turns, least_kept) = points[0], points[-1]
        width = (most_turns - fewest_turns) / (most_kept - least_kept)
        low = fewest_turns - least_kept * width
        high = low + width
    scaling = {"factor": factor, "low_freq_factor": low, "high_freq_factor": high}
    return {"rope_type": "llama3", "original_max_position_embeddings": length, **scaling}


def _phi3(settings: Settings, stated: Settings, tensors: Tensors) -> Settings:
    rope = settings["rope_parameters"]
    rope["partial_rotary_factor"] = stated["rope.dimension_count"] / settings["head_dim"]
    if "rope_factors_long.weight" in tensors:
        rope["rope_type"] = "longrope"
        for kind in ("long", "short"):
            rope[f"{kind}_factor"] = tensors[f"rope_factors_{kind}.weight"].read().tolist()
    original = rope.get("original_max_position_embeddings", settings["max_position_embeddings"])
    return {"model_type": "phi3", "original_max_position_embeddings": original}


def _qwen2_moe(settings: Settings, stated: Settings, tensors: Tensors) -> Settings:
    return {"model_type": "qwen2_moe", "num_experts": stated["expert_count"]}


def _qwen3_moe(settings: Settings, stated: Settings, tensors: Tensors) -> Settings:
    return {"model_type": "qwen3_moe", "num_experts": stated["expert_count"], "norm_topk_prob": True}


def _gemma2(settings: Settings, stated: Settings, tensors: Tensors) -> Settings:
    # The file does not state the attention's scale. Only the 27B models, of 46 and 62 layers, have their own.
    is_27b = settings["num_hidden_layers"] in (46, 62)
    scalar = settings["hidden_size"] // settings["num_attention_heads"] if is_27b else settings["head_dim"]
    return {"model_type": "gemma2", "query_pre_attn_scalar": scalar}


def _gemma3(settings: Settings, stated: Settings, tensors: Tensors) -> Settings:
    local = {"rope_type": "default", "rope_theta": stated.get("rope.freq_base_swa", 10_000.0)}
    return _gemma2(settings, stated, tensors) | {
        "model_type": "gemma3_text",
        "rope_parameters": {"full_attention": settings["rope_parameters"], "sliding_attention": local},
        "sliding_window_pattern": 6 if "sliding_window" in settings else 1,
    }


def _gemma4(settings: Settings, stated: Settings, tensors: Tensors) -> Settings:
    slides = stated["attention.sliding_window_pattern"]  # for each layer
    heads = _for_each_layer(settings["num_key_value_heads"], len(slides))
    widths = _for_each_layer(settings["intermediate_size"], len(slides))
    divisors = tensors["rope_freqs.weight"].read()  # Frequencies that do not rotate are divided away.
    rotating = float((divisors < 2).float().mean())
    full = settings["rope_parameters"] | {"rope_type": "proportional", "partial_rotary_factor": rotating}
    local = {"rope_type": "default", "rope_theta": stated["rope.freq_base_swa"]}
    first_full = slides.index(False)
    return {
        "model_type": "gemma4_text",
        "layer_types": ["sliding_attention" if it else "full_attention" for it in slides],
        "rope_parameters": {"full_attention": full, "sliding_attention": local},
        "head_dim": stated["attention.key_length_swa"],
        "global_head_dim": settings["head_dim"],
        "num_key_value_heads": heads[slides.index(True)],
        "num_global_key_value_heads": heads[first_full],
        "attention_k_eq_v": f"blk.{first_full}.attn_v.weight" not in tensors,
        "num_kv_shared_layers": stated.get("attention.shared_kv_layers", 0),
        "intermediate_size": widths[0],
        "use_double_wide_mlp": widths[-1] > widths[0],
        "hidden_size_per_layer_input": stated.get("embedding_length_per_layer_input", 0),
        "vocab_size_per_layer_input": settings["vocab_size"],
        "enable_moe_block": bool(stated.get("expert_count")),
        "num_experts": stated.get("expert_count"),
        "top_k_experts": stated.get("expert_used_count"),
    }


def _for_each_layer(value: int | list[int], layers: int) -> list[int]:
    return value if isinstance(value, list) else [value] * layers


def _gpt_oss(settings: Settings, stated: Settings, tensors: Tensors) -> Settings:
    settings["rope_parameters"]["truncate"] = False
    return {"model_type": "gpt_oss", "num_local_experts": stated["expert_count"]}


_ARCHITECTURES: Mapping[str, Callable[[Settings, Settings, Tensors], Settings]] = {
    "llama": _llama,
    "mistral3": _llama,
    "smollm3": lambda *_: {"model_type": "smollm3"},
    "qwen2": lambda *_: {"model_type": "qwen2"},
    "qwen3": lambda *_: {"model_type": "qwen3"},
    "qwen2moe": _qwen2_moe,
    "qwen3moe": _qwen3_moe,
    "phi3": _phi3,
    "gemma2": _gemma2,
    "gemma3": _gemma3,
    "gemma4": _gemma4,
    "gpt-oss": _gpt_oss,
}
