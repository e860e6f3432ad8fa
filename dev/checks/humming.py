"""Runs our calls through the real humming-kernels as far as it goes without a card, and times its compiler.

    pip install --target /tmp/humming --no-deps humming-kernels cuda-bindings cuda-pathfinder tabulate
    pip install --target /tmp/humming 'cuda-toolkit[cccl,cudart,nvcc,nvrtc]==13.0.*'
    PYTHONPATH=/tmp/humming python -m dev.checks.humming forms 89   # every form of weights, on sm_89
    PYTHONPATH=/tmp/humming python -m dev.checks.humming 8b-awq 90  # one model's cold start

The library checks each layer, tunes it, compiles it and lays its tensors out. The stand-in must agree on
every shape, and on what the weights stand for. Only the launches are the stand-in's alone.
"""

import argparse
import inspect
import os
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import replace
from importlib import import_module
from types import SimpleNamespace
from typing import Any
from unittest.mock import patch

import psutil
import torch
from torch import Tensor

from dev.card import Card, Machine, simulated
from dev.card.humming import Humming, arithmetic
from dev.card.humming.layer import Layer, check_tensors
from runner.checkpoint.formats.fields import FP4
from runner.kernels.cuda.humming_checks import weights_fault
from runner.kernels.cuda.humming_form import Form, form_of
from runner.kernels.cuda.humming_matrix import HummingKernels, import_humming
from runner.kernels.cuda.matrix import TritonMatrix
from runner.kernels.weights import Weights
from runner.model.swaps.products import plan_row_counts

# A name, multiprocessors, KiB of shared memory, MiB of L2, GB/s and dense TFLOP/s, for Humming's tuning.
_CARDS = {
    75: ("Tesla T4", 40, 64, 4, 320, 65),
    86: ("RTX 3090", 82, 99, 6, 936, 71),
    89: ("RTX 4090", 128, 99, 72, 1008, 165),
    90: ("H100", 132, 227, 50, 3350, 989),
    120: ("RTX 5090", 170, 99, 96, 1792, 210),
}
# Bits, inputs in a group, and what else the weights have.
_FORMS = {
    "awq": (4, 128, "whole offsets"),
    "gptq 3 bits": (3, 128, "whole offsets"),
    "gptq 8 bits": (8, 128, "whole offsets"),
    "q2_k": (2, 16, "offsets"),
    "q4_k": (4, 32, "offsets"),
    "q5_k": (5, 32, "offsets"),
    "q6_k": (6, 16, ""),
    "q8_0": (8, 32, ""),
    "int8": (8, 0, ""),
    "fp8": (8, 0, "fp8"),
    "fp8 blocks": (8, 128, "fp8"),
    "mxfp4": (4, 32, "fp4"),
    "nvfp4": (4, 16, "fp4 with any scales"),
}
_AWQ = Form(0, 0, 0, torch.float16, "uint4", 128, False, "integer", False)
_Q4_K = replace(_AWQ, dtype=torch.bfloat16, group=32, zero_points="float")
_Q6_K = replace(_Q4_K, code_type="uint6", group=16, zero_points="none")
_LLAMA = [(4096, 4096), (28672, 4096), (4096, 14336), (6144, 4096)]
_MODELS = {
    "8b-awq": [(_AWQ, _LLAMA)],
    "8b-q4_k_m": [(_Q4_K, [*_LLAMA, (1024, 4096)]), (_Q6_K, [(1024, 4096), (4096, 14336), (128256, 4096)])],
    "30b-a3b-awq": [
        (_AWQ, [(5120, 2048), (2048, 4096)]),
        (replace(_AWQ, experts=128), [(1536, 2048), (2048, 768)]),
    ],
}


class _Compared(Humming):
    """Gives each call to the real library as well as to the stand-in."""

    def __init__(self, machine: Machine, real: Any) -> None:
        super().__init__(machine)
        self._real = real
        self._configs: dict[Layer, Any] = {}

    def prepare_layer_config(self, *args: Any, **kwargs: Any) -> Layer:
        layer = super().prepare_layer_config(*args, **kwargs)
        schema = self._real.schema.HummingWeightSchema(**vars(kwargs["weight_schema"]))
        config = self._real.transform.prepare_layer_config(*args, **kwargs | {"weight_schema": schema})
        assert Layer.from_str(config.to_str()) == layer
        self._configs[layer] = config
        return layer

    def get_heuristics_config(self, layer: Layer, *args: Any, **kwargs: Any) -> Any:
        return self._real.tune.get_heuristics_config(self._configs[layer], *args, **kwargs)

    def prepare_kernels(self, layer_config: str, *args: Any, **kwargs: Any) -> Tensor:
        config = self._configs[Layer.from_str(layer_config)]
        real = self._real.kernel.humming.HummingKernel.prepare_kernels(config.to_str(), *args, **kwargs)
        table = super().prepare_kernels(layer_config, *args, **kwargs)
        assert real.view(-1, 4)[:, :2].equal(table.view(-1, 4)[:, :2])
        return table

    def transform_humming_tensors(self, config: Layer, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        real = self._real.transform.transform_humming_tensors(self._configs[config], tensors)
        ours = super().transform_humming_tensors(config, tensors)
        assert real.keys() == ours.keys()
        check_tensors(real, config.repacked_specs())
        if config.b_dtype.startswith("uint") and not config.num_experts:  # Floats take a kernel to read.
            parts = [tensors.get(name) for name in ("weight", "weight_scale", "zero_point", "weight_scale_2")]
            meant = self._real.utils.weight.dequantize_weight(
                *parts, self._configs[config].b_dtype, packed=True
            )
            weights, factors = arithmetic.dequantise(config, {name: it.cpu() for name, it in ours.items()})
            assert (meant.cpu() - weights.float() * factors[:, None]).norm() < 0.01 * meant.cpu().norm()
        return ours

    def launch_kernel(self, **arguments: Any) -> Tensor:
        inspect.signature(self._real.ops.launch_kernel).bind(**arguments)
        return super().launch_kernel(**arguments)


@contextmanager
def _real_humming_on(sm: int) -> Iterator[Any]:
    """The library with a made-up card, and with the three things that need a driver taken out."""
    name, multiprocessors, shared_kib, l2_mib, bandwidth, tflops = _CARDS[sm]
    card = SimpleNamespace(
        index=0, name=name, is_ppu=False, sm_version=sm, sm_major=sm // 10, sm_count=multiprocessors,
        max_threads_per_block=1024, max_threads_per_sm={75: 1024, 90: 2048}.get(sm, 1536),
        max_registers_per_sm=65536, max_smem_size=shared_kib * 2**10, l2_cache_size=l2_mib * 2**20,
        memory_bandwidth_gbps=bandwidth, tensorcore_tops={"float16": tflops, "bfloat16": tflops},
    )  # fmt: skip
    real = import_humming()
    import_module("humming.utils.weight")

    def unpack(kernel: Any, inputs: Tensor, outputs: Tensor) -> None:
        outputs.copy_(arithmetic.from_words(inputs.cpu(), kernel.num_bits))

    with ExitStack() as stack:
        machine = stack.enter_context(
            simulated(Card(capability=divmod(sm, 10), multiprocessors=multiprocessors))
        )
        for owner, attribute, value in (
            (torch.version, "cuda", "13.0"),
            (real.utils.device, "_extension", SimpleNamespace(_DeviceInfo=lambda index: card)),
            (real.ops, "register_kernel", lambda path: (hash(path) % 2**31, "humming")),
            (real.kernel.repack_weight.RepackWeightKernel, "__call__", lambda *_, **__: None),
            (real.kernel.unpack_weight.UnpackWeightKernel, "__call__", unpack),
        ):
            stack.enter_context(patch.object(owner, attribute, value))
        yield _Compared(machine, real).package()


def _random_weights(bits: int, group: int, has: str) -> Weights:
    """Of a shape that Humming must pad on both sides, where the group allows it."""
    outputs, inputs = 352, 1152 if group == 128 else 1088
    codes = torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8)
    scales = (1 + torch.rand(outputs, inputs // (group or inputs))) / 2**bits / 16
    offsets = None
    if has.endswith("offsets"):
        offsets = scales * (
            torch.randn_like(scales) if has == "offsets" else torch.randint_like(scales, -2, 3)
        )
    if has == "fp8":
        codes = (100 * torch.randn(outputs, inputs)).clamp(-448, 448).to(torch.float8_e4m3fn)
    if has == "fp4":
        scales = scales.log2().round().exp2()
    return Weights(codes, torch.randn(outputs), scales, offsets, bits, group, FP4 if "fp4" in has else None)


def _check_forms(humming: Any, dtype: torch.dtype) -> bool:
    """Each form as a dense layer with the smallest kernel, and as experts with the largest."""
    device, faults = torch.device("cuda", 0), []
    for name, settings in _FORMS.items():
        for experts, rows in ((1, 8), (4, 2048)):
            matrix = TritonMatrix([_random_weights(*settings) for _ in range(experts)], device, dtype)
            form = form_of(matrix)
            assert form is not None
            faults.append(weights_fault(HummingKernels(humming, form, device, [rows]), matrix))
            print(f"{name}: {form}: {faults[-1] or 'right'}", flush=True)
    return not any(faults)


def _time_cold_start(humming: Any, model: str, sm: int, cache: str) -> None:
    forms = [replace(like, outputs=n, inputs=k) for like, shapes in _MODELS[model] for n, k in shapes]
    before = _processor_seconds()
    for (form, _), row_counts in plan_row_counts({(form, divmod(sm, 10)): 1 for form in forms}).items():
        HummingKernels(humming, form, torch.device("cuda", 0), row_counts)
    kernels = sum("kernel.cubin" in files for _, _, files in os.walk(cache))
    print(f"{model} on sm_{sm}: {kernels} kernels, {_processor_seconds() - before:.0f} s of processor time")


def _processor_seconds() -> float:
    """With those of the compiler's processes, whether they have ended or not."""
    own = psutil.Process()
    return sum(sum(process.cpu_times()[:4]) for process in (own, *own.children(recursive=True)))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("subject", choices=["forms", *_MODELS])
    parser.add_argument("sm", type=int, choices=_CARDS)
    parser.add_argument("--dtype", choices=["bfloat16", "float16"], default="bfloat16", help="for the forms")
    arguments = parser.parse_args()
    with tempfile.TemporaryDirectory() as cache:
        os.environ.update(HUMMING_CACHE_DIR=cache, HUMMING_TMP_DIR=cache)
        with _real_humming_on(arguments.sm) as humming:
            if arguments.subject != "forms":
                _time_cold_start(humming, arguments.subject, arguments.sm, cache)
            elif not _check_forms(humming, getattr(torch, arguments.dtype)):
                sys.exit(1)


if __name__ == "__main__":
    main()
