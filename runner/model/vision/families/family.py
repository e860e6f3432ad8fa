"""What every family provides, and what they have in common."""

from collections.abc import Sequence
from typing import Any, NamedTuple, Protocol

from PIL import Image
from torch import Tensor
from transformers.utils import ModelOutput

from runner.text.prompt.placeholders import ImageFormat

# The grid of the image that the probe makes up.
PROBE_GRID = (3, 4)


class ModelParts(NamedTuple):
    """What a family is built from."""

    config: Any  # of the whole model
    processor: Any  # transformers' Pillow image processor
    tokenizer: Any
    token_limit: int  # for one image, in a family whose processor can be told so

    def token(self, token_id: int) -> str:
        text = self.tokenizer.convert_ids_to_tokens(token_id)
        if text is None:
            raise ValueError(f"its tokenizer has no token {token_id}")
        return str(text)


class Family(ImageFormat, Protocol):
    most_tokens: int  # that one call of the tower gives
    most_patches: int  # that one call of the tower attends over
    has_dense_mask: bool  # whether the tower makes a mask of patches by patches

    def __init__(self, parts: ModelParts) -> None: ...

    def tower_inputs(self, image: Image.Image) -> list[dict[str, Tensor]]:
        """The arguments for each call of the model's `get_image_features`. Their rows are joined."""

    def probe_inputs(self, is_image: Tensor, features: Sequence[Tensor]) -> tuple[dict[str, Any], Any]:
        """For an image of `PROBE_GRID`: the whole model's further arguments, and the tower's output.

        `is_image` is [1, tokens], with 1 at each image token. `features` are [image tokens, hidden].
        """


def tower_output(pooled: Any, **others: Any) -> Any:
    """As `get_image_features` returns it."""
    return ModelOutput(pooler_output=pooled, **others)
