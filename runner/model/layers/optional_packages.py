"""Keeps fla, causal-conv1d and mamba-ssm out of a model, whether they are installed or not.

transformers calls their kernels wherever it can import them. They would then make the probe's reference,
which must be plain torch: fla compiles for over a minute, and rounds float32 factors to TF32, which can move
the logits by more than the probe allows.
"""

import inspect
from collections.abc import Callable
from contextlib import ExitStack
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from transformers.integrations import hub_kernels

from runner.model.layers.rebind import functions_reached, rebound, replace_forward


def keep_out_optional_packages(model: nn.Module) -> None:
    """Have this model's layers call transformers' own torch code. Other models are left as they are."""
    forwards = {
        kind: _forward_in_torch(kind.forward) for kind in {type(module) for module in model.modules()}
    }
    for module in model.modules():
        forward = forwards[type(module)]
        if forward is not None:
            replace_forward(module, MethodType(forward, module), ExitStack())


def _forward_in_torch(forward: Any) -> Any:
    """None if it reaches no function that chooses between a package and torch."""
    if not isinstance(inspect.unwrap(forward), FunctionType):
        return None
    replacements = {
        name: _in_torch(function)
        for name, function in functions_reached(forward).items()
        if function.__globals__ is vars(hub_kernels)
    }
    return rebound(forward, replacements) if replacements else None


def _in_torch(chooser: FunctionType) -> Callable[..., Any]:
    """Like transformers' wrapper, it drops the keyword arguments that are meant for the package."""
    function = inspect.unwrap(chooser)
    parameters = inspect.signature(function).parameters

    def call(*args: Any, **kwargs: Any) -> Any:
        return function(*args, **{name: value for name, value in kwargs.items() if name in parameters})

    return call
