"""A stand-in for the cut of top-k and top-p."""

from typing import Any

from torch import Tensor

from dev.card.stand_ins import stands_in
from runner.kernels.cut import reference_cut


@stands_in
def cut_rows(weights: Tensor, amounts: Tensor, **fixed: Any) -> None:
    reference_cut(weights, amounts, count=fixed["COUNT"])
