"""Takes a planned tower through a model's loading. At each stage it may be left out, with the reason."""

import logging
from collections.abc import Callable
from contextlib import suppress
from typing import Any

import torch

from runner.engine.layout import CacheLayout
from runner.errors import EngineError, ModelLoadError
from runner.model.backends import PagedBackend
from runner.model.image_probe import ImageProbe
from runner.model.memory.budgets import gpus_of
from runner.model.memory.plan import LoadPlan
from runner.model.resources import size_text
from runner.model.tuning import TunedModel
from runner.model.vision.plan import TowerPlan, leave_out, reason_of
from runner.model.vision.tower import Tower
from runner.model.weights.network import load_network
from runner.options import LoadOptions

logger = logging.getLogger(__name__)


class TowerLoading:
    """Its methods are called in order. `tower` is set if all went well."""

    def __init__(self, load_plan: LoadPlan, options: LoadOptions, *, reads_tower: bool) -> None:
        self.tower: Tower | None = None
        gpus = gpus_of(load_plan.budgets)
        self.device = torch.device("cuda", gpus[0]) if gpus else torch.device("cpu")
        self._plan = load_plan.tower
        self._context = load_plan.context
        self._options = options
        self._reads_tower = reads_tower
        self._probe: ImageProbe | None = None

    @property
    def weight_bytes(self) -> int:
        return self._plan.weight_bytes if self._plan and self.tower else 0

    def take_probe(self, network: Any) -> None:
        """While the language model is untouched."""
        if self._plan is None:
            return
        try:
            self._probe = ImageProbe(network, self._plan)
        except EngineError:
            raise
        except Exception as error:
            leave_out(f"the model's own forward pass fails on an image ({reason_of(error)})", self._options)

    def load(self, tuned: TunedModel, layout_without: Callable[[int], CacheLayout]) -> CacheLayout:
        """Read the tower if it fits. `layout_without` gives the cache that leaves it some bytes."""
        largest = layout_without(0)
        if self._plan is None or self._probe is None or not self._reads_tower:
            return largest
        try:
            if not isinstance(tuned.backend, PagedBackend):
                raise ModelLoadError("images need the paged cache")
            self._plan, layout = self._fit(self._plan, largest, layout_without)
            self.tower = self._read(self._plan, tuned.threads)
        except Exception as error:
            leave_out(reason_of(error), self._options)
        if self.tower is None:
            self._free()
            return largest
        return layout

    def check(self, tuned: TunedModel) -> None:
        """On every rank, once they compute together."""
        if self._probe is None or not isinstance(tuned.backend, PagedBackend):
            return
        fault = self._probe.fault(tuned)
        if self._plan is None or self.tower is None:
            return
        if fault:
            leave_out(f"it fails the probe with an image: {fault}", self._options)
            self._free()
            return
        weights, peak = size_text(self._plan.weight_bytes), size_text(self._plan.peak_bytes)
        limit = f"{self._plan.family.most_tokens:,} tokens in an image or a tile"
        logger.info("Vision tower: %s on %s, and %s of activations for %s", weights, self.device, peak, limit)

    def _fit(
        self, tower: TowerPlan, largest: CacheLayout, layout_without: Callable[[int], CacheLayout]
    ) -> tuple[TowerPlan, CacheLayout]:
        """With the largest images that leave the context as long as it must be, or as it was."""
        wanted = min(largest.longest(self._context), tower.least_context)
        *larger, smallest = tower.and_smaller()
        for plan in larger:
            with suppress(ModelLoadError):
                layout = layout_without(plan.size)
                if layout.longest(self._context) >= wanted:
                    return plan, layout

        needs = f"it needs {size_text(smallest.size)}"
        try:
            layout = layout_without(smallest.size)
        except ModelLoadError as error:
            raise ModelLoadError(f"{needs}, and then {error}") from error
        context = layout.longest(self._context)
        if context < wanted and self._options.vision == "auto":
            cure = "lower MAX_MODEL_LEN, or set VISION=on"
            raise ModelLoadError(f"{needs}, which would leave a context of {context:,} tokens; {cure}")
        return smallest, layout

    def _read(self, plan: TowerPlan, threads: int) -> Tower:
        place = self.device.index if self.device.type == "cuda" else "cpu"
        model = load_network(plan.checkpoint, plan.packing, {"": place})
        tower = Tower(model, plan.family, self.device, threads)
        tower.check()
        return tower

    def _free(self) -> None:
        self.tower = None
        if self.device.type == "cuda":
            torch.cuda.empty_cache()
