"""Whether there is room for a tower, as far as can be told before the weights are read."""

from dataclasses import replace

from runner.model.memory.forecast import LEAST_CONTEXT, CacheGoal, Forecast
from runner.model.memory.placement import Placer
from runner.model.resources import size_text
from runner.model.vision.plan import TowerPlan, leave_out


def fit_on_gpus(tower: TowerPlan, alone: Placer, filled: Placer) -> TowerPlan | None:
    """With the largest images that leave the language model its room. If none does, "on" takes that room.

    Only for the smallest are the cards `filled`, or more of a mixture's experts left in host memory.
    """

    def beside(placer: Placer, plan: TowerPlan) -> Placer:
        return replace(placer, footprint=replace(placer.footprint, tower_bytes=plan.size))

    wanted = CacheGoal(tower.least_context)
    *larger, smallest = tower.and_smaller()
    for plan in larger:
        if beside(alone, plan).whole().holds(wanted):
            return plan
    placed = beside(filled, smallest).with_host_experts(wanted)
    if alone.options.vision == "on" or placed.holds(wanted):
        return smallest

    cost = "move layers off the GPUs; free some memory"
    if placed.holds(CacheGoal(min(tower.least_context, LEAST_CONTEXT))):
        cost = f"leave a context under {tower.least_context:,} tokens; lower MAX_MODEL_LEN"
    leave_out(f"it needs {size_text(smallest.size)}, which would {cost}, or set VISION=on", alone.options)
    return None


def forecast_beside(tower: TowerPlan, alone: Forecast) -> Forecast:
    """Where the layers' places are fixed. Whether the tower is kept is decided when the cache is sized."""
    for plan in tower.and_smaller():
        forecast = replace(alone, footprint=replace(alone.footprint, tower_bytes=plan.size))
        if forecast.holds(CacheGoal(tower.least_context)):
            return forecast
    return forecast if alone.options.vision == "on" else alone
