"""Writes a model with random weights, for measuring and checking a machine with nothing downloaded."""

from collections.abc import Sequence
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


def save_random_model(folder: str | Path, shape: ModelShape) -> None:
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
    with BUILD_LOCK, torch.random.fork_rng(devices=[]), torch.device("cpu"):
        torch.manual_seed(0)
        transformers.AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    save_word_tokenizer(folder, [f"w{token}" for token in range(shape.vocab)])


def save_word_tokenizer(folder: str | Path, words: Sequence[str]) -> None:
    """Each word is one token, and any other word is the first of them."""
    vocabulary = {f"▁{word}": token for token, word in enumerate(words)}
    tokenizer = Tokenizer(models.WordLevel(vocabulary, unk_token=f"▁{words[0]}"))
    tokenizer.pre_tokenizer = pre_tokenizers.Metaspace()
    tokenizer.decoder = decoders.Metaspace()
    template = "{{ messages | map(attribute='content') | join(' ') }}"
    fast = transformers.PreTrainedTokenizerFast(tokenizer_object=tokenizer, chat_template=template)
    fast.save_pretrained(folder)
