"""Gemma 4: an image keeps its shape. In the larger models, its tokens see each other in sliding layers."""

from collections.abc import Sequence
from typing import Any

from PIL import Image
from torch import Tensor
from transformers.models.gemma4.image_processing_pil_gemma4 import get_aspect_ratio_preserving_size

from runner.engine.inputs import Bidirectional
from runner.images.reader import Size
from runner.model.vision.families.family import ModelParts, tower_output
from runner.text.prompt.placeholders import ImageLayout


class Gemma4:
    has_dense_mask = True

    def __init__(self, parts: ModelParts) -> None:
        config, text = parts.config, parts.config.text_config
        self._processor = parts.processor
        self._opener, self._closer = parts.token(config.boi_token_id), parts.token(config.eoi_token_id)
        self.image_token_id: int = config.image_token_id
        self.placeholder = parts.token(self.image_token_id)
        self.input_id: int | None = text.pad_token_id  # which the per-layer embeddings are looked up by
        sees_ahead = text.use_bidirectional_attention == "vision"
        self.bidirectional: Bidirectional = "sliding" if sees_ahead else "none"
        self.most_tokens: int = self._processor.max_soft_tokens
        self.most_patches: int = self.most_tokens * self._processor.pooling_kernel_size**2

    def layout(self, size: Size) -> ImageLayout:
        patch, pooled = self._processor.patch_size, self._processor.pooling_kernel_size
        width, height = size
        height, width = get_aspect_ratio_preserving_size(height, width, patch, self.most_patches, pooled)
        tokens = height * width // (patch * pooled) ** 2
        return ImageLayout(self._opener + self.placeholder * tokens + self._closer, tokens)

    def tower_inputs(self, image: Image.Image) -> list[dict[str, Tensor]]:
        processed = self._processor([image], return_tensors="pt")
        return [{name: processed[name] for name in ("pixel_values", "image_position_ids")}]

    def probe_inputs(self, is_image: Tensor, features: Sequence[Tensor]) -> tuple[dict[str, Any], Any]:
        return {"mm_token_type_ids": is_image}, tower_output([features[0]])
