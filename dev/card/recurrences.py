"""Stand-ins for the recurrences."""

from typing import Any

from torch import Tensor

from dev.card.stand_ins import stands_in
from runner.kernels.recurrent import ReferenceRecurrences, StateBatch


@stands_in
def _convolve(x: Tensor, weight: Tensor, bias: Tensor, states: Tensor, output: Tensor, **rest: Any) -> None:
    inputs = x, weight, bias if rest["BIASED"] else None
    output.copy_(ReferenceRecurrences().convolve(*inputs, states, _states(rest), activate=rest["ACTIVATE"]))


@stands_in
def _scan(states: Tensor, output: Tensor, **rest: Any) -> None:
    query, key, value, log_decay = (rest[name] for name in ("query", "key", "value", "log_decay"))
    beta = rest["beta"] if rest["DELTA"] else None
    output.copy_(ReferenceRecurrences().scan(query, key, value, log_decay, beta, states, _states(rest)))


def _states(arguments: dict[str, Any]) -> StateBatch:
    targets = arguments["targets"]
    return StateBatch(arguments["query_starts"], arguments["sources"], targets, max_query_len=len(targets))
