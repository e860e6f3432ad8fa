"""Real architectures with tiny random weights, and a tokenizer for them. Nothing is downloaded."""

from pathlib import Path

import torch
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import AutoConfig, AutoModelForCausalLM, PreTrainedTokenizerFast

SPECIALS = ["<|endoftext|>", "<|im_start|>", "<|im_end|>"]
CHATML = (
    "{% for message in messages %}<|im_start|>{{ message.role }}\n{{ message.content }}<|im_end|>\n"
    "{% endfor %}{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
# Llama-3.1-8B's configuration, where it is not the default. Only for planning.
LLAMA_8B = {
    "vocab_size": 128_256,
    "intermediate_size": 14_336,
    "num_key_value_heads": 8,
    "max_position_embeddings": 131_072,
    "dtype": "bfloat16",
}

_COMMON = {
    "vocab_size": 272,  # wider than the tokenizer's 259
    "hidden_size": 64,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "initializer_range": 0.2,  # large enough that the next token depends on the whole context
    "tie_word_embeddings": False,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 0,
}
_DENSE = {"intermediate_size": 128, "max_position_embeddings": 2048}
_GROUPED = {**_DENSE, "num_key_value_heads": 2}
_GEMMA = {
    **_GROUPED,
    "head_dim": 32,
    "query_pre_attn_scalar": 24,
    "sliding_window": 24,
    "layer_types": ["sliding_attention", "full_attention"],
}
_EXPERTS = {"num_experts_per_tok": 2, "moe_intermediate_size": 32}
_HYBRID = {
    **_GROUPED,
    "num_hidden_layers": 3,
    "layer_types": ["linear_attention", "full_attention", "linear_attention"],
}
_DELTA = {
    **_HYBRID,
    "head_dim": 32,
    "linear_num_key_heads": 2,
    "linear_num_value_heads": 4,
    "linear_key_head_dim": 16,
    "linear_value_head_dim": 12,
}
_DELTA_EXPERTS = {**_DELTA, **_EXPERTS, "num_experts": 4, "shared_expert_intermediate_size": 48}
_LATENT = {
    **_DENSE,
    **_EXPERTS,
    "num_key_value_heads": 4,
    "n_routed_experts": 4,
    "n_group": 1,
    "topk_group": 1,
    "q_lora_rank": 24,
    "kv_lora_rank": 32,
    "qk_nope_head_dim": 16,
    "qk_rope_head_dim": 8,
}
_CONFIGS = {
    "llama": ("llama", {**_GROUPED, "tie_word_embeddings": True}),
    "mistral": ("mistral", {**_GROUPED, "sliding_window": 24}),
    "qwen2": ("qwen2", _GROUPED),
    "qwen3": ("qwen3", {**_GROUPED, "head_dim": 32}),
    "gemma2": ("gemma2", {**_GEMMA, "attn_logit_softcapping": 3.0, "final_logit_softcapping": 10.0}),
    "gemma3": ("gemma3_text", _GEMMA),
    "phi3": ("phi3", {**_GROUPED, "original_max_position_embeddings": 2048}),
    "mixtral": ("mixtral", {**_GROUPED, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "gpt_neox": ("gpt_neox", _DENSE),
    "gpt2": ("gpt2", {"n_positions": 2048, "tie_word_embeddings": True}),
    "qwen3_moe": ("qwen3_moe", {**_GROUPED, **_EXPERTS, "num_experts": 4}),
    "qwen3_5": ("qwen3_5_text", _DELTA),
    "qwen3_5_moe": ("qwen3_5_moe_text", {**_DELTA_EXPERTS, "num_experts": 5}),
    "qwen3_next": ("qwen3_next", _DELTA_EXPERTS),
    "lfm2": ("lfm2", {**_GROUPED, "layer_types": ["conv", "full_attention"], "conv_bias": True}),
    "granite4": (
        "granitemoehybrid",
        {
            **_HYBRID,
            "mamba_n_heads": 8,
            "mamba_d_state": 16,
            "mamba_chunk_size": 16,
            "num_local_experts": 4,
            "shared_intermediate_size": 48,
            "attention_multiplier": 0.25,
        },
    ),
    "nemotron_h": (
        "nemotron_h",
        {
            **_GROUPED,
            **_EXPERTS,
            "num_hidden_layers": 4,
            "layers_block_type": ["linear_attention", "moe", "full_attention", "mlp"],
            "head_dim": 16,
            "mamba_num_heads": 8,
            "mamba_head_dim": 16,
            "ssm_state_size": 16,
            "n_groups": 2,
            "chunk_size": 16,
            "n_routed_experts": 4,
            "moe_shared_expert_intermediate_size": 48,
        },
    ),
    "gpt_oss": ("gpt_oss", {**_GEMMA, "num_local_experts": 4, "num_experts_per_tok": 2}),
    "llama4": (
        "llama4_text",
        {
            **_GROUPED,
            "head_dim": 16,
            "intermediate_size_mlp": 96,
            "num_local_experts": 4,
            "no_rope_layers": [1, 0],
            "attention_chunk_size": 24,
            "floor_scale": 50,  # further than the load-time probe reaches
            "attn_scale": 2.0,
        },
    ),
    "gemma4": (
        "gemma4_text",
        {
            **_GEMMA,
            "num_hidden_layers": 4,
            "layer_types": ["sliding_attention", "full_attention"] * 2,
            "num_kv_shared_layers": 2,
            "head_dim": 16,
            "global_head_dim": 32,
            "num_global_key_value_heads": 1,
            "attention_k_eq_v": True,
            "vocab_size_per_layer_input": 272,
            "hidden_size_per_layer_input": 16,
        },
    ),
    "deepseek_v3": ("deepseek_v3", {**_LATENT, "v_head_dim": 12, "first_k_dense_replace": 1}),
    "glm4_moe_lite": ("glm4_moe_lite", {**_LATENT, "v_head_dim": 24}),
    "bloom": ("bloom", {}),
    "jamba": (
        "jamba",
        {
            **_GROUPED,
            "attn_layer_period": 2,
            "attn_layer_offset": 1,
            "num_experts": 1,
            "num_experts_per_tok": 1,
            "mamba_d_state": 4,
        },
    ),
}
FALLBACK_FAMILIES = ("bloom", "jamba")
EXPERT_FAMILIES = tuple(name for name, (_, sizes) in _CONFIGS.items() if any("experts" in it for it in sizes))
FAMILIES = tuple(family for family in _CONFIGS if family not in FALLBACK_FAMILIES)
# With recurrent layers, sinks, chunks, shared caches or latents.
NEWER_FAMILIES = FAMILIES[FAMILIES.index("qwen3_5") :]


def tiny_tokenizer():
    """The three special tokens, then one token for each byte."""
    pieces = [*SPECIALS, *sorted(pre_tokenizers.ByteLevel.alphabet())]
    backend = Tokenizer(models.BPE({piece: index for index, piece in enumerate(pieces)}, []))
    backend.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    backend.decoder = decoders.ByteLevel()
    backend.add_special_tokens(SPECIALS)
    return PreTrainedTokenizerFast(
        tokenizer_object=backend,
        pad_token=SPECIALS[0],
        bos_token=SPECIALS[1],
        eos_token=SPECIALS[2],
        chat_template=CHATML,
        model_max_length=2048,
    )


def save_tiny_model(folder, family="llama", **config_overrides) -> Path:
    """Write a float32 model of `family` and its tokenizer to `folder`; the same weights every time."""
    model_type, settings = _CONFIGS[family]
    config = AutoConfig.for_model(model_type, **{**_COMMON, **settings, **config_overrides})
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = AutoModelForCausalLM.from_config(config, dtype=torch.float32)
        # Biases start at zero and norms at one, which would hide a kernel that ignores them.
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    tiny_tokenizer().save_pretrained(folder)
    return Path(folder)


def save_with_huge_key_bias(folder) -> Path:
    """A Qwen2 whose first layer has a bias of 400 in a slowly turning channel of its last key head."""
    model = AutoModelForCausalLM.from_pretrained(save_tiny_model(folder, "qwen2"))
    with torch.no_grad():
        model.model.layers[0].self_attn.k_proj.bias[-1] = 400
    model.save_pretrained(folder)
    return Path(folder)
