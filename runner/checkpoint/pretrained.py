"""Reads a model's configuration and tokenizer with transformers: quietly, and with short errors."""

import json
import logging
import threading
from collections.abc import Iterator, Mapping
from contextlib import AbstractContextManager, ExitStack, contextmanager
from copy import deepcopy
from pathlib import Path
from typing import Any

import torch
import transformers
from accelerate import init_empty_weights
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    AutoModelForImageTextToText,
    AutoTokenizer,
)
from transformers.utils import logging as transformers_logging

from runner.checkpoint.storage.files import read_json
from runner.checkpoint.vision import drop_towers, has_tower
from runner.errors import ModelLoadError, summary

_CHATTY_LIBRARIES = ("transformers", "accelerate", "bitsandbytes", "huggingface_hub")
_LAYER_COUNTS = ("num_hidden_layers", "num_layers", "n_layer", "n_layers", "decoder_layers")
_MOST_LAYERS = 1024
# What Mistral's tekken.json takes for granted.
_TEKKEN = {"bos_token": "<s>", "eos_token": "</s>", "add_bos_token": True}


# While they build a model, transformers and accelerate change torch for the whole process: its default type,
# and how a parameter is made. Two builds at once would mix those up, and could leave them changed.
BUILD_LOCK = threading.RLock()


class _Quiet:
    """The libraries' settings belong to the process, so the last user to leave restores them."""

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self._users = 0
        self._undo = ExitStack()

    def __enter__(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                self._silence()

    def __exit__(self, *_: object) -> None:
        with self._lock:
            self._users -= 1
            if not self._users:
                self._undo.close()

    def _silence(self) -> None:
        for name in _CHATTY_LIBRARIES:
            logger = logging.getLogger(name)
            self._undo.callback(logger.setLevel, logger.level)
            logger.setLevel(logging.ERROR)
        if transformers_logging.is_progress_bar_enabled():
            self._undo.callback(transformers_logging.enable_progress_bar)
        transformers_logging.disable_progress_bar()


_QUIET = _Quiet()


def quiet_libraries() -> AbstractContextManager[None]:
    """Hold back progress bars and advice meant for a notebook. What matters is raised or logged by us."""
    return _QUIET


def read_config(folder: Path, trust_remote_code: bool) -> Any:
    path = folder / "config.json"
    with reading("configuration", folder):
        require_sane_depth(json.loads(path.read_bytes()), str(path))
        return AutoConfig.from_pretrained(folder, trust_remote_code=trust_remote_code)


def make_config(settings: Mapping[str, Any], source: Path) -> Any:
    with reading("configuration", source):
        return AutoConfig.for_model(**settings, name_or_path=str(source))


def read_tokenizer(folder: Path, config: Any, trust_remote_code: bool) -> Any:
    settings: dict[str, Any] = {"trust_remote_code": trust_remote_code}
    if (folder / "tekken.json").is_file():
        settings["mistral_format"] = False  # Mistral's own class has no `tokenizers` backend.
        if not (folder / "tokenizer.json").is_file():
            stated = read_json(folder / "tokenizer_config.json")
            settings |= {name: value for name, value in _TEKKEN.items() if name not in stated}
    with reading("tokenizer", folder):
        tokenizer = AutoTokenizer.from_pretrained(folder, config=config, **settings)
    if not hasattr(tokenizer, "backend_tokenizer"):
        raise ModelLoadError("the model's tokenizer has no tokenizer.json; choose a copy that has one")
    if not tokenizer.chat_template:  # where a model that takes images keeps it
        tokenizer.chat_template = read_json(folder / "chat_template.json").get("chat_template")
    return tokenizer


def build_skeleton(
    config: Any, trust_remote_code: bool, *, as_stored: bool = False, auto_class: Any = None
) -> Any:
    """The model in float32, with its parameters on the meta device. Without `auto_class`, it generates text.

    Unless `as_stored`, it has no towers, and does not tell transformers that its files are quantised.
    """
    if auto_class is None:
        is_wrapped = has_tower(config) and type(config) not in MODEL_FOR_CAUSAL_LM_MAPPING
        auto_class = AutoModelForImageTextToText if is_wrapped else AutoModelForCausalLM
    skeleton = build_whole_skeleton(config, trust_remote_code, auto_class, as_stored=as_stored)
    if not as_stored:
        with reading("architecture", config.name_or_path):
            drop_towers(skeleton)
    return skeleton


def build_whole_skeleton(
    config: Any, trust_remote_code: bool, auto_class: Any, *, as_stored: bool = False
) -> Any:
    """As `build_skeleton`, with any towers."""
    config = deepcopy(config)
    if not as_stored:
        vars(config).pop("quantization_config", None)
        vars(config.get_text_config()).pop("quantization_config", None)
    with reading("architecture", config.name_or_path):
        with BUILD_LOCK, init_empty_weights(include_buffers=False):
            skeleton = auto_class.from_config(
                config, dtype=torch.float32, trust_remote_code=trust_remote_code
            )
        skeleton.tie_weights()
        skeleton.config.name_or_path = config.name_or_path  # which a part of the configuration may lack
    return skeleton


@contextmanager
def reading(part: str, source: str | Path) -> Iterator[None]:
    """Turn whatever a library raises into one line."""
    try:
        yield
    except ModelLoadError:
        raise
    except Exception as error:
        raise ModelLoadError(_explain(error, part, source)) from error


def require_sane_depth(settings: Mapping[str, Any], source: str, *, needs_layers: bool = True) -> None:
    """Before transformers reads it: building millions of layers would take hours."""
    for name, value in settings.items():
        if isinstance(value, dict):  # A tower may have no layers.
            require_sane_depth(value, source, needs_layers=name == "text_config")
        if name not in _LAYER_COUNTS or not isinstance(value, int):
            continue
        if value > _MOST_LAYERS or (needs_layers and value < 1):
            raise ModelLoadError(
                f"{source} has {name} {value:,}; "
                f"make it the model's number of layers, from 1 to {_MOST_LAYERS:,}"
            )


def _explain(error: Exception, part: str, source: str | Path) -> str:
    text = str(error)
    if "trust_remote_code" in text:
        return "the model runs code from its own repository; if you trust it, set TRUST_REMOTE_CODE=true"
    if isinstance(error, torch.OutOfMemoryError | MemoryError):
        return (
            "memory ran out while loading; lower MAX_MEMORY to offload, or choose a smaller model or format"
        )
    if isinstance(error, ImportError):
        return f"the model needs a package that is not installed: {summary(error)}"
    if "does not recognize this architecture" in text or "Unrecognized configuration class" in text:
        return (
            f"transformers {transformers.__version__} has no text-generation model of this type; "
            "choose a causal language model, an embedding model or a reranker, or upgrade transformers"
        )
    return f"cannot read the {part} in {source} ({summary(error)}); if damaged, download the model again"
