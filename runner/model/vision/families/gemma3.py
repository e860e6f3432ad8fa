"""Gemma 3: one square of a fixed size, whose tokens see each other in every layer."""

from collections.abc import Sequence
from typing import Any

from PIL import Image
from torch import Tensor

from runner.engine.inputs import Bidirectional
from runner.images.reader import Size
from runner.model.vision.families.family import ModelParts, tower_output
from runner.text.prompt.placeholders import ImageLayout


class Gemma3:
    bidirectional: Bidirectional = "all"
    input_id: int | None = None
    has_dense_mask = False

    def __init__(self, parts: ModelParts) -> None:
        config, tower = parts.config, parts.config.vision_config
        self._processor = parts.processor
        self.image_token_id: int = config.image_token_id
        self.placeholder = parts.token(config.boi_token_id)
        self.most_patches: int = (tower.image_size // tower.patch_size) ** 2
        self.most_tokens: int = config.mm_tokens_per_image
        image_tokens = parts.token(self.image_token_id) * self.most_tokens
        self._text = f"\n\n{self.placeholder}{image_tokens}{parts.token(config.eoi_token_id)}\n\n"

    def layout(self, size: Size) -> ImageLayout:
        return ImageLayout(self._text, self.most_tokens)

    def tower_inputs(self, image: Image.Image) -> list[dict[str, Tensor]]:
        processed = self._processor([image], do_pan_and_scan=False, return_tensors="pt")
        return [{"pixel_values": processed["pixel_values"]}]

    def probe_inputs(self, is_image: Tensor, features: Sequence[Tensor]) -> tuple[dict[str, Any], Any]:
        return {"token_type_ids": is_image}, tower_output(features[0][None])
