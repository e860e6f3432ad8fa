"""The files of a model, which is a folder or a GGUF file: which are needed, and whether all are there."""

import json
import re
from collections.abc import Collection
from fnmatch import fnmatch
from pathlib import Path
from typing import Any

from runner.errors import ModelLoadError, summary

WEIGHTS = ("model.safetensors", "pytorch_model.bin")  # in transformers' order of preference
ADAPTER_CONFIG = "adapter_config.json"
MODELOPT_CONFIG = "hf_quant_config.json"
MODULES = "modules.json"
# sentence-transformers' own. Each module after the transformer has a numbered folder.
POOLING_FILES = (
    MODULES,
    "config_sentence_transformers.json",
    "sentence_*_config.json",
    "[0-9]*_*/config.json",
    *(f"[0-9]*_{module}/{name}" for module in ("Dense", "LayerNorm") for name in WEIGHTS),
)
IMAGE_PROCESSOR_FILES = ("preprocessor_config.json", "processor_config.json")
USUAL_GGUF = "Q4_K_M"
_ADAPTER_WEIGHTS = ("adapter_model.safetensors", "adapter_model.bin")
_VOCABULARIES = ("tokenizer.json", "tokenizer.model", "tekken.json", "vocab.json", "vocab.txt", "*.tiktoken")
_SETTINGS = (
    "config.json",
    ADAPTER_CONFIG,
    MODELOPT_CONFIG,
    "generation_config.json",
    "tokenizer_config.json",
    "special_tokens_map.json",
    "added_tokens.json",
    "merges.txt",
    "chat_template.*",
    "additional_chat_templates/*.jinja",
    *POOLING_FILES,
    *IMAGE_PROCESSOR_FILES,
)
_GGUF_PART = re.compile(r"-(\d{5})-of-(\d{5})(?=\.gguf$)", re.IGNORECASE)
_GGUF_DRAFTS = ("mtp", "eagle3", "dflash", "dspark")  # for speculative decoding
# GGUF files that go with a model, and are none themselves: a vision tower, an importance matrix, a draft.
GGUF_COMPANIONS = [
    "*[mM][mM][pP][rR][oO][jJ]*",
    *(f"{start}imatrix.gguf" for start in ("", "*.", "*/")),
    *(f"{start}{draft}-*" for start in ("", "*/") for draft in _GGUF_DRAFTS),
]
# Chosen only if no plainer file has the same type: Unsloth's variant, and a model that includes its draft.
_GGUF_VARIANTS = ("UD-", rf"(?i)(^|[-._/])({'|'.join(_GGUF_DRAFTS)})[-._/]")


def small_files(listing: Collection[str], *, with_code: bool) -> list[str]:
    """Of a repository's files, those that serving reads, but for the weights. One may be their index."""
    patterns = [*_SETTINGS, *_VOCABULARIES, *(["*.py"] if with_code else [])]
    weights = _weights_name(listing)
    if weights and weights not in listing:
        patterns.append(f"{weights}.index.json")
    return [name for name in listing if any(_matches(name, pattern) for pattern in patterns)]


def large_files(listing: Collection[str], folder: Path) -> list[str]:
    """One format of weights, and an adapter's. `folder` holds the small files."""
    weights = _weights_name(listing)
    names = []
    if weights and weights in listing:
        names = [weights]
    elif weights:
        names = _shards(folder / f"{weights}.index.json")
    adapter = [name for name in _ADAPTER_WEIGHTS if name in listing][:1]
    return [name for name in (*names, *adapter) if name in listing]


def choose_gguf(listing: Collection[str], tag: str | None, place: str) -> str | None:
    """The GGUF file that `tag` names, or its first part. With no tag, other weights come first."""
    if not tag and (_weights_name(listing) or ADAPTER_CONFIG in listing):
        return None
    files = [
        name for name in listing if is_gguf(name) and not any(fnmatch(name, it) for it in GGUF_COMPANIONS)
    ]
    models = {_GGUF_PART.sub(r"-00001-of-\2", name) for name in files}
    if not tag and len(models) < 2:
        return next(iter(models), None)
    wanted = tag or USUAL_GGUF
    found = [name for name in models if re.search(rf"(?i)(^|[-._/]){re.escape(wanted)}([-.]|$)", name)]
    for variant in _GGUF_VARIANTS:
        plainer = [name for name in found if not re.search(variant, name)]
        found = plainer or found
    if len(found) != 1:
        others = ", ".join(sorted(found or models)[:30]) or "none"
        raise ModelLoadError(
            f"{place} has {len(found) or 'no'} GGUF files for {wanted!r}; "
            f"put a type or a file's name after a colon (it has {others})"
        )
    return found[0]


def is_usual_gguf(name: str) -> bool:
    """Whether no other GGUF file of its repository would be chosen before it, given no tag."""
    is_variant = any(re.search(variant, name) for variant in _GGUF_VARIANTS)
    return name.endswith(f"{USUAL_GGUF}.gguf") and not is_variant


def is_gguf(name: str | Path) -> bool:
    return str(name).lower().endswith(".gguf")


def gguf_parts(name: str) -> list[str]:
    """Every file of the model that `name` is one of."""
    part = _GGUF_PART.search(name)
    if not part:
        return [name]
    count = part[2]
    return [_GGUF_PART.sub(f"-{number:05}-of-{count}", name) for number in range(1, int(count) + 1)]


def model_in(folder: Path, tag: str | None) -> Path:
    """`folder` itself, or the GGUF file in it that is meant."""
    paths = (*folder.glob("*"), *folder.glob("*/*.gguf"))
    name = choose_gguf([str(path.relative_to(folder)) for path in paths], tag, str(folder))
    return folder / name if name else folder


def weight_files(model: Path) -> list[Path]:
    """The files that should hold the weights; they may be absent."""
    if is_gguf(model) and not model.is_dir():
        return [model.with_name(name) for name in gguf_parts(model.name)]
    for name in WEIGHTS:
        if (model / name).is_file():
            return [model / name]
        index = model / f"{name}.index.json"
        if index.is_file():
            return [model / shard for shard in _shards(index)]
    return [model / WEIGHTS[0]]


def adapter_files(model: Path) -> list[Path]:
    """An adapter's configuration and weights, if `model` has either."""
    weights = next((model / name for name in _ADAPTER_WEIGHTS if (model / name).is_file()), None)
    if weights or (model / ADAPTER_CONFIG).is_file():
        return [model / ADAPTER_CONFIG, weights or model / _ADAPTER_WEIGHTS[0]]
    return []


def adapter_base(model: Path) -> tuple[str, str | None] | None:
    """The name and revision of the base model, if `model` is an adapter that does not have it beside it."""
    if not _is_adapter_alone(model):
        return None
    settings = read_json(model / ADAPTER_CONFIG)
    base = settings.get("base_model_name_or_path")
    if not base or not isinstance(base, str):
        raise ModelLoadError(f"the adapter in {model} names no base model; set its base_model_name_or_path")
    return base, settings.get("revision")


def quantization_settings(folder: Path, tensor_names: Collection[str]) -> Any:
    """The model's `quantization_config`, if it has one. `tensor_names` is empty if they are not known."""
    settings = _stated_quantization(folder)
    if not settings and may_need_modelopt_config(folder, tensor_names):
        settings = read_json(folder / MODELOPT_CONFIG)
        if not settings.get("quantization", {}).get("quant_algo"):  # Only the KV cache is quantised.
            return None
    if settings and "quant_method" not in settings:
        modelopt = settings.get("quantization", settings)
        if "quant_algo" in modelopt:
            return {"quant_method": "modelopt", **modelopt}
    return settings


def may_need_modelopt_config(folder: Path, tensor_names: Collection[str]) -> bool:
    """That file counts only where config.json states no scheme. Unquantised copies of a model may keep it."""
    has_scales = any(name.endswith("weight_scale") for name in tensor_names)
    return (has_scales or not tensor_names) and not _stated_quantization(folder)


def indexed_tensors(folder: Path) -> list[str]:
    """The names of a sharded model's tensors, which are known before its shards are downloaded."""
    return list(read_json(folder / f"{WEIGHTS[0]}.index.json").get("weight_map") or ())


def is_placeholder(path: Path) -> bool:
    """A preview of a model has only its weights' headers. A pickle has none, so it is left empty."""
    return path.suffix == ".bin" and not path.stat().st_size


def has_vocabulary(folder: Path) -> bool:
    return any(path.is_file() for pattern in _VOCABULARIES for path in folder.glob(pattern))


def missing_files(model: Path) -> list[str]:
    """What `model` lacks, of the files without which it cannot start."""
    if is_gguf(model) and not model.is_dir():
        return [path.name for path in weight_files(model) if not path.is_file()]
    missing = [path.name for path in adapter_files(model) if not path.is_file()]
    if not _is_adapter_alone(model):
        missing += [path.name for path in (model / "config.json", *weight_files(model)) if not path.is_file()]
        if not has_vocabulary(model):
            missing.append(_VOCABULARIES[0])
    return missing


def read_json(path: Path) -> dict[str, Any]:
    """Empty if there is no such file."""
    try:
        return dict(json.loads(path.read_bytes())) if path.is_file() else {}
    except (ValueError, TypeError, OSError) as error:
        raise damaged(path, error) from error


def read_json_list(path: Path) -> list[Any]:
    try:
        return list(json.loads(path.read_bytes()))
    except (ValueError, TypeError, OSError) as error:
        raise damaged(path, error) from error


def damaged(path: Path, error: Exception) -> ModelLoadError:
    # In a cache the file is a link, and deleting only the link would bring the same bytes back.
    return ModelLoadError(
        f"{path.name} is damaged or incomplete ({summary(error)}); "
        f"delete {path.resolve()} and download the model again"
    )


def _stated_quantization(folder: Path) -> Any:
    config = read_json(folder / "config.json")
    text_config = config.get("text_config")
    inner = text_config.get("quantization_config") if isinstance(text_config, dict) else None
    return config.get("quantization_config") or inner


def _matches(name: str, pattern: str) -> bool:
    """Unlike in `fnmatch`, a star does not reach into a subfolder."""
    return fnmatch(name, pattern) and name.count("/") == pattern.count("/")


def _weights_name(listing: Collection[str]) -> str | None:
    """The best of `WEIGHTS` that is there, whole or as an index of shards."""
    return next((name for name in WEIGHTS if name in listing or f"{name}.index.json" in listing), None)


def _is_adapter_alone(model: Path) -> bool:
    return bool(adapter_files(model)) and not _weights_name([path.name for path in model.iterdir()])


def _shards(index: Path) -> list[str]:
    try:
        shards: list[str] = sorted(set(read_json(index)["weight_map"].values()))
        for name in shards:
            if Path(name).is_absolute() or ".." in Path(name).parts:
                raise ValueError(f"it names {name!r}, outside its folder")
    except (ValueError, LookupError, TypeError, AttributeError) as error:
        raise damaged(index, error) from error
    return shards
