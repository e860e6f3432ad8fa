"""Qwen3-VL and Qwen3.5: an image keeps its size, and each token has a row and a column (M-RoPE)."""

from collections.abc import Sequence
from typing import Any

import torch
from PIL import Image
from torch import Tensor
from transformers.models.qwen2_vl.image_processing_pil_qwen2_vl import smart_resize

from runner.engine.inputs import Bidirectional
from runner.images.reader import Size
from runner.model.vision.families.family import PROBE_GRID, ModelParts, tower_output
from runner.text.prompt.placeholders import ImageLayout


class Qwen3:
    input_id: int | None = None
    bidirectional: Bidirectional = "none"
    has_dense_mask = False

    def __init__(self, parts: ModelParts) -> None:
        self._processor = processor = parts.processor
        self._side = processor.patch_size * processor.merge_size  # of one token's square of pixels
        self.image_token_id: int = parts.config.image_token_id
        self.placeholder = parts.token(self.image_token_id)
        self._most_pixels = min(processor.size.longest_edge, parts.token_limit * self._side**2)
        self._fewest_pixels = min(processor.size.shortest_edge, self._most_pixels)
        self.most_tokens: int = self._most_pixels // self._side**2
        self.most_patches: int = self.most_tokens * processor.merge_size**2

    def layout(self, size: Size) -> ImageLayout:
        width, height = size
        height, width = smart_resize(height, width, self._side, self._fewest_pixels, self._most_pixels)
        rows, columns = height // self._side, width // self._side
        return ImageLayout(self.placeholder * (rows * columns), rows * columns, (rows, columns))

    def tower_inputs(self, image: Image.Image) -> list[dict[str, Tensor]]:
        size = {"shortest_edge": self._fewest_pixels, "longest_edge": self._most_pixels}
        processed = self._processor([image], size=size, return_tensors="pt")
        return [{name: processed[name] for name in ("pixel_values", "image_grid_thw")}]

    def probe_inputs(self, is_image: Tensor, features: Sequence[Tensor]) -> tuple[dict[str, Any], Any]:
        patches = [1, *(count * self._processor.merge_size for count in PROBE_GRID)]
        arguments = {"mm_token_type_ids": is_image, "image_grid_thw": torch.tensor([patches])}
        first, *deeper = features
        return arguments, tower_output([first], deepstack_features=[[rows] for rows in deeper])
