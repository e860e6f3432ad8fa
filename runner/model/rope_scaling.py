"""How a model's configuration scales its rotary embeddings for long sequences."""

from dataclasses import dataclass
from typing import Any

from runner.engine.plan import Span


@dataclass(frozen=True)
class RopeScaling:
    """Past `switch` tokens the frequencies change: once, or if `dynamic` with every further token."""

    switch: int
    dynamic: bool

    def last_position(self, span: Span) -> int:
        """A position that selects the frequencies of the span's whole sequence."""
        if span.length <= self.switch:
            return 0
        return span.length - 1 if self.dynamic else self.switch


def rope_scaling(config: Any) -> RopeScaling | None:
    """None if the model's frequencies are fixed."""
    for kind, settings in _rope_settings(config):
        if kind == "longrope":
            return RopeScaling(settings["original_max_position_embeddings"], dynamic=False)
        if "dynamic" in kind:
            return RopeScaling(config.max_position_embeddings, dynamic=True)
    return None


def stretched_context(config: Any) -> int:
    """The context that dynamic or YaRN scaling reaches, which a configuration may not state; else 0."""
    for kind, settings in _rope_settings(config):
        if kind == "yarn" or "dynamic" in kind:
            trained = settings.get("original_max_position_embeddings") or config.max_position_embeddings
            return int(trained * (settings.get("factor") or 1))
    return 0


def _rope_settings(config: Any) -> list[tuple[str, dict[str, Any]]]:
    """The model's rotary types with their settings: one for all layers, or one for each kind of layer."""
    parameters = getattr(config, "rope_parameters", None) or {}
    nested = [value for value in parameters.values() if isinstance(value, dict)]
    return [(settings.get("rope_type", ""), settings) for settings in nested or [parameters]]
