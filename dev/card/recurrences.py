"""Stand-ins for the recurrences."""

from typing import Any

import torch
from torch import Tensor
from torch.nn.functional import silu, softplus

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


@stands_in
def scan_gates(raw_steps: Tensor, bias: Tensor, rates: Tensor | None, steps: Tensor, **rest: Any) -> None:
    steps.copy_(softplus(raw_steps.flatten(1).float() + bias).clamp(rest["least"], rest["most"]))
    if rates is not None:
        steps.mul_(rates)
        rest["beta"].copy_(rest["raw_beta"].flatten(1).sigmoid())


@stands_in
def gated_rms_norm(x: Tensor, gate: Tensor, weight: Tensor, output: Tensor, **rest: Any) -> None:
    groups, gates = x.float().view(-1, rest["SIZE"]), gate.float().reshape(-1, rest["SIZE"])
    gates = silu(gates) if rest["is_silu"] else gates.sigmoid()
    if rest["gate_first"]:
        groups = torch.rms_norm(groups * gates, [rest["SIZE"]], eps=rest["epsilon"])
    else:
        groups = torch.rms_norm(groups, [rest["SIZE"]], eps=rest["epsilon"]) * gates
    output.copy_(groups.view(x.shape) * weight)


def _batch(arguments: dict[str, Any], tokens: int) -> StateBatch:
    return StateBatch(arguments["query_starts"], arguments["sources"], arguments["targets"], tokens)
