"""Writes a tiny random-weight checkpoint of an architecture, with each kind of layer that it has."""

import dataclasses
from pathlib import Path
from typing import Any

import torch
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import CONFIG_MAPPING, AutoModelForCausalLM, PreTrainedTokenizerFast

VOCABULARY = 256
WINDOW = 24
_MOST_PARAMETERS = 20_000_000

# A value, and the names that configurations give to that setting. A setting that is off stays off.
_SIZES = [
    (VOCABULARY, "vocab_size vocab_size_per_layer_input unpadded_vocab_size encoder_hash_byte_group_vocab"),
    (64, "hidden_size d_model n_embd emb_dim embedding_size embedding_dim word_embed_proj_dim lru_width"),
    (64, "input_embedding_size output_embedding_size ple_embed_dim ngram_vocab_size_base"),
    (96, "intermediate_size ffn_dim ffn_hidden_size decoder_ffn_dim encoder_ffn_dim d_inner dff dim_ff"),
    (96, "intermediate_size_mlp dense_intermediate_size first_dense_intermediate_size"),
    (32, "moe_intermediate_size shared_expert_intermediate_size shared_intermediate_size"),
    (32, "expert_ffn_hidden_size moe_shared_expert_intermediate_size shared_experts_intermediate_size"),
    (32, "mlp_only_intermediate_size q_lora_rank kv_lora_rank o_lora_rank router_hidden_size"),
    (4, "num_attention_heads n_head n_heads num_heads attention_heads num_kv_heads swa_num_attention_heads"),
    (4, "decoder_attention_heads encoder_attention_heads num_decoder_attention_heads"),
    (4, "num_encoder_attention_heads linear_num_value_heads linear_num_heads index_n_heads"),
    (2, "num_key_value_heads swa_num_key_value_heads linear_num_key_heads n_groups mamba_n_groups o_groups"),
    (16, "head_dim d_head dim_head kv_channels swa_head_dim v_head_dim qk_nope_head_dim index_head_dim"),
    (16, "linear_key_head_dim linear_value_head_dim linear_head_dim mamba_d_head mamba_head_dim"),
    (16, "mamba_d_state ssm_state_size state_size mamba_chunk_size chunk_size hidden_size_per_layer_input"),
    (16, "laurel_rank hc_lowrank indexer_head_dim"),
    (8, "qk_rope_head_dim rotary_dim mamba_n_heads mamba_num_heads mamba_dt_rank"),
    (128, "mamba_d_ssm"),
    (8, "num_experts num_local_experts n_routed_experts moe_num_experts zero_expert_num"),
    (2, "num_experts_per_tok num_experts_per_token moe_k moe_topk n_group num_expert_group"),
    (1, "topk_group first_k_dense_replace"),
    (2, "num_kv_shared_layers num_layers_per_stack n_input_layers n_recurrent_layers n_output_layers"),
    (WINDOW, "sliding_window attention_chunk_size window_size attention_window_size sliding_window_size"),
    (WINDOW, "local_attention floor_scale log_scaling_n_floor"),
]
_DEPTHS = "num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers num_decoder_layers"
_NEVER_OFF = {"head_dim", "num_key_value_heads", "num_experts_per_tok", "n_routed_experts"}
_TOKEN_IDS = {"pad_token_id": 0, "bos_token_id": 1, "eos_token_id": 2, "decoder_start_token_id": 1}

_TWO_KINDS = ["linear_attention", "full_attention"] * 2
# What the rules above get wrong, mostly because the default configuration has one kind of layer only.
_EXTRAS: dict[str, dict[str, Any]] = {
    "bamba": {"attn_layer_indices": [1, 3], "num_hidden_layers": 4},
    "granitemoehybrid": {"layer_types": _TWO_KINDS, "num_hidden_layers": 4},
    "lfm2": {"full_attn_idxs": [1, 3], "num_hidden_layers": 4},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2, "num_hidden_layers": 4},
    "mamba2": {"num_heads": 8},
    "gpt_neo": {"attention_types": [[["global", "local"], 2]], "num_layers": 4},
    "llama4_text": {"attn_scale": 2.0},
    "gemma4_text": {"global_head_dim": 32, "num_kv_shared_layers": 6, "num_hidden_layers": 12},
    "gemma4_unified_text": {"global_head_dim": 32},
    "dbrx": {"attn_config": {"kv_n_heads": 2, "rope_theta": 1e4, "clip_qkv": 8.0}, "n_heads": 4},
    "dory": {"num_hidden_layers": 6},
    "dots1": {"n_shared_experts": 1},
    "hrm_text": {"num_hidden_layers": 2, "num_layers_per_stack": None},
    "kolibri1_1": {"index_num_heads": 2, "num_hidden_layers": 50},
    "xmod": {"default_language": "en_XX"},
    "zamba": {"num_hidden_layers": 8, "attn_layer_period": 2, "attn_layer_offset": 1, "n_mamba_heads": 2},
    "zamba2": {"layers_block_type": ["linear_attention", "hybrid"] * 2, "num_hidden_layers": 4},
    "zaya": {"num_experts_per_tok": 1},
}


def write_tiny(model_type: str, folder: Path) -> None:
    """Raises, in any way, for an architecture that these rules do not shrink to a working model."""
    config = _shrunk(CONFIG_MAPPING[model_type]())
    with torch.device("meta"):
        if AutoModelForCausalLM.from_config(config).num_parameters() > _MOST_PARAMETERS:
            raise ValueError("it stays too large")
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.float32).requires_grad_(False)
    # Many weights start at 0 or 1, or so small that the next token would ignore the context.
    for parameter in model.parameters():
        parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    words = Tokenizer(models.WordLevel({f"w{index}": index for index in range(VOCABULARY)}, "w0"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    PreTrainedTokenizerFast(tokenizer_object=words, eos_token="w2").save_pretrained(folder)


def _shrunk(default: Any) -> Any:
    """Built again from its class, so that what follows from the sizes is worked out again."""
    own = vars(default)
    declared = {field.name for field in dataclasses.fields(default)}
    settings: dict[str, Any] = {
        name: value
        for value, names in _SIZES
        for name in declared.intersection(names.split())
        if own.get(name) or name in _NEVER_OFF
    }
    settings |= {name: token for name, token in _TOKEN_IDS.items() if own.get(name) is not None}
    settings |= {name: _depth(own) for name in _DEPTHS.split() if own.get(name) and name in declared}
    settings |= {"is_decoder": True} if "is_decoder" in own else {}
    if "kv_lora_rank" in settings:  # latent attention has a key for each head, and rotates a part of it
        settings |= {"num_key_value_heads": 4} | ({"head_dim": 8} if "head_dim" in settings else {})
    for name in default.sub_configs:
        if own.get(name) is not None:
            settings[name] = _shrunk(own[name]).to_dict()
    return type(default)(**settings | _EXTRAS.get(default.model_type, {}))


def _depth(own: dict[str, Any]) -> int:
    """Enough layers to have each kind; twice over where later layers share the earlier ones' cache."""
    kinds = own.get("layer_types") or own.get("layers_block_type") or [None]
    depth = max(4, 1 + max(map(kinds.index, kinds)), own.get("attn_layer_offset", 0) + 1)
    return 2 * depth if own.get("num_kv_shared_layers") else depth
