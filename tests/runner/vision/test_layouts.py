"""An image's tokens are worked out from its size alone, and must be those of transformers' processor."""

import random

import pytest
from PIL import Image

from runner.model.vision.families.family import ModelParts
from runner.model.vision.families.known import FAMILIES
from tests import seeing as tiny

_RANDOM = random.Random(0)
SIZES = [(1, 1), (60, 1), (5, 300), (48, 48), (49, 47)]
SIZES += [(_RANDOM.randint(5, 300), _RANDOM.randint(5, 300)) for _ in range(30)]


def family_of(oracle, token_limit=2048):
    config = oracle.model.config
    return FAMILIES[config.model_type](
        ModelParts(config, oracle.image_processor, oracle.tokenizer, token_limit)
    )


@pytest.mark.parametrize("name", [*tiny.FAMILIES, "idefics3"])
def test_the_text_is_that_of_the_whole_processor(seeing, name):
    _, oracle = seeing(name)
    family = family_of(oracle)
    for size in SIZES:
        _, (text,) = oracle.process([Image.new("RGB", size)])
        layout = family.layout(size)
        assert (layout.text, layout.tokens) == (text, oracle.tokenizer.encode(text).count(tiny.IMAGE)), size


def test_qwens_images_are_scaled_to_the_limit(seeing, monkeypatch):
    _, oracle = seeing("qwen3_vl")
    monkeypatch.setattr(oracle.image_processor.size, "longest_edge", 16_384 * 8 * 8)
    photograph = Image.new("RGB", (1000, 750))
    for limit, tokens in [(16_384, 125 * 94), (4096, 73 * 55)]:
        family = family_of(oracle, limit)
        (arguments,) = family.tower_inputs(photograph)
        assert family.layout(photograph.size).tokens == len(arguments["pixel_values"]) // 4 == tokens
