"""A model switched to the paged backend by hand, without the checks that loading makes."""

from contextlib import ExitStack
from dataclasses import replace
from importlib import import_module

import torch
from transformers import AutoModelForCausalLM

from runner.engine.layout import CacheLayout
from runner.model.backends import PagedBackend
from runner.model.paged.cache import Kernels
from runner.model.paged.groups import group_layers
from runner.model.paged.survey import survey_layers
from runner.model.probe import Probe

BLOCK_SIZE = 4
CONTEXT = 64


def executors(model, kernel, device="cpu"):
    """Switch `model`, and return a function that makes an executor with a cache of its own."""
    layers = survey_layers(model, ExitStack())
    kernels = Kernels(kernel, import_module(f"runner.kernels.{device}").recurrence_kernel())
    backend = PagedBackend(layers, group_layers(layers, CONTEXT), {device: kernels})
    layout = CacheLayout(0, BLOCK_SIZE, backend.groups.windows, 12 if backend.state_bytes else 0)
    return lambda blocks=256: backend.executor(model, replace(layout, blocks=blocks), torch.get_num_threads())


def paged_model(folder, kernel, device="cpu"):
    """Returns the model, the probe that was taken before the switch, and its `executors`."""
    model = AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager").to(device).eval()
    probe = Probe(model, context=CONTEXT, block_size=BLOCK_SIZE, tolerance=2e-3)
    return model, probe, executors(model, kernel, device)
