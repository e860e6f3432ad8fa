from functools import cache

import pytest

from runner.model.vision.tower import Tower
from tests.seeing import SeeingOracle, save_seeing_model


@pytest.fixture(scope="session")
def seeing(tmp_path_factory):
    """`seeing(family)` gives a tiny model's folder and its oracle."""

    @cache
    def make(family):
        folder = save_seeing_model(tmp_path_factory.mktemp(family), family)
        return folder, SeeingOracle(folder)

    return make


@pytest.fixture
def encoded(monkeypatch):
    """The images that a tower has begun on."""
    images, encode = [], Tower.encode

    def noting(tower, image, after_slice):
        images.append(image)
        return encode(tower, image, after_slice)

    monkeypatch.setattr(Tower, "encode", noting)
    return images
