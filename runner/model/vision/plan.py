"""What a model's vision tower will take, worked out before any weights are read."""

import logging
from dataclasses import dataclass, replace
from typing import Any

from runner.checkpoint.contents import Checkpoint
from runner.checkpoint.tower import open_tower, read_image_processor
from runner.errors import ModelLoadError, RunnerError, summary
from runner.model.vision.families.family import Family, ModelParts
from runner.model.weights.packing import Packing, PackingTarget, plan_packing
from runner.options import LoadOptions

logger = logging.getLogger(__name__)

_USUAL_CONTEXT = 32_000  # what a tower must leave, unless MAX_MODEL_LEN is set
# What a call of the tower holds at its peak, for each patch. Rotary embedding and norms are in float32.
_HIDDEN_COPIES, _FLOAT32_COPIES, _INTERMEDIATE_COPIES, _PIXEL_COPIES = 8, 10, 3, 2
_MASK_COPIES = 2


@dataclass(frozen=True)
class TowerPlan:
    checkpoint: Checkpoint  # of the tower alone
    family: Family
    packing: Packing
    weight_bytes: int
    peak_bytes: int  # of the largest image's activations, beside those of a step
    least_context: int  # that `auto` leaves the language model

    @property
    def size(self) -> int:
        return self.weight_bytes + self.peak_bytes

    @property
    def indivisible_tokens(self) -> int:
        """The most that must be read in one step, because they see each other."""
        return 0 if self.family.bidirectional == "none" else self.family.most_tokens


def plan_tower(
    checkpoint: Checkpoint, target: PackingTarget, context: int, options: LoadOptions
) -> TowerPlan | None:
    """None if the model is to read only text. Raises ModelLoadError if `vision` is "on" and it must."""
    if options.vision == "off":
        return None
    if checkpoint.tower is None or not checkpoint.generates:
        if options.vision == "on":
            leave_out(_why_no_tower(checkpoint), options)
        return None
    try:
        return _plan(checkpoint, target, context, options)
    except Exception as error:  # transformers reads the tower's files, and may raise anything
        leave_out(reason_of(error), options)
        return None


def leave_out(reason: str, options: LoadOptions) -> None:
    if options.vision == "on":
        raise ModelLoadError(f"VISION is on, but the model cannot take images: {reason}")
    logger.warning("Serving text alone, without the vision tower: %s", reason)


def reason_of(error: Exception) -> str:
    return str(error) if isinstance(error, RunnerError) else f"{type(error).__name__}: {summary(error)}"


def _why_no_tower(checkpoint: Checkpoint) -> str:
    if checkpoint.is_gguf:
        return "a GGUF model's tower (mmproj) is not supported; choose a copy in safetensors"
    return "it has no vision tower" if checkpoint.generates else "it does not generate text"


def _plan(checkpoint: Checkpoint, target: PackingTarget, context: int, options: LoadOptions) -> TowerPlan:
    from runner.model.vision.families.known import FAMILIES  # imports several models' image processors

    assert checkpoint.tower is not None
    config = checkpoint.tower.config
    if config.model_type not in FAMILIES:
        raise ModelLoadError(f"images are served for {', '.join(FAMILIES)}, and this is {config.model_type}")
    processor = read_image_processor(checkpoint.tower.folder)
    family = FAMILIES[config.model_type](ModelParts(config, processor, checkpoint.tokenizer, context))
    tower = open_tower(checkpoint)
    # QUANTIZATION is for the language model. A tower is small, and its errors reach every later token.
    packing = plan_packing(tower, replace(target, quantization="none", on_disk=()))
    itemsize = target.arithmetic.itemsize
    weight_bytes = 0
    for name, parameter in tower.skeleton.named_parameters():
        weight_bytes += packing.sizes.get(name, parameter.numel() * itemsize)
    peak_bytes = _peak_bytes(config.vision_config, family, itemsize)
    least_context = context if options.max_model_len else min(context, _USUAL_CONTEXT)
    return TowerPlan(tower, family, packing, weight_bytes, peak_bytes, least_context)


def _peak_bytes(config: Any, family: Family, itemsize: int) -> int:
    """An estimate. To measure it would take the largest image's time at every start."""
    pixels = 3 * config.patch_size**2 * getattr(config, "temporal_patch_size", 1)
    values = _HIDDEN_COPIES * config.hidden_size + _INTERMEDIATE_COPIES * config.intermediate_size
    if family.has_dense_mask:
        values += _MASK_COPIES * family.most_patches
    float32_values = _FLOAT32_COPIES * config.hidden_size + _PIXEL_COPIES * pixels
    return int(family.most_patches * (values * itemsize + float32_values * 4))
