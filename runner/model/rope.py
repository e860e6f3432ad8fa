"""Rotary embeddings whose frequencies depend on the sequence's length: LongRoPE and dynamic scaling.

transformers picks the frequencies from the largest position in the batch, so one long sequence would change
its neighbours' logits, and the first chunks of a long prompt would be rotated as if it were short.
"""

import inspect
from collections import defaultdict
from collections.abc import Callable
from contextlib import ExitStack
from dataclasses import dataclass
from functools import partial
from types import MethodType
from typing import Any

import torch
from torch import Tensor

from runner.engine.plan import Plan, Span, wants_hidden_states
from runner.model.interface import Executor, ExecutorWrapper, StepOutput
from runner.model.layers.rebind import own_forward, replace_forward
from runner.model.passes import input_device
from runner.model.rope_scaling import RopeScaling, rope_scaling


@dataclass(frozen=True)
class RopeSteering:
    """The rotary modules pick their frequencies as if the batch also held `last_position`."""

    scaling: RopeScaling
    last_position: Tensor  # [1, 1]; a tensor, so that a CUDA graph sees it change


def steer_rope(model: Any, context: int) -> RopeSteering | None:
    """Take the choice of frequencies from the model's rotary modules. None if there is none to make."""
    scaling = rope_scaling(model.config.get_text_config())
    if scaling is None:
        return None
    modules = [module for module in model.modules() if hasattr(module, "rope_type")]
    for_good = ExitStack()
    if context <= scaling.switch:
        # The decorator that chooses reads the positions on the host, which no CUDA graph can.
        for module in modules:
            replace_forward(module, MethodType(inspect.unwrap(type(module).forward), module), for_good)
        return None
    last_position = torch.zeros((1, 1), dtype=torch.int64, device=input_device(model))
    for module in modules:
        replace_forward(
            module, partial(_rotate, own_forward(module), last_position, scaling.dynamic), for_good
        )
    return RopeSteering(scaling, last_position)


class RopeGroups(ExecutorWrapper):
    """An `Executor` that gives each group of sequences with the same frequencies a pass of its own."""

    def __init__(self, executor: Executor, steering: RopeSteering) -> None:
        super().__init__(executor)
        self._steering = steering

    def forward(self, plan: Plan, drawn: Tensor | None = None) -> StepOutput:
        groups: dict[int, list[Span]] = defaultdict(list)
        for span in plan.spans:
            groups[self._steering.scaling.last_position(span)].append(span)
        if len(groups) == 1:
            self._steering.last_position.fill_(next(iter(groups)))
            return self._executor.forward(plan, drawn)

        is_wanted = wants_hidden_states(plan.spans)
        logits: dict[int, Tensor] = {}
        hidden_states: dict[int, Tensor] = {}
        for last_position, spans in groups.items():
            self._steering.last_position.fill_(last_position)
            spans = [span._replace(wants_hidden_states=is_wanted) for span in spans]
            output = self._executor.forward(Plan(spans), drawn)
            logits |= _by_sequence(output.logits, spans)
            if output.hidden_states is not None:
                hidden_states |= _by_sequence(output.hidden_states, spans)
        return StepOutput(_in_order(logits, plan), _in_order(hidden_states, plan) if hidden_states else None)


def _by_sequence(rows: Tensor, spans: list[Span]) -> dict[int, Tensor]:
    parts = rows.split([span.outputs for span in spans])
    return {span.key: part for span, part in zip(spans, parts, strict=True)}


def _in_order(parts: dict[int, Tensor], plan: Plan) -> Tensor:
    return torch.cat([parts[span.key] for span in plan.spans])


def _rotate(
    forward: Callable[..., tuple[Tensor, Tensor]],
    last: Tensor,
    dynamic: bool,
    x: Tensor,
    position_ids: Tensor,
    *args: Any,
    **kwargs: Any,
) -> tuple[Tensor, Tensor]:
    """A rotary module's forward, shown one more position so that it picks that position's frequencies."""
    if dynamic:  # The module keeps the longest length that it has seen, until it sees a short one.
        forward(x, torch.zeros_like(position_ids[:, :1]), *args, **kwargs)
    extra = last.to(position_ids.device).expand(len(position_ids), 1)
    cos, sin = forward(x, torch.cat([position_ids, extra], dim=1), *args, **kwargs)
    return cos[:, :-1], sin[:, :-1]
