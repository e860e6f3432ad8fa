"""What a model's vision tower will take, worked out before any weights are read."""

import logging
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from runner.checkpoint.contents import Checkpoint
from runner.checkpoint.tower import open_tower, read_image_processor
from runner.errors import ModelLoadError, RunnerError, summary
from runner.model.context import wanted_context
from runner.model.vision.families.family import Family, ModelParts
from runner.model.weights.packing import Packing, PackingTarget, plan_packing
from runner.options import LoadOptions

logger = logging.getLogger(__name__)

# Qwen's files allow an image 16,384 tokens. A photograph could then overfill a short context alone, and its
# activations take 4 GiB. So an image gets half of the context at most, and less if memory is short.
_LEAST_TOKEN_LIMIT = 2048
_FLOAT32 = 4  # bytes


@dataclass(frozen=True)
class TowerPlan:
    checkpoint: Checkpoint  # of the tower alone
    packing: Packing
    parts: ModelParts
    family: Family
    least_context: int  # that `auto` leaves the language model

    @cached_property
    def weight_bytes(self) -> int:
        itemsize, packed = self.packing.target.arithmetic.itemsize, self.packing.sizes
        parameters = self.checkpoint.skeleton.named_parameters()
        return sum(packed.get(name, parameter.numel() * itemsize) for name, parameter in parameters)

    @property
    def peak_bytes(self) -> int:
        """Of the largest image's activations, which come on top of a step's."""
        itemsize = self.packing.target.arithmetic.itemsize
        return _peak_bytes(self.parts.config.vision_config, self.family, itemsize)

    @property
    def size(self) -> int:
        return self.weight_bytes + self.peak_bytes

    @property
    def indivisible_tokens(self) -> int:
        """The most that must be read in one step, because they see each other."""
        return 0 if self.family.bidirectional == "none" else self.family.most_tokens

    def and_smaller(self) -> list["TowerPlan"]:
        """Itself, and then with images of half as many tokens, for as long as that saves memory."""
        parts = self.parts._replace(token_limit=max(self.family.most_tokens // 2, _LEAST_TOKEN_LIMIT))
        smaller = replace(self, parts=parts, family=type(self.family)(parts))
        return [self, *smaller.and_smaller()] if smaller.size < self.size else [self]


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
    parts = ModelParts(config, processor, checkpoint.tokenizer, max(context // 2, _LEAST_TOKEN_LIMIT))
    family = FAMILIES[config.model_type](parts)
    tower = open_tower(checkpoint)
    # QUANTIZATION is for the language model. A tower is small, and its errors reach every later token.
    packing = plan_packing(tower, replace(target, quantization="none", on_disk=()))
    least_context = wanted_context(context, options.max_model_len)
    return TowerPlan(tower, packing, parts, family, least_context)


def _peak_bytes(config: Any, family: Family, itemsize: int) -> int:
    """An estimate, fitted to each family's allocations. To measure it would take seconds at every start."""
    hidden, intermediate = config.hidden_size, config.intermediate_size
    in_mlp = (6 * hidden + 3 * intermediate) * itemsize
    in_attention = 5 * hidden * itemsize + 11 * hidden * _FLOAT32  # in which queries and keys are rotated
    mask = 2 * family.most_patches * itemsize if family.has_dense_mask else 0
    pixels = 3 * config.patch_size**2 * getattr(config, "temporal_patch_size", 1) * _FLOAT32
    return int(family.most_patches * (max(in_mlp, in_attention) + mask + pixels))
