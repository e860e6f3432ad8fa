"""Learns what each decoder layer will cache before the weights are read.

It is the paged backend's own survey, run on a copy of the model whose weights take no memory.
"""

import copy
import logging
from collections import defaultdict
from contextlib import ExitStack
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn
from transformers.pytorch_utils import Conv1D

from runner.errors import summary
from runner.model.layers.experts import expert_projections
from runner.model.layers.optional_packages import keep_out_optional_packages
from runner.model.paged.attention import Latent
from runner.model.paged.layers import Layer
from runner.model.paged.survey import survey_layers

logger = logging.getLogger(__name__)


@dataclass
class DryRun:
    """By the index of the decoder layer."""

    caches: dict[int, list[Layer]] = field(default_factory=lambda: defaultdict(list))
    latent_values: dict[int, int] = field(default_factory=dict)  # that MLA keeps of its expansion


def dry_run(skeleton: Any, stack: str, dtype: torch.dtype) -> DryRun | None:
    """`stack` names the list of decoder layers. None if the model will not be paged."""
    try:
        return _survey(_hollow_copy(skeleton), stack, dtype)
    except Exception as error:  # It runs the model's own code.
        logger.debug("Planning for padded batches: %s", summary(error))
        return None


def _survey(model: Any, stack: str, dtype: torch.dtype) -> DryRun:
    found = DryRun()
    surveyed: list[Layer] = []  # by the pass that is running
    owners: list[int] = []  # the decoder layer of each

    def begin_pass(_: nn.Module, __: Any, kwargs: dict[str, Any]) -> None:
        nonlocal surveyed
        surveyed = kwargs["paged_step"].layers
        owners.clear()

    def end_layer(index: int, decoder_layer: nn.Module, *_: Any) -> None:
        owners.extend([index] * (len(surveyed) - len(owners)))
        found.latent_values[index] = _drop_latent_buffers(decoder_layer)

    model.register_forward_pre_hook(begin_pass, with_kwargs=True)
    for index, decoder_layer in enumerate(model.get_submodule(stack)):
        decoder_layer.register_forward_hook(partial(end_layer, index))
    for index, layer in zip(owners, survey_layers(model, ExitStack()), strict=True):
        found.caches[index].append(replace(layer, dtype=dtype))
    return found


def _drop_latent_buffers(decoder_layer: nn.Module) -> int:
    """Returns how many values they held."""
    values = 0
    for module in decoder_layer.modules():
        if isinstance(module, Latent):
            for name, buffer in list(module.named_buffers()):
                values += buffer.numel()
                delattr(module, name)
    return values


def _hollow_copy(skeleton: Any) -> Any:
    """Each parameter is a single 1, and the modules with large weights make up their outputs."""
    one = torch.ones((), dtype=torch.float32, device="cpu")
    copies = {id(it): nn.Parameter(one.expand(it.shape), requires_grad=False) for it in skeleton.parameters()}
    model = copy.deepcopy(skeleton, copies).eval()
    keep_out_optional_packages(model)

    generator = torch.Generator().manual_seed(0)

    def noise(width: int) -> Tensor:
        """Another for each module, or the survey would take two layers to share their keys."""
        return torch.randn(width, generator=generator, dtype=torch.float32, device="cpu")

    for module in model.modules():
        if type(module) is nn.Linear:
            module.forward = partial(_linear, noise(module.out_features))  # type: ignore[method-assign]
        elif type(module) is Conv1D:
            module.forward = partial(_linear, noise(module.nf))
        elif isinstance(module, nn.Embedding):
            module.forward = partial(_embedding, noise(module.embedding_dim))  # type: ignore[method-assign]
        elif expert_projections(module):
            module.forward = _experts
    return model


def _linear(row: Tensor, x: Tensor) -> Tensor:
    """It passes a NaN on, as the survey expects."""
    return row + 0 * x.mean(dim=-1, keepdim=True)


def _embedding(row: Tensor, ids: Tensor) -> Tensor:
    return row.repeat(*ids.shape, 1)


def _experts(hidden: Tensor, *_: Tensor) -> Tensor:
    return hidden.clone()
