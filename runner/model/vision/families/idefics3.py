"""SmolVLM and Idefics 3: square tiles, row by row, and then the whole image as one more."""

from collections.abc import Sequence
from typing import Any

from PIL import Image
from torch import Tensor

from runner.engine.inputs import Bidirectional
from runner.images.reader import Size
from runner.model.vision.families.family import ModelParts, tower_output
from runner.text.prompt.placeholders import ImageLayout

_AROUND = "<fake_token_around_image>"


class Idefics3:
    input_id: int | None = None
    bidirectional: Bidirectional = "none"
    has_dense_mask = False

    def __init__(self, parts: ModelParts) -> None:
        config, tower = parts.config, parts.config.vision_config
        self._processor = parts.processor
        self.image_token_id: int = config.image_token_id
        self.placeholder = parts.token(self.image_token_id)
        self.most_patches: int = (tower.image_size // tower.patch_size) ** 2
        self.most_tokens: int = self.most_patches // config.scale_factor**2

    def layout(self, size: Size) -> ImageLayout:
        width, height = size
        _, rows, columns = self._processor.get_number_of_image_patches(height, width, {})
        tile = self.placeholder * self.most_tokens
        text = ""
        for row in range(1, rows + 1):
            text += "".join(f"{_AROUND}<row_{row}_col_{column}>{tile}" for column in range(1, columns + 1))
            text += "\n"
        if rows:
            text += "\n"
        text += f"{_AROUND}<global-img>{tile}{_AROUND}"
        return ImageLayout(text, (rows * columns + 1) * self.most_tokens)

    def tower_inputs(self, image: Image.Image) -> list[dict[str, Tensor]]:
        """A call for each tile. All are of one size, so none is padded."""
        tiles = self._processor([image], do_pad=False, return_tensors="pt")["pixel_values"]
        return [{"pixel_values": tile} for tile in tiles.split(1, dim=1)]

    def probe_inputs(self, is_image: Tensor, features: Sequence[Tensor]) -> tuple[dict[str, Any], Any]:
        return {}, tower_output(features[0][None])
