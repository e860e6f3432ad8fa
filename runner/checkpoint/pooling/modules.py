"""Reads the files that sentence-transformers keeps beside a model, in their old and new forms."""

from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path
from typing import Any

from torch import nn

from runner.checkpoint.pooling.layers import Dense, LogitScore, Normalize, VectorNorm, named_activation
from runner.checkpoint.pooling.modes import MODES
from runner.checkpoint.pooling.pooler import Pooler
from runner.checkpoint.storage.files import MODULES, read_json, read_json_list
from runner.text.inputs.settings import TextSettings

_MODEL_SETTINGS = "config_sentence_transformers.json"
# The older form has a switch for each mode. Several are joined in this order.
_MODE_SWITCHES = {
    "pooling_mode_cls_token": "cls",
    "pooling_mode_max_tokens": "max",
    "pooling_mode_mean_tokens": "mean",
    "pooling_mode_mean_sqrt_len_tokens": "mean_sqrt_len_tokens",
    "pooling_mode_weightedmean_tokens": "weightedmean",
    "pooling_mode_lasttoken": "lasttoken",
}


def read_modules(folder: Path, config: Any) -> Pooler:
    """What the modules after the transformer do. Raises ValueError for one that cannot be served."""
    is_cross_encoder = read_json(folder / _MODEL_SETTINGS).get("model_type") == "CrossEncoder"
    pooler = Pooler(task="rerank" if is_cross_encoder else "embed")
    layers: list[nn.Module] = []
    for module in read_json_list(folder / MODULES):
        kind, path = _kind_and_path(module, folder)
        match kind:
            case "Transformer" | "Dropout":
                pass
            case "Pooling":
                pooler = _with_modes(pooler, _settings(path))
            case "Dense":
                layers.append(Dense(path))
            case "LayerNorm":
                layers.append(VectorNorm(path))
            case "Normalize":
                layers.append(Normalize())
            case "LogitScore":
                settings = _settings(path)
                layers.append(LogitScore(settings["true_token_id"], settings.get("false_token_id")))
            case _:
                raise ValueError(f"its {kind:.80} module is not supported")

    if is_cross_encoder:
        return replace(pooler, layers=nn.Sequential(*layers), activation=score_activation(folder, config))
    if not pooler.modes:
        raise ValueError("it has no Pooling module, so it does not give one vector for each text")
    if layers and isinstance(layers[-1], Normalize):
        pooler = replace(pooler, activation=layers.pop())
    return replace(pooler, layers=nn.Sequential(*layers))


def score_activation(folder: Path, config: Any) -> nn.Module:
    """A cross-encoder's. Three generations of the library each state it in a place of their own."""
    stated = (
        read_json(folder / _MODEL_SETTINGS).get("activation_fn")
        or getattr(config, "sentence_transformers", {}).get("activation_fn")
        or getattr(config, "sbert_ce_default_activation_function", None)
    )
    return named_activation(stated) if stated else nn.Sigmoid()


def stated_dimensions(folder: Path) -> int | None:
    """A Matryoshka model may be saved with its embeddings cut short."""
    return read_json(folder / _MODEL_SETTINGS).get("truncate_dim")


def read_text_settings(folder: Path, tokenizer: Any) -> TextSettings:
    model = read_json(folder / _MODEL_SETTINGS)
    transformer = _transformer_settings(folder)
    processing = transformer.get("processing_kwargs") or {}
    max_length = (
        processing.get("text", {}).get("max_length")
        or transformer.get("max_seq_length")
        or tokenizer.model_max_length
    )
    prompts = model.get("prompts") or {}
    # With no modules listed, the library uses whatever chat template the tokenizer has.
    takes_messages = "message" in transformer.get("modality_config", {}) or not (folder / MODULES).is_file()
    return TextSettings(
        max_length=int(max_length),
        lower_case=bool(transformer.get("do_lower_case")),
        prompts={name: prompt or "" for name, prompt in prompts.items()},
        default_prompt=prompts.get(model.get("default_prompt_name")) or "",
        uses_template=takes_messages,
        template_options=processing.get("chat_template") or {},
    )


def _transformer_settings(folder: Path) -> dict[str, Any]:
    """The oldest models name the file after their architecture."""
    paths = [folder / "sentence_bert_config.json", *folder.glob("sentence_*_config.json")]
    return next(filter(None, map(read_json, paths)), {})


def _kind_and_path(module: Mapping[str, Any], folder: Path) -> tuple[str, Path]:
    """A class from another package keeps its whole name, so that it passes for none of the library's."""
    kind, path = module["type"], Path(module["path"])
    if path.is_absolute() or ".." in path.parts:
        raise ValueError(f"{MODULES} names {module['path']!r:.80}, outside its folder")
    if kind.startswith("sentence_transformers."):
        kind = kind.rpartition(".")[2]
    return kind, folder / path


def _settings(module: Path) -> dict[str, Any]:
    if not (module / "config.json").is_file():
        raise ValueError(f"{module.name}/config.json is missing; copy or download the model again")
    return read_json(module / "config.json")


def _with_modes(pooler: Pooler, settings: Mapping[str, Any]) -> Pooler:
    switched_on = [mode for switch, mode in _MODE_SWITCHES.items() if settings.get(switch)]
    stated = settings.get("pooling_mode") or switched_on or "mean"
    modes = (stated,) if isinstance(stated, str) else tuple(stated)
    for mode in modes:
        if mode not in MODES:
            raise ValueError(f"its pooling mode, {mode!r:.40}, is none of {', '.join(MODES)}")
    return replace(pooler, modes=modes, includes_prompt=settings.get("include_prompt", True))
