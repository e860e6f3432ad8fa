"""Stand-ins for the recurrences."""

from typing import Any

from torch import Tensor

from dev.card.stand_ins import stands_in
from runner.kernels.recurrent import ReferenceRecurrences, StateBatch


@stands_in
def convolve_tokens(
    x: Tensor, weight: Tensor, bias: Tensor | None, states: Tensor, output: Tensor, **rest: Any
) -> None:
    batch = _batch(rest, len(x))
    output.copy_(ReferenceRecurrences().convolve(x, weight, bias, states, batch, activate=rest["ACTIVATE"]))


@stands_in
def scan_tokens(states: Tensor, output: Tensor, **rest: Any) -> None:
    """Scans the long sequences too, which leaves the two programs for chunks nothing to do."""
    query, key, value, log_decay, beta = (
        rest[name] for name in ("query", "key", "value", "log_decay", "beta")
    )
    batch = _batch(rest, len(value))
    output.copy_(ReferenceRecurrences().scan(query, key, value, log_decay, beta, states, batch))


@stands_in
def prepare_chunks(**_: Any) -> None:
    pass


@stands_in
def scan_chunks(**_: Any) -> None:
    pass


def _batch(arguments: dict[str, Any], tokens: int) -> StateBatch:
    return StateBatch(arguments["query_starts"], arguments["sources"], arguments["targets"], tokens)
