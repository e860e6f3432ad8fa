"""Tiny embedding models and rerankers, and what plain transformers computes with them."""

import json
from pathlib import Path

import torch
from tokenizers import processors
from transformers import (
    AutoConfig,
    AutoModel,
    AutoModelForCausalLM,
    AutoModelForSequenceClassification,
    AutoModelForTextEncoding,
    AutoTokenizer,
)

from tests.tiny import SPECIALS, tiny_tokenizer

LIMIT = 96
TEXTS = [
    "Rivers run to the sea.",
    "é",
    "A longer sentence, which has to be read in several chunks when steps are small.",
    "Snow.",
    "The baker opens at six, and closes at noon.",
    "Rivers run to the lake.",
]
QUERY = "Where to?"
RERANK_TEMPLATE = (
    "{% for message in messages %}{{ message.role[0] }}:{{ message.content }}\n{% endfor %}<|im_end|>verdict:"
)

_COMMON = {
    "vocab_size": 272,
    "hidden_size": 64,
    "intermediate_size": 96,
    "num_hidden_layers": 2,
    "num_attention_heads": 4,
    "max_position_embeddings": 128,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 1,
    "eos_token_id": 2,
}
_GROUPED = {"num_key_value_heads": 2, "head_dim": 16}
ENCODERS = {
    "bert": {},
    "xlm-roberta": {"type_vocab_size": 1},
    "mpnet": {},
    "modernbert": {
        "local_attention": 16,
        "global_attn_every_n_layers": 2,
        "cls_token_id": 1,
        "sep_token_id": 2,
    },
    "t5": {"d_kv": 16, "d_ff": 96},
    "gemma3_text": {**_GROUPED, "use_bidirectional_attention": True, "sliding_window": 16},
}
_FAMILIES = ENCODERS | {
    "qwen3": {**_GROUPED, "tie_word_embeddings": True},
    "bloom": {},
    "convbert": {"embedding_size": 64},
}


def save_network(folder, family, auto_class=None, **overrides) -> Path:
    """A model and its tokenizer, with none of sentence-transformers' files; the same weights every time."""
    config = AutoConfig.for_model(family, **_COMMON | _FAMILIES[family] | overrides)
    with torch.random.fork_rng(devices=[]), torch.no_grad():
        torch.manual_seed(0)
        model = (auto_class or _base_class(config)).from_config(config, dtype=torch.float32)
        for parameter in model.parameters():
            if parameter.ndim == 1:
                parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    _tokenizer(family).save_pretrained(folder)
    return Path(folder)


def save_embedder(
    folder, family="bert", pooling=None, *, layers=("Normalize",), auto_class=None, **overrides
):
    save_network(folder, family, auto_class, **overrides)
    write_modules(folder, "Pooling", *layers)
    write_json(folder / "1_Pooling/config.json", pooling or {"pooling_mode_mean_tokens": True})
    write_json(folder / "sentence_bert_config.json", {"max_seq_length": LIMIT})
    return folder


def save_decoder_embedder(folder, mode="lasttoken", **overrides):
    return save_embedder(folder, "qwen3", {"pooling_mode": mode}, **overrides)


def save_reranker(folder, family="bert", **overrides):
    return save_network(folder, family, AutoModelForSequenceClassification, **{"num_labels": 1} | overrides)


def save_yes_no_reranker(folder):
    """As Qwen3-Reranker: a language model, whose score is the logit of "y" less that of "n"."""
    save_network(folder, "qwen3", AutoModelForCausalLM)
    (folder / "chat_template.jinja").write_text(RERANK_TEMPLATE)
    yes, no = AutoTokenizer.from_pretrained(folder).convert_tokens_to_ids(["y", "n"])
    write_modules(folder, "LogitScore")
    write_json(folder / "1_LogitScore/config.json", {"true_token_id": yes, "false_token_id": no})
    write_json(folder / "sentence_bert_config.json", {"modality_config": {"text": {}, "message": {}}})
    write_json(folder / "config_sentence_transformers.json", {"model_type": "CrossEncoder"})
    return folder


def write_modules(folder, *kinds):
    modules = [{"path": "", "type": "sentence_transformers.models.Transformer"}]
    for number, kind in enumerate(kinds, 1):
        modules.append({"path": f"{number}_{kind}", "type": f"sentence_transformers.models.{kind}"})
    write_json(folder / "modules.json", modules)


def write_json(path, value):
    path.parent.mkdir(exist_ok=True)
    path.write_text(json.dumps(value))


@torch.inference_mode()
def own_hidden_states(folder, texts, **tokenizing):
    """[tokens, hidden] for each text, alone."""
    model = _base_class(AutoConfig.from_pretrained(folder)).from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    return [
        model(**tokenizer(text, return_tensors="pt", **tokenizing)).last_hidden_state[0] for text in texts
    ]


def own_embeddings(folder, texts, pool=lambda states: states.mean(0), **tokenizing):
    pooled = torch.stack([pool(states) for states in own_hidden_states(folder, texts, **tokenizing)])
    return torch.nn.functional.normalize(pooled).numpy()


@torch.inference_mode()
def own_logits(folder, query, documents, **tokenizing):
    model = AutoModelForSequenceClassification.from_pretrained(folder)
    tokenizer = AutoTokenizer.from_pretrained(folder)
    pairs = (tokenizer(query, document, return_tensors="pt", **tokenizing) for document in documents)
    return torch.stack([model(**pair).logits[0, 0] for pair in pairs])


def _base_class(config):
    return AutoModelForTextEncoding if config.model_type == "t5" else AutoModel


def _tokenizer(family):
    tokenizer = tiny_tokenizer()
    tokenizer.model_max_length, tokenizer.chat_template = LIMIT, None
    if family not in ("qwen3", "bloom"):
        _, start, end = SPECIALS
        tokenizer.backend_tokenizer.post_processor = processors.TemplateProcessing(
            single=f"{start} $A {end}",
            pair=f"{start} $A {end} $B:1 {end}:1",
            special_tokens=[(start, 1), (end, 2)],
        )
    has_types = family == "bert"
    names = ["input_ids", "attention_mask", *["token_type_ids"] * has_types]
    tokenizer.init_kwargs["model_input_names"] = tokenizer.model_input_names = names
    return tokenizer
