"""The functions of humming-kernels that the product calls, under their own names and with their checks."""

import json
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any

import torch
import triton
from torch import Tensor

from dev.card.experts import experts_of_pairs
from dev.card.humming import arithmetic
from dev.card.humming.layer import Layer, Specs, check_tensors, require, round_up
from dev.card.machine import Machine
from dev.card.stand_ins import stands_in

_WEIGHT_TENSORS = ("weight", "weight_scale", "zero_point", "bias")
_ROUTING_TENSORS = ("sorted_ids", "expert_ids", "num_tokens_padded")
_WARPS_OF_A_MULTIPROCESSOR = 48


@dataclass(frozen=True)
class Schema:
    b_dtype: str
    bs_dtype: str | None = None
    weight_scale_group_size: int = 0
    has_zero_point: bool = False
    is_fp_zero_point: bool = False


@dataclass(frozen=True)
class Kernel:
    layer: Layer
    block_rows: int


class Humming:
    """`compiled` lists the kernels that a cold cache would have had to compile."""

    def __init__(self, machine: Machine) -> None:
        self.compiled: list[Kernel] = []
        self._machine = machine
        self._loaded: set[tuple[int, torch.device]] = set()

    def package(self) -> Any:
        """What `import humming` gives, once its modules are imported too."""
        kernel_class = SimpleNamespace(prepare_kernels=self.prepare_kernels)
        return SimpleNamespace(
            __version__="0.1.21",
            kernel=SimpleNamespace(humming=SimpleNamespace(HummingKernel=kernel_class)),
            ops=SimpleNamespace(
                get_stream_k_locks_numel=self.get_stream_k_locks_numel, launch_kernel=self.launch_kernel
            ),
            schema=SimpleNamespace(HummingWeightSchema=Schema),
            transform=SimpleNamespace(
                prepare_layer_config=self.prepare_layer_config,
                transform_humming_tensors=self.transform_humming_tensors,
            ),
            tune=SimpleNamespace(get_heuristics_config=self.get_heuristics_config),
        )

    def prepare_layer_config(
        self,
        shape_n: int,
        shape_k: int,
        weight_schema: Schema,
        *,
        num_experts: int | None = None,
        pad_n_to_multiple: int = 1,
        pad_k_to_multiple: int = 1,
        has_bias: bool = False,
        torch_dtype: torch.dtype,
        device: torch.device | None = None,
    ) -> Layer:
        require(torch_dtype in (torch.float16, torch.bfloat16), "16-bit arithmetic")
        a_dtype = str(torch_dtype).removeprefix("torch.")
        return Layer(
            sm_version=self._sm_version(device),
            shape_n=round_up(shape_n, pad_n_to_multiple),
            shape_k=round_up(shape_k, pad_k_to_multiple),
            pad_shape_n=-shape_n % pad_n_to_multiple,
            pad_shape_k=-shape_k % pad_k_to_multiple,
            num_experts=num_experts or 0,
            a_dtype=a_dtype,
            b_dtype=str(weight_schema.b_dtype),
            bs_dtype=str(weight_schema.bs_dtype or a_dtype),
            weight_scale_group_size=weight_schema.weight_scale_group_size,
            has_zero_point=weight_schema.has_zero_point,
            is_fp_zero_point=weight_schema.is_fp_zero_point,
            has_bias=has_bias,
        )

    def get_heuristics_config(
        self, layer: Layer, shape_m: int, *, gemm_type: str = "dense", device: torch.device | None = None
    ) -> dict[str, Any]:
        """As on Hopper, a layer's two products may want blocks of different sizes, and not powers of two."""
        require(layer.sm_version == self._sm_version(device), "the kind of card that the layer was made for")
        rows = round_up(max(1, shape_m // (layer.num_experts or 1)), 8)
        if gemm_type == "indexed" and rows > 8 and layer.shape_k < layer.shape_n:
            rows += 8
        return {"block_shape": (min(rows, 176), 64, 32)}

    def prepare_kernels(
        self, layer_config: str, compute_config: str, tuning_config: str, device: torch.device
    ) -> Tensor:
        """For each range of rows: its two bounds, its kernel's number, and a count of multiprocessors."""
        self._refuse_in_a_capture("compiled a kernel")
        layer = Layer.from_str(layer_config)
        layer.check()
        require(layer.sm_version == self._sm_version(device), "the kind of card that the layer was made for")
        gemm_type = "indexed" if layer.num_experts else "dense"
        require(json.loads(compute_config) == {"gemm_type": gemm_type}, f"the gemm_type {gemm_type}")
        table = []
        for above, up_to, config in json.loads(tuning_config):
            kernel = Kernel(layer, config["block_shape"][0])
            if kernel not in self.compiled:
                self.compiled.append(kernel)
            table += [above, up_to, self.compiled.index(kernel), 0]
        return torch.tensor(table)

    def transform_humming_tensors(self, config: Layer, tensors: dict[str, Tensor]) -> dict[str, Tensor]:
        self._refuse_in_a_capture("repacked weights")
        check_tensors(tensors, config.given_specs())
        device = tensors["weight"].device
        require(device.type == "cuda", "weights that are on a card")
        repacked = arithmetic.repack(config, {name: _moved(it, "cpu") for name, it in tensors.items()})
        return {name: _moved(tensor, device) for name, tensor in repacked.items()}

    def get_stream_k_locks_numel(self, device: torch.device) -> int:
        return 2 * self._machine.card(device).multiprocessors * _WARPS_OF_A_MULTIPROCESSOR

    def launch_kernel(
        self,
        *,
        configs: Tensor,
        inputs: Tensor,
        outputs: Tensor,
        locks: Tensor,
        top_k: int = 1,
        **tensors: Tensor,
    ) -> Tensor:
        require(tensors.keys() <= {*_WEIGHT_TENSORS, *_ROUTING_TENSORS}, "none of these tensors")
        require(configs.is_cpu and configs.dtype == torch.int64, "`configs` to be int64 on the host")
        count = len(inputs) * top_k
        numbers = [it for above, up_to, it, _ in configs.view(-1, 4).tolist() if above < count <= up_to]
        require(bool(numbers), f"a kernel for {count} rows")
        kernel = self.compiled[numbers[0]]
        layer = kernel.layer
        if (numbers[0], inputs.device) not in self._loaded:
            self._refuse_in_a_capture("loaded a kernel onto the card")
            self._loaded.add((numbers[0], inputs.device))

        tensors |= {"inputs": inputs, "outputs": outputs, "locks": locks}
        specs: Specs = {
            "inputs": ((len(inputs), layer.inputs), layer.dtype),
            "outputs": ((count if layer.num_experts else len(inputs), layer.outputs), layer.dtype),
            "locks": ((max(len(locks), self.get_stream_k_locks_numel(inputs.device)),), torch.int32),
        }
        check_tensors(tensors, specs | layer.repacked_specs())
        for name in _ROUTING_TENSORS if layer.num_experts else ():
            require(name in tensors and tensors[name].dtype == torch.int32, f"`{name}` in int32")
        for name, tensor in tensors.items():
            require(tensor.is_contiguous(), f"`{name}` to be contiguous")
            require(
                tensor.data_ptr() % 16 == 0 or name in _ROUTING_TENSORS, f"`{name}` at a multiple of 16 bytes"
            )
        require(layer.sm_version == self._sm_version(inputs.device), "the card that it was compiled for")
        with torch.cuda.device_of(inputs):
            _GEMM[(1,)](kernel=kernel, top_k=top_k, **tensors)
        return outputs

    def _sm_version(self, device: torch.device | None) -> int:
        major, minor = self._machine.card(device).capability
        return 10 * major + minor

    def _refuse_in_a_capture(self, what: str) -> None:
        if torch.cuda.is_current_stream_capturing():
            self._machine.fault(f"Humming {what} while a graph was being recorded")


@stands_in
def humming_gemm(kernel: Kernel, top_k: int, **tensors: Tensor) -> None:
    layer, inputs, outputs = kernel.layer, tensors["inputs"], tensors["outputs"]
    require(not tensors["locks"].any(), "locks that start at zero")
    weights = {name: tensors[name] for name in _WEIGHT_TENSORS if name in tensors}
    if not layer.num_experts:
        outputs.copy_(arithmetic.multiply(layer, inputs, weights))
        return
    pairs, block_experts, padded_count = (tensors[name] for name in _ROUTING_TENSORS)
    experts = experts_of_pairs(pairs, block_experts, padded_count, kernel.block_rows, len(outputs))
    for expert in experts[experts >= 0].unique().tolist():  # The rows of other pairs stay unwritten.
        own = (experts == expert).nonzero()[:, 0]
        own_weights = {name: tensor[expert] for name, tensor in weights.items()}
        outputs[own] = arithmetic.multiply(layer, inputs[own // top_k], own_weights)


# Launched as a Triton program is, so that the card orders it, counts it and records it in graphs.
_GEMM: Any = triton.jit(humming_gemm)


def _moved(tensor: Tensor, device: torch.device | str) -> Tensor:
    """As bytes, since not every type of 8 bits can cross to a simulated card."""
    return tensor.contiguous().view(torch.uint8).to(device).view(tensor.dtype)


@contextmanager
def installed(machine: Machine) -> Iterator[Humming]:
    """Inside the block, `import humming` finds the stand-in."""
    humming = Humming(machine)
    modules = dict(_modules("humming", humming.package()))
    real = {name: sys.modules[name] for name in modules if name in sys.modules}
    sys.modules.update(modules)
    try:
        yield humming
    finally:
        for name in modules:
            del sys.modules[name]
        sys.modules.update(real)


def _modules(name: str, module: Any) -> Iterator[tuple[str, Any]]:
    yield name, module
    for child, value in vars(module).items():
        if isinstance(value, SimpleNamespace):
            yield from _modules(f"{name}.{child}", value)
