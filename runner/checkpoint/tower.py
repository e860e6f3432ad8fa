"""Opens a checkpoint's vision tower as a model of its own, with transformers' image processor for it."""

from collections.abc import Mapping
from copy import deepcopy
from pathlib import Path
from typing import Any

from transformers import AutoModelForImageTextToText
from transformers.models.auto.image_processing_auto import AutoImageProcessor

from runner.checkpoint.adapters import Adapter
from runner.checkpoint.contents import Checkpoint
from runner.checkpoint.formats.renaming import Rules
from runner.checkpoint.formats.schemes import Scheme
from runner.checkpoint.pretrained import build_whole_skeleton, reading
from runner.checkpoint.storage.files import IMAGE_PROCESSOR_FILES
from runner.checkpoint.vision import drop_towers, is_in_vision_tower, keep_only_vision_tower
from runner.errors import ModelLoadError


def read_image_processor(folder: Path) -> Any:
    """The one that uses Pillow, so that torchvision is not needed and changes no result."""
    if not any((folder / name).is_file() for name in IMAGE_PROCESSOR_FILES):
        raise ModelLoadError(f"it has no {IMAGE_PROCESSOR_FILES[0]}; `llm-runner download` fetches that")
    with reading("image processor", folder):
        return AutoImageProcessor.from_pretrained(folder, backend="pil", trust_remote_code=False)


def open_tower(checkpoint: Checkpoint) -> Checkpoint:
    """The whole model with only its vision tower, and what joins that to the language model."""
    files = checkpoint.tower
    assert files is not None
    skeleton = _whole_skeleton(files.config)
    keep_only_vision_tower(skeleton)
    # Another package's scheme has usually left the tower plain. If not, its weights will be found missing.
    scheme = Scheme() if checkpoint.scheme.is_foreign else checkpoint.scheme
    tensors = None
    if files.tensors is not None:
        with reading("weights", files.folder):
            tensors = scheme.read(
                {name: it for name, it in files.tensors.items() if is_in_vision_tower(name)}
            )
    adapter = None
    if checkpoint.adapter is not None:
        updates = _in_tower(checkpoint.adapter.updates, skeleton, ".weight")
        adapter = Adapter(updates, _in_tower(checkpoint.adapter.replacements, skeleton, ""))
    return Checkpoint(
        skeleton,
        tensors,
        scheme,
        stated_dtype=checkpoint.stated_dtype,
        adapter=adapter,
        files=checkpoint.files,
    )


def around_language_model(tower: Checkpoint, network: Any) -> Any:
    """transformers' whole model, without towers, around the modules of a language model that is loaded."""
    config = deepcopy(tower.skeleton.config)
    whole = _whole_skeleton(config)
    drop_towers(whole)
    own_decoder = whole.get_decoder()
    path = next(name for name, module in whole.named_modules() if module is own_decoder)
    whole.set_submodule(path, network.get_decoder())
    whole.set_output_embeddings(network.get_output_embeddings())
    whole.config.text_config = network.config.get_text_config()  # which decides the form of the masks
    whole.training = False
    return whole


def _whole_skeleton(config: Any) -> Any:
    config = deepcopy(config)
    config.tie_word_embeddings = config.get_text_config().tie_word_embeddings = False
    return build_whole_skeleton(config, False, AutoModelForImageTextToText)


def _in_tower(items: Mapping[str, Any], skeleton: Any, suffix: str) -> dict[str, Any]:
    """An adapter's items for the tower, by the skeleton's names. With `suffix`, each names a parameter."""
    rules, parameters = Rules.of(skeleton), skeleton.state_dict()
    renamed = {}
    for name in filter(is_in_vision_tower, items):
        parameter = rules.destination(name + suffix).name
        if parameter not in parameters:
            raise ModelLoadError(f"the adapter has {name}, which the tower lacks; merge it with PEFT")
        renamed[parameter.removesuffix(suffix)] = items[name]
    return renamed
