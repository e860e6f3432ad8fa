"""Whether the cards have room for a tower, as far as can be told before the layers are placed."""

from dataclasses import replace
from typing import Any

from runner.model.memory.budgets import Budgets
from runner.model.memory.footprint import Footprint
from runner.model.memory.placement import fits_on_gpus
from runner.model.resources import size_text
from runner.model.vision.plan import TowerPlan, leave_out
from runner.options import LoadOptions

_LEAST_TOKENS = 2048  # With a smaller cache than this, the plan offloads layers.


def has_room_on_gpus(tower: TowerPlan, footprint: Footprint, budgets: Budgets, options: LoadOptions) -> bool:
    """If not, it says why. With `vision` on there is always room, at the language model's cost."""
    if options.vision == "on":
        return True
    footprint = replace(footprint, tower_bytes=tower.size)
    least = min(tower.least_context, _LEAST_TOKENS)
    wanted = _mean_cached(tower.checkpoint.skeleton.config.get_text_config(), tower.least_context)
    if options.kv_cache_bytes:
        least = wanted = options.kv_cache_bytes // (footprint.token_bytes * len(footprint.layers))

    needs = f"it needs {size_text(tower.size)}"
    if not fits_on_gpus(footprint, budgets, least):
        leave_out(
            f"{needs}, which would move layers off the GPUs; free some memory, or set VISION=on", options
        )
        return False
    if not fits_on_gpus(footprint, budgets, wanted):
        cost = f"which would leave a context under {tower.least_context:,} tokens"
        leave_out(f"{needs}, {cost}; lower MAX_MODEL_LEN, or set VISION=on", options)
        return False
    return True


def _mean_cached(config: Any, context: int) -> int:
    """The tokens that a layer caches of one sequence, on average. Windows and recurrent layers keep fewer."""
    kinds = getattr(config, "layer_types", None) or ["full_attention"]
    window = min(context, getattr(config, "sliding_window", None) or context)
    cached = {"sliding_attention": window, "linear_attention": 0}
    own_caches = kinds[: len(kinds) - getattr(config, "num_kv_shared_layers", 0)]
    return sum(cached.get(kind, context) for kind in own_caches) // len(kinds)
