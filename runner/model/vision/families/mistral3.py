"""Mistral 3, with Pixtral's tower: an image keeps its shape, and a token ends each row."""

from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image
from torch import Tensor
from transformers.models.pixtral.image_processing_pil_pixtral import get_resize_output_image_size

from runner.engine.inputs import Bidirectional
from runner.images.reader import Size
from runner.model.vision.families.family import ModelParts, tower_output
from runner.text.prompt.placeholders import ImageLayout

_ROW_END, _IMAGE_END = "[IMG_BREAK]", "[IMG_END]"


class Mistral3:
    input_id: int | None = None
    bidirectional: Bidirectional = "none"
    has_dense_mask = True

    def __init__(self, parts: ModelParts) -> None:
        config = parts.config
        self._processor = parts.processor
        self._side = config.vision_config.patch_size * config.spatial_merge_size  # of one token's square
        self._longest_edge = self._processor.size.longest_edge
        self.image_token_id: int = config.image_token_id
        self.placeholder = parts.token(self.image_token_id)
        self.most_tokens = self.layout((self._longest_edge, self._longest_edge)).tokens
        self.most_patches: int = self.most_tokens * config.spatial_merge_size**2

    def layout(self, size: Size) -> ImageLayout:
        width, height = size
        shape_only = np.broadcast_to(0, (3, height, width))
        height, width = get_resize_output_image_size(
            shape_only, self._longest_edge, self._side, input_data_format="channels_first"
        )
        rows, columns = height // self._side, width // self._side
        return ImageLayout(_ROW_END.join([self.placeholder * columns] * rows) + _IMAGE_END, rows * columns)

    def tower_inputs(self, image: Image.Image) -> list[dict[str, Tensor]]:
        processed = self._processor([image], patch_size=self._side, return_tensors="pt")
        return [{name: processed[name] for name in ("pixel_values", "image_sizes")}]

    def probe_inputs(self, is_image: Tensor, features: Sequence[Tensor]) -> tuple[dict[str, Any], Any]:
        return {}, tower_output([features[0]])
