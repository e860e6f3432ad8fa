"""Calls transformers' `from_pretrained`. Every private name of its loader that we lean on is here."""

from functools import partial
from typing import Any

from runner.checkpoint.pretrained import BUILD_LOCK


def from_pretrained(skeleton: Any, folder: str | None, **settings: Any) -> tuple[Any, dict[str, Any]]:
    """A model like `skeleton`, and the loader's report. `settings` are its arguments."""
    model_class = type(skeleton)
    with BUILD_LOCK:
        model, report = _without_warmup(model_class).from_pretrained(
            folder, config=skeleton.config, output_loading_info=True, **settings
        )
    model.__class__ = model_class
    return model, report


def _without_warmup(model_class: Any) -> Any:
    """A subclass that passes for `model_class`, and whose loader does not warm up the GPU's allocator.

    The warm-up reserves one block for all of a GPU's weights, of which no part can be given back. Merging
    projections would then leave gigabytes of holes in it. It is sized by `expected_keys`.
    """
    load = partial(model_class._load_pretrained_model, expected_keys=[])
    members = {"__module__": model_class.__module__, "_load_pretrained_model": staticmethod(load)}
    return type(model_class.__name__, (model_class,), members)
