"""Writes a model with random weights, for measuring and checking a machine with nothing downloaded."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any

import torch
import transformers
from tokenizers import Tokenizer, decoders, models, pre_tokenizers

from runner.checkpoint.pretrained import BUILD_LOCK


@dataclass(frozen=True, kw_only=True)
class ModelShape:
    """Llama's architecture, or with `experts` Qwen3's mixture, in which a token takes an eighth of them."""

    layers: int
    heads: int
    kv_heads: int
    hidden: int
    intermediate: int
    vocab: int
    experts: int = 0


def save_random_model(folder: str | Path, shape: ModelShape, device: str = "cpu") -> None:
    """In bfloat16, the same at every call. Token N is the word `wN`, and no token ends a reply."""
    mixture: dict[str, Any] = {
        "num_experts": shape.experts,
        "num_experts_per_tok": max(2, shape.experts // 8),
        "moe_intermediate_size": shape.intermediate,
    }
    config = transformers.AutoConfig.for_model(
        "qwen3_moe" if shape.experts else "llama",
        num_hidden_layers=shape.layers,
        num_attention_heads=shape.heads,
        num_key_value_heads=shape.kv_heads,
        hidden_size=shape.hidden,
        intermediate_size=shape.intermediate,
        vocab_size=shape.vocab,
        max_position_embeddings=8192,
        eos_token_id=None,
        **(mixture if shape.experts else {}),
    )
    with BUILD_LOCK, torch.random.fork_rng(devices=[]), torch.device(device):
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    _word_tokenizer(shape.vocab).save_pretrained(folder)


def _word_tokenizer(size: int) -> Any:
    words = Tokenizer(models.WordLevel({f"▁w{token}": token for token in range(size)}, "▁w0"))
    words.pre_tokenizer = pre_tokenizers.Metaspace()
    words.decoder = decoders.Metaspace()
    template = "{{ messages | map(attribute='content') | join(' ') }}"
    return transformers.PreTrainedTokenizerFast(tokenizer_object=words, chat_template=template)
