"""Whether the cards have room for a tower, as far as can be told before the layers are placed."""

from runner.model.memory.forecast import LEAST_CONTEXT, CacheGoal
from runner.model.memory.placement import Placer
from runner.model.resources import size_text
from runner.model.vision.plan import TowerPlan, leave_out


def has_room_on_gpus(tower: TowerPlan, placer: Placer) -> bool:
    """If not, it says why. With `vision` on there is always room, at the language model's cost.

    The placer's footprint counts the tower. A mixture with experts in host memory may leave more there.
    """
    options = placer.options
    if options.vision == "on":
        return True
    wanted = CacheGoal(tower.least_context)
    placed = placer.with_host_experts(wanted)
    if placed.holds(wanted):
        return True

    needs = f"it needs {size_text(tower.size)}"
    if placed.holds(CacheGoal(min(tower.least_context, LEAST_CONTEXT))):
        cost = f"which would leave a context under {tower.least_context:,} tokens"
        leave_out(f"{needs}, {cost}; lower MAX_MODEL_LEN, or set VISION=on", options)
    else:
        leave_out(
            f"{needs}, which would move layers off the GPUs; free some memory, or set VISION=on", options
        )
    return False
