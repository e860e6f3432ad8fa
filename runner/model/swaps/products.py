"""Chooses the kernels for a card's packed matrices: Humming's where it can hold them, and else Triton's."""

import logging
from collections import Counter, defaultdict
from collections.abc import Mapping
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

from runner.kernels.cuda.humming_checks import kernels_fault, weights_fault
from runner.kernels.cuda.humming_form import Form, form_of
from runner.kernels.cuda.humming_matrix import HummingKernels, HummingMatrix, import_humming, install_command
from runner.kernels.cuda.matrix import ConfigsByShape, TritonMatrix
from runner.kernels.matrix import Routes
from runner.kernels.timing import Trial, raised, report
from runner.model.layers.packed import PackedEmbedding, PackedLinear, PackedModule
from runner.model.swaps.tuner import Tuner

logger = logging.getLogger(__name__)

HUMMING = "humming products"

# Humming takes 2 to 4 s of processor time to compile a kernel, so this bounds a cold start.
_MOST_KERNELS = 64
_ROW_COUNTS = (8, 16, 32, 64, 128, 256, 512, 2048)
_ONE_TOKENS_PAIRS = 8
_PAIRS_FOR_EACH_EXPERT = (4, 8, 16, 32, 64, 128, 512)

_Compiled = tuple[Form, tuple[int, int]]  # Cards of one compute capability share a form's kernels.


@dataclass(frozen=True)
class _Place:
    """The modules that hold one matrix. It keeps no reference to the matrix, which can so be freed."""

    holders: list[Any]

    @property
    def matrix(self) -> Any:
        return self.holders[0].matrix

    def put(self, matrix: nn.Module) -> None:
        for holder in self.holders:
            holder.matrix = matrix


class _RepackedEachTime(nn.Module):
    """For the probe: Humming's products, with our weights kept and never more than one matrix held twice."""

    def __init__(self, kernels: HummingKernels, source: TritonMatrix) -> None:
        super().__init__()
        self.count, self.outputs, self.inputs = source.count, source.outputs, source.inputs
        self.kernels, self.source = kernels, source

    def repacked(self) -> HummingMatrix:
        return HummingMatrix(self.kernels, self.source)

    def multiply(self, x: Tensor) -> Tensor:
        return self.repacked().multiply(x)

    def multiply_routed(self, x: Tensor, routes: Routes) -> Tensor:
        return self.repacked().multiply_routed(x, routes)

    def rows(self, ids: Tensor) -> Tensor:
        return self.source.rows(ids)


def choose_product_kernels(model: nn.Module, tuner: Tuner) -> None:
    """To be called once projections are merged, so that only the shapes that will run are compiled."""
    places = _places(model)
    if tuner.attempt(HUMMING, partial(_try_humming, places)):
        for place in places:
            if isinstance(place.matrix, _RepackedEachTime):
                _repack_for_good(place)
    known: ConfigsByShape = {}
    for place in places:
        if isinstance(place.matrix, TritonMatrix):
            place.matrix.autotune(known)


def _places(model: nn.Module) -> list[_Place]:
    """Of each matrix that is multiplied on a card."""
    holders: dict[int, list[PackedModule]] = defaultdict(list)
    for module in model.modules():
        if isinstance(module, PackedModule) and isinstance(module.matrix, TritonMatrix):
            holders[id(module.matrix)].append(module)
    return [_Place(own) for own in holders.values() if not all(isinstance(it, PackedEmbedding) for it in own)]


def _try_humming(places: list[_Place], undo: ExitStack) -> bool:
    by_form = _by_form(places)
    if not by_form:
        return False
    try:
        humming = import_humming()
    except Exception as error:
        logger.warning(
            "Quantised weights will be slow, because humming-kernels cannot be imported (%s). Run: %s",
            error,
            install_command(),
        )
        return False

    sizes: Counter[_Compiled] = Counter()
    for (form, device), own in by_form.items():
        sizes[form, torch.cuda.get_device_capability(device)] += len(own) * own[0].matrix.values.nbytes
    plan = plan_row_counts(sizes)
    logger.info("Preparing Humming's kernels for %d shapes; the first time, they are compiled", len(plan))

    for (form, device), own in by_form.items():
        row_counts = plan.get((form, torch.cuda.get_device_capability(device)))
        kernels = _checked_kernels(humming, form, own[0].matrix, row_counts) if row_counts else None
        for place in own:
            if kernels and _holds_weights(kernels, place.matrix):
                undo.callback(place.put, place.matrix)
                place.put(_RepackedEachTime(kernels, place.matrix))
    return any(isinstance(place.matrix, _RepackedEachTime) for place in places)


def _by_form(places: list[_Place]) -> dict[tuple[Form, torch.device], list[_Place]]:
    by_form = defaultdict(list)
    for place in places:
        form = form_of(place.matrix) if all(map(_only_multiplies, place.holders)) else None
        if form:
            by_form[form, place.matrix.values.device].append(place)
    return by_form


def _only_multiplies(holder: PackedModule) -> bool:
    """Rows cannot be looked up in Humming's layout, and it takes a lone expert for a dense layer."""
    if isinstance(holder, PackedLinear):
        return not holder.is_read_as_weights
    return holder.matrix.count > 1


def plan_row_counts(sizes: Mapping[_Compiled, int]) -> dict[_Compiled, list[int]]:
    """The row counts to compile each form for, given its matrices' bytes.

    Where that would make too many kernels, each form gets every second count, and the smallest forms none.
    """
    if len(sizes) * len(_ROW_COUNTS) <= _MOST_KERNELS:
        return {compiled: _row_counts(compiled[0]) for compiled in sizes}
    largest = Counter(sizes).most_common(2 * _MOST_KERNELS // len(_ROW_COUNTS))
    return {compiled: _row_counts(compiled[0])[1::2] for compiled, _ in largest}


def _row_counts(form: Form) -> list[int]:
    if not form.experts:
        return list(_ROW_COUNTS)
    return sorted({_ONE_TOKENS_PAIRS, *(pairs * form.experts for pairs in _PAIRS_FOR_EACH_EXPERT)})


def _checked_kernels(
    humming: Any, form: Form, example: TritonMatrix, row_counts: list[int]
) -> HummingKernels | None:
    kernels = None
    try:
        kernels = HummingKernels(humming, form, example.values.device, row_counts)
        fault = kernels_fault(kernels, example)
    except Exception as error:
        fault = raised(error)
    return kernels if report(Trial.judged(f"Humming for {form}", fault)) else None


def _holds_weights(kernels: HummingKernels, matrix: TritonMatrix) -> bool:
    fault = weights_fault(kernels, matrix)
    return not fault or report(Trial.judged(f"Humming for one layer's {kernels.form}", fault))


def _repack_for_good(place: _Place) -> None:
    """Our copy is freed only once Humming's exists."""
    trial = place.matrix
    try:
        place.put(trial.repacked())
    except torch.OutOfMemoryError as error:
        place.put(trial.source)
        report(Trial.judged(f"Humming for one layer's {trial.kernels.form}", raised(error)))
