"""Loads a model: over several ranks if that is asked for and possible, and otherwise in this process."""

from pathlib import Path

from runner.checkpoint.pretrained import quiet_libraries
from runner.model.interface import ServedModel
from runner.model.local import load_whole
from runner.model.parallel.ranks import load_on_ranks
from runner.options import LoadOptions


def load_model(model: str | Path, options: LoadOptions) -> ServedModel:
    """Make `model`, a hub id or a folder, ready for steps. Raises ModelLoadError."""
    with quiet_libraries():
        served = load_on_ranks(model, options) if options.tensor_parallel_size > 1 else None
        return served or load_whole(model, options)
