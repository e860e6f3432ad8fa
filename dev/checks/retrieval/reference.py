"""Runs beside sentence-transformers: has it save tiny models, and notes its results for each model."""

import json
import sys
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from sentence_transformers import CrossEncoder, SentenceTransformer
from sentence_transformers.sentence_transformer.modules import (
    Dense,
    LayerNorm,
    Normalize,
    Pooling,
    Transformer,
)

from dev.checks.retrieval.texts import EMBEDDERS, QUERY, RERANKER, TEXTS

_WORD_PIECES, _DECODERS = EMBEDDERS[0], "HuggingFaceTB/SmolLM2-135M-Instruct"  # whose tokenizers are used
_TOKENIZERS = {
    "xlm-roberta": "FacebookAI/xlm-roberta-base",
    "mpnet": "sentence-transformers/all-mpnet-base-v2",
    "qwen3": _DECODERS,
}
_SIZES = {"hidden_size": 64, "intermediate_size": 96, "num_hidden_layers": 3, "num_attention_heads": 4}
_OWN_SIZES = {"qwen3": {"num_key_value_heads": 2, "head_dim": 16}, "modernbert": {"local_attention": 16}}
_LIMIT = 120
_PROMPTS: dict[str, Any] = {"prompts": {"query": "Find what answers this: "}, "default_prompt_name": "query"}
_RERANK_TEMPLATE = (
    "<|im_start|>user\n{% for message in messages %}<{{ message.role }}>: {{ message.content }}\n{% endfor %}"
    "<|im_end|>\n<|im_start|>assistant\n"
)


def network(folder: Path, family: str, auto_class: Any, template: str | None = None, **settings: Any) -> str:
    tokenizer = transformers.AutoTokenizer.from_pretrained(_TOKENIZERS.get(family, _WORD_PIECES))
    tokenizer.chat_template, tokenizer.model_max_length = template, _LIMIT
    if family == "modernbert":
        tokenizer.init_kwargs["model_input_names"] = ["input_ids", "attention_mask"]
    sizes = _SIZES | _OWN_SIZES.get(family, {}) | {"vocab_size": len(tokenizer), "initializer_range": 0.2}
    config = transformers.AutoConfig.for_model(
        family, pad_token_id=tokenizer.pad_token_id, **sizes, **settings
    )
    torch.manual_seed(0)
    auto_class.from_config(config).save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    return str(folder)


def tiny_models(folder: Path) -> Iterator[tuple[str, Any]]:
    def embedder(family: str, *modules: Any, template: str | None = None, **settings: Any) -> Any:
        transformer = Transformer(network(folder, family, transformers.AutoModel, template))
        return SentenceTransformer(modules=[transformer, *modules], **settings)

    def classifier(family: str, **settings: Any) -> Any:
        auto_class = transformers.AutoModelForSequenceClassification
        return CrossEncoder(network(folder, family, auto_class, num_labels=1), **settings)

    several = Pooling(64, ("max", "weightedmean", "mean_sqrt_len_tokens"), include_prompt=False)
    dense = Dense(192, 32, use_residual=True)
    yield "ModernBERT, CLS", embedder("modernbert", Pooling(64, "cls"), Normalize())
    yield "XLM-R, mean", embedder("xlm-roberta", Pooling(64, "mean"))
    yield "MPNet, three modes, dense", embedder("mpnet", several, dense, LayerNorm(32), **_PROMPTS)
    yield "Qwen3, last token", embedder("qwen3", Pooling(64, "lasttoken"), Normalize(), **_PROMPTS)
    yield "Qwen3, mean, template", embedder("qwen3", Pooling(64, "mean"), template=_RERANK_TEMPLATE)
    yield "ModernBERT, classifier", classifier("modernbert")
    yield "XLM-R, classifier", classifier("xlm-roberta", activation_fn=torch.nn.Identity())
    yield "Qwen3, classifier", classifier("qwen3")
    language_model = network(folder, "qwen3", transformers.AutoModelForCausalLM, _RERANK_TEMPLATE)
    yield "Qwen3, yes or no", CrossEncoder(language_model, **_PROMPTS)
    transformer = Transformer(network(folder, "modernbert", transformers.AutoModel))
    head = [Pooling(64, "cls"), Dense(64, 1, activation_function=None, module_output_name="scores")]
    yield "ModernBERT, pooled score", CrossEncoder(modules=[transformer, *head])


def results(model: Any) -> list[Any]:
    if isinstance(model, CrossEncoder):
        return [[score] for score in model.predict([(QUERY, text) for text in TEXTS]).tolist()]
    return list(model.encode(TEXTS).tolist())


def main(folder: Path) -> None:
    cases = [(name, name, results(SentenceTransformer(name))) for name in EMBEDDERS]
    cases.append((RERANKER, RERANKER, results(CrossEncoder(RERANKER))))
    for number, (name, model) in enumerate(tiny_models(folder / "network")):
        saved = str(folder / str(number))
        model.save(saved, create_model_card=False)
        cases.append((f"Tiny {name}", saved, results(type(model)(saved))))
    (folder / "cases.json").write_text(json.dumps(cases))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
