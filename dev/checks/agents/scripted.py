"""A real, one-layer GPT-2 whose weights make it follow a script, after a prompt of any length.

A script maps cues to replies. The model writes the reply of the last-listed cue that its prompt holds, so it
reaches its final answer only if each tool's result has reached the prompt.

Each cue is one token and each reply two, and each of those has a dimension of the hidden state to itself.
The one attention head finds the cue, and adds its dimension. The output layer then maps a cue to its reply's
first half, that half to the second, and the second to the end.
"""

from collections.abc import Mapping
from pathlib import Path
from typing import Any

import torch
from transformers import AddedToken, GPT2Config, GPT2LMHeadModel
from transformers.utils import logging

_WIDTH = 32
_CONTEXT = 65_536
_SURE = 40.0  # a lead in logits or in attention scores that leaves nothing to chance


def save_scripted_model(folder: Path, tokenizer: Any, script: Mapping[str, str]) -> Path:
    """`tokenizer` is changed: it gains the script's tokens, and those of a thought."""
    halves = [(reply[: len(reply) // 2], reply[len(reply) // 2 :]) for reply in script.values()]
    texts = [*script, *(half for pair in halves for half in pair)]
    if len(set(texts)) < len(texts):
        raise ValueError("each cue, and each half of a reply, must differ from the others")
    tokenizer.add_tokens([AddedToken(text, normalized=False) for text in ("<think>", "</think>", *texts)])
    token = {text: tokenizer.convert_tokens_to_ids(text) for text in texts}
    dimension = {text: index for index, text in enumerate(texts, 1)}  # all other tokens share dimension 0
    end = tokenizer.eos_token_id

    model = _blank_model(len(tokenizer), end)
    embeddings, output = model.transformer.wte.weight, model.lm_head.weight
    attention = model.transformer.h[0].attn
    _, keys, values = attention.c_attn.weight.split(_WIDTH, dim=1)  # each [hidden, head_dim]
    embeddings[:, 0] = 1
    for text in texts:
        embeddings[token[text]] = torch.eye(_WIDTH)[dimension[text]]
    attention.c_attn.bias[0] = 1  # every position's query
    attention.c_proj.weight.copy_(torch.eye(_WIDTH))
    output[end, 0] = _SURE / 4  # with no cue, the reply is empty
    for rank, (cue, (first, second)) in enumerate(zip(script, halves, strict=True), 1):
        keys[dimension[cue], 0] = _SURE * rank
        values[dimension[cue], dimension[cue]] = _WIDTH**-0.5  # undoes the layer norm's gain
        output[token[first], dimension[cue]] = _SURE
        output[token[second], dimension[first]] = 2 * _SURE
        output[end, dimension[second]] = 2 * _SURE
    logging.disable_progress_bar()
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return folder


def _blank_model(vocab_size: int, end: int) -> Any:
    """All its weights are zero, but for the layer norms'."""
    sizes = {"n_embd": _WIDTH, "n_layer": 1, "n_head": 1, "n_positions": _CONTEXT, "vocab_size": vocab_size}
    config = GPT2Config(**sizes, tie_word_embeddings=False, bos_token_id=end, eos_token_id=end)
    model = GPT2LMHeadModel(config).requires_grad_(False)
    for name, weight in model.named_parameters():
        if "ln_" not in name:
            weight.zero_()
    return model
