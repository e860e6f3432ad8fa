"""A stand-in for the top-k and top-p filter."""

from typing import Any

from torch import Tensor

from dev.card.stand_ins import stands_in
from runner.kernels.top_filter import reference_top_filter


@stands_in
def top_filter_rows(weights: Tensor, amounts: Tensor, **fixed: Any) -> None:
    reference_top_filter(weights, amounts, count=fixed["COUNT"])
