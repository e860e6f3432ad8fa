"""Where the scheduler gets images' features from."""

from typing import Any, Protocol

from runner.engine.inputs import Embeddings
from runner.engine.sequence import Sequence


class ImageFeatures(Protocol):
    """Computes them beside the engine, and only for positions that the KV cache lacks."""

    def ready_until(self, sequence: Sequence) -> int:
        """How far a running sequence can be read. The next image that it lacks is ordered."""

    def rows(self, sequence: Sequence, run: Embeddings) -> Any:
        """All the features of an image that is ready."""

    def release(self, sequence: Sequence) -> None:
        """Let go of the images that it has read."""

    def forget(self, sequence: Sequence) -> None:
        """It has stopped running, and needs none of its images."""

    def uncache(self, sequence: Sequence) -> None:
        """Keep none of its images' features for later requests."""
