"""What a model's files hold, learned from their headers and their small files alone."""

from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from runner.checkpoint.adapters import Adapter, open_adapter
from runner.checkpoint.formats.coded import Source
from runner.checkpoint.formats.schemes import Scheme, find_scheme
from runner.checkpoint.hub.download import Finder, resolve_model
from runner.checkpoint.lora_modules import LoraRoom, plan_lora_room
from runner.checkpoint.overrides import override_config
from runner.checkpoint.pooling.detection import find_pooler, has_output_layer, is_encoder
from runner.checkpoint.pooling.encoders import encoder_skeleton
from runner.checkpoint.pooling.pooler import Pooler
from runner.checkpoint.pretrained import (
    build_skeleton,
    make_config,
    read_config,
    read_tokenizer,
    reading,
    require_sane_depth,
)
from runner.checkpoint.storage.files import (
    MODULES,
    adapter_base,
    adapter_files,
    has_vocabulary,
    is_gguf,
    is_placeholder,
    read_json,
    weight_files,
)
from runner.checkpoint.storage.held import HeldFile
from runner.checkpoint.storage.tensors import open_tensors
from runner.checkpoint.vision import TowerFiles, has_tower, language_config, language_name
from runner.errors import ModelLoadError, summary
from runner.options import LoadOptions


@dataclass(frozen=True)
class Checkpoint:
    """A model whose weights have not been read."""

    skeleton: Any  # the model in float32, with its parameters on the meta device
    tensors: Mapping[str, Source] | None = None  # None for a pickle that has not been downloaded
    scheme: Scheme = field(default_factory=Scheme)
    tokenizer: Any = None
    generation: Mapping[str, Any] = field(default_factory=dict)  # as in generation_config.json
    stated_dtype: torch.dtype | None = None
    adapter: Adapter | None = None
    lora_room: LoraRoom | None = None  # for further adapters, which requests choose among
    files: tuple[HeldFile, ...] = ()  # what decides its output, but for the tokenizer
    pooler: Pooler | None = None  # if it embeds or reranks
    is_encoder: bool = False
    generates: bool = True
    tower: TowerFiles | None = None

    @property
    def is_gguf(self) -> bool:
        return any(is_gguf(file.path) for file in self.files)

    @property
    def eos_token_ids(self) -> frozenset[int]:
        ids = [*self.generation.get("eos_token_id", ()), self.tokenizer.eos_token_id]
        return frozenset(token for token in ids if token is not None)


def open_checkpoint(model: str | Path, options: LoadOptions, find: Finder = resolve_model) -> Checkpoint:
    """`find` gives a name's folder or GGUF file. Raises ModelLoadError."""
    require_sane_depth(options.hf_overrides or {}, "HF_OVERRIDES")
    path = find(model, options)
    adapter_held = _hold(adapter_files(path))
    adapter = open_adapter(path) if adapter_held else None
    base = _base_model(path, options, find)
    if base.is_dir():
        modules_folder = path if (path / MODULES).is_file() else base  # An adapter may pool in its own way.
        checkpoint = _open_folder(base, modules_folder, adapter, options)
    else:
        checkpoint = _open_gguf(base, adapter, options)
    tokenizer = checkpoint.tokenizer
    if base != path and has_vocabulary(path):  # Training may have added tokens, or a template.
        tokenizer = read_tokenizer(path, checkpoint.skeleton.config, options.trust_remote_code)
    room = plan_lora_room(checkpoint.skeleton, options, find)
    files = checkpoint.files + adapter_held
    return replace(checkpoint, tokenizer=tokenizer, adapter=adapter, lora_room=room, files=files)


def _base_model(path: Path, options: LoadOptions, find: Finder) -> Path:
    """`path` itself, unless it is an adapter that names a base model elsewhere."""
    named = adapter_base(path)
    if not named:
        return path
    name, revision = named
    try:
        base = find(name, replace(options, revision=revision))
    except ModelLoadError as error:
        raise ModelLoadError(f"cannot load the adapter's base model: {error}") from error
    if adapter_files(base):
        raise ModelLoadError(f"the adapter's base model, {name}, is an adapter too; merge that one first")
    return base


def _open_folder(
    folder: Path, modules_folder: Path, adapter: Adapter | None, options: LoadOptions
) -> Checkpoint:
    trust, overrides = options.trust_remote_code, options.hf_overrides or {}
    paths = weight_files(folder)
    held = _hold([folder / "config.json", *paths])
    config = read_config(folder, trust)
    override_config(config, overrides)
    stored = None if all(map(is_placeholder, paths)) else open_tensors(paths)
    scheme = find_scheme(folder, stored or ())

    tokenizer = read_tokenizer(folder, config, trust)
    pooler = find_pooler(modules_folder, config, tokenizer, stored)
    if pooler and is_encoder(config):
        skeleton = encoder_skeleton(config, pooler, trust, as_stored=scheme.is_foreign)
        with reading("weights", folder):
            tensors = None if stored is None else scheme.read(stored)
        encoder = Checkpoint(skeleton, tensors, scheme, tokenizer, stated_dtype=config.dtype, files=held)
        return replace(encoder, pooler=pooler, is_encoder=True, generates=False)

    generates = pooler is None or has_output_layer(config, stored)
    if not generates:  # A step computes logits, which the probe checks. These take no further weights.
        config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = True
    tower = TowerFiles(folder, config, stored) if has_tower(config) else None
    served_config = config  # without its towers, where the language model can run alone
    if not scheme.is_foreign:
        has_head = any(name.endswith("lm_head.weight") for name in stored or ())
        served_config = language_config(config, has_head=has_head)
    skeleton = _skeleton(served_config, adapter, trust, scheme)
    if stored and served_config is not config:
        stored = {language_name(name): tensor for name, tensor in stored.items()}
    with reading("weights", folder):
        tensors = None if stored is None else scheme.read(stored)

    generation = _generation(folder, overrides)
    decoder = Checkpoint(skeleton, tensors, scheme, tokenizer, generation, config.dtype, files=held)
    return replace(decoder, pooler=pooler, generates=generates, tower=tower)


def _open_gguf(path: Path, adapter: Adapter | None, options: LoadOptions) -> Checkpoint:
    with reading("model", path):
        from runner.checkpoint.formats.gguf.file import GgufModel  # imports the `gguf` package

    held = _hold(weight_files(path))
    model = GgufModel([file.path for file in held])
    scheme = Scheme("gguf") if model.is_quantised else Scheme()
    config = make_config(model.settings, path)
    override_config(config, options.hf_overrides or {})
    skeleton = _skeleton(config, adapter, False, scheme)
    with reading("tokenizer", path):
        tokenizer = model.tokenizer()
    with reading("weights", path):
        tensors = model.tensors(skeleton)
    return Checkpoint(skeleton, tensors, scheme, tokenizer, model.generation, files=held)


def _skeleton(config: Any, adapter: Adapter | None, trust: bool, scheme: Scheme) -> Any:
    if adapter and adapter.vocab_size:
        config.get_text_config().vocab_size = adapter.vocab_size
    return build_skeleton(config, trust, as_stored=scheme.is_foreign)


def _hold(paths: Iterable[Path]) -> tuple[HeldFile, ...]:
    files = []
    for path in paths:
        try:
            files.append(HeldFile(path))
        except OSError as error:
            raise ModelLoadError(f"cannot open {path} ({error.strerror or summary(error)})") from error
    return tuple(files)


def _generation(folder: Path, overrides: Mapping[str, Any]) -> dict[str, Any]:
    """generation_config.json, with the end tokens of config.json too.

    Only ids that the files state: a configuration's class fills in one that may be an ordinary word.
    """
    generation = read_json(folder / "generation_config.json")
    config = {**read_json(folder / "config.json"), **overrides}
    end_tokens = _end_tokens(folder, generation, config, config.get("text_config") or {})
    return generation | {"eos_token_id": end_tokens}


def _end_tokens(folder: Path, *sources: Mapping[str, Any]) -> list[int]:
    """Every `eos_token_id` in `sources`, each of which has a number, a list of them, or none."""
    tokens = []
    for source in sources:
        stated = source.get("eos_token_id")
        for token in stated if isinstance(stated, list) else [stated]:
            if isinstance(token, int | float):
                tokens.append(int(token))
            elif token is not None:
                raise ModelLoadError(
                    f"the model in {folder} has eos_token_id {stated!r:.40}; "
                    "make it a number or a list of numbers in its generation_config.json and config.json"
                )
    return tokens
