"""What a model's files hold, learned from their headers and their small files alone."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import torch

from runner.checkpoint.adapters import Adapter, open_adapter
from runner.checkpoint.formats.coded import Source
from runner.checkpoint.formats.schemes import Scheme, find_scheme
from runner.checkpoint.hub.download import resolve_model
from runner.checkpoint.overrides import override_config
from runner.checkpoint.pretrained import (
    build_skeleton,
    make_config,
    read_config,
    read_tokenizer,
    reading,
    require_sane_depth,
)
from runner.checkpoint.storage.files import (
    adapter_base,
    adapter_files,
    has_vocabulary,
    read_json,
    weight_files,
)
from runner.checkpoint.storage.held import HeldFile
from runner.checkpoint.storage.tensors import open_tensors
from runner.checkpoint.vision import language_config, language_name
from runner.errors import ModelLoadError, summary
from runner.options import LoadOptions


@dataclass(frozen=True)
class Checkpoint:
    """A model whose weights have not been read."""

    skeleton: Any  # the model in float32, with its parameters on the meta device
    tensors: Mapping[str, Source] | None = None  # None if they have no header to tell of them
    scheme: Scheme = field(default_factory=Scheme)
    tokenizer: Any = None
    generation: Mapping[str, Any] = field(default_factory=dict)  # as in generation_config.json
    stated_dtype: torch.dtype | None = None
    adapter: Adapter | None = None
    files: tuple[HeldFile, ...] = ()  # what decides its output, but for the tokenizer

    @property
    def eos_token_ids(self) -> frozenset[int]:
        ids = [*self.generation.get("eos_token_id", ()), self.tokenizer.eos_token_id]
        return frozenset(token for token in ids if token is not None)


def open_checkpoint(
    model: str | Path, options: LoadOptions, find: Callable[[str | Path, LoadOptions], Path] = resolve_model
) -> Checkpoint:
    """`find` gives a name's folder or GGUF file. Raises ModelLoadError."""
    path = base = find(model, options)
    adapter_held = tuple(map(_hold, adapter_files(path)))
    adapter = open_adapter(path) if adapter_held else None
    if named := adapter_base(path):
        try:
            base = find(named[0], replace(options, revision=named[1]))
        except ModelLoadError as error:
            raise ModelLoadError(f"cannot load the adapter's base model: {error}") from error
        if adapter_files(base):
            raise ModelLoadError(
                f"the adapter's base model, {named[0]}, is an adapter too; merge that one first"
            )
    trust = options.trust_remote_code
    overrides = options.hf_overrides or {}
    require_sane_depth(overrides, "HF_OVERRIDES")
    if base.is_dir():
        checkpoint = _open_folder(base, adapter, trust, overrides)
    else:
        checkpoint = _open_gguf(base, adapter, overrides)
    if base != path and has_vocabulary(path):  # Training may have added tokens, or a template.
        checkpoint = replace(checkpoint, tokenizer=read_tokenizer(path, checkpoint.skeleton.config, trust))
    return replace(checkpoint, adapter=adapter, files=checkpoint.files + adapter_held)


def _open_folder(
    folder: Path, adapter: Adapter | None, trust: bool, overrides: Mapping[str, Any]
) -> Checkpoint:
    paths = weight_files(folder)
    held = tuple(map(_hold, (folder / "config.json", *paths)))
    whole = read_config(folder, trust)
    override_config(whole, overrides)
    stated = {**read_json(folder / "config.json"), **overrides}
    # A pickle that has not been downloaded is empty.
    stored = open_tensors(paths) if any(it.suffix != ".bin" or it.stat().st_size for it in paths) else None
    scheme = find_scheme(folder, stored or ())
    has_head = any(name.endswith("lm_head.weight") for name in stored or ())
    config = whole if scheme.is_foreign else language_config(whole, has_head=has_head)
    skeleton = _skeleton(config, adapter, trust, scheme)
    if stored and config is not whole:
        stored = {language_name(name): tensor for name, tensor in stored.items()}
    with reading("weights", folder):
        tensors = None if stored is None else scheme.read(stored)

    # Only ids that the files state: a configuration's class fills in one that may be an ordinary word.
    generation = read_json(folder / "generation_config.json")
    generation["eos_token_id"] = _end_tokens(folder, generation, stated, stated.get("text_config") or {})
    return Checkpoint(
        skeleton, tensors, scheme, read_tokenizer(folder, whole, trust), generation, whole.dtype, files=held
    )


def _open_gguf(path: Path, adapter: Adapter | None, overrides: Mapping[str, Any]) -> Checkpoint:
    with reading("model", path):
        from runner.checkpoint.formats.gguf.file import GgufModel  # imports the `gguf` package

    held = tuple(map(_hold, weight_files(path)))
    model = GgufModel([file.path for file in held])
    scheme = Scheme("gguf") if model.is_quantised else Scheme()
    config = make_config(model.settings, path)
    override_config(config, overrides)
    skeleton = _skeleton(config, adapter, False, scheme)
    with reading("tokenizer", path):
        tokenizer = model.tokenizer()
    with reading("weights", path):
        return Checkpoint(skeleton, model.tensors(skeleton), scheme, tokenizer, model.generation, files=held)


def _skeleton(config: Any, adapter: Adapter | None, trust: bool, scheme: Scheme) -> Any:
    if adapter and adapter.vocab_size:
        config.get_text_config().vocab_size = adapter.vocab_size
    return build_skeleton(config, trust, as_stored=scheme.is_foreign)


def _hold(path: Path) -> HeldFile:
    try:
        return HeldFile(path)
    except OSError as error:
        raise ModelLoadError(f"cannot open {path} ({error.strerror or summary(error)})") from error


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
