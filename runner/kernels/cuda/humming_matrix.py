"""Quantised products by humming-kernels, vLLM's back end. Every call into that library is made here."""

import json
from bisect import bisect_left
from collections.abc import Sequence
from importlib import import_module
from typing import Any

import torch
from torch import Tensor, nn

from runner.kernels.cuda.humming_form import Form, restate
from runner.kernels.cuda.matrix import in_stored_order
from runner.kernels.cuda.routing import pair_blocks
from runner.kernels.matrix import Routes, RowMatrix

_RELEASE = "0.1.21.*"  # as in pyproject.toml
_ANY_MORE_ROWS = 2**30
# Humming's tiles must divide the padded shape. Only scales and biases grow with it.
_OUTPUT_MULTIPLE, _INPUT_MULTIPLE = 256, 128


def import_humming() -> Any:
    for module in ("kernel.humming", "ops", "schema", "transform", "tune"):
        import_module(f"humming.{module}")
    return import_module("humming")


def install_command() -> str:
    """The extra brings the headers and the compiler for torch's own CUDA."""
    cuda, _, _ = (torch.version.cuda or "13").partition(".")
    return f"pip install 'humming-kernels[cu{cuda}]=={_RELEASE}'"


class HummingKernels:
    """The kernels for one form of matrix on one card, compiled or read from Humming's cache.

    Each of `row_counts` gets one, which serves up to so many rows, or pairs. The last serves any more.
    Left to itself, Humming would compile up to 33, on the first product.
    """

    def __init__(self, humming: Any, form: Form, device: torch.device, row_counts: Sequence[int]) -> None:
        self.form, self.row_counts = form, row_counts
        self._humming, self._device = humming, device
        with torch.cuda.device(device):
            self._layer = self._describe_layer()
            self._compile()
        # Kernels that run one after another can share these, since each leaves them at zero.
        locks = humming.ops.get_stream_k_locks_numel(device)
        self._locks = torch.zeros(locks, dtype=torch.int32, device=device)

    def _describe_layer(self) -> Any:
        form = self.form
        schema = self._humming.schema.HummingWeightSchema(
            b_dtype=form.code_type,
            bs_dtype="float8e8m0" if form.has_exponent_scales else None,
            weight_scale_group_size=form.group,
            has_zero_point=form.zero_points != "none",
            is_fp_zero_point=form.zero_points == "float",
        )
        return self._humming.transform.prepare_layer_config(
            shape_n=form.outputs,
            shape_k=form.inputs,
            weight_schema=schema,
            num_experts=form.experts,
            pad_n_to_multiple=_OUTPUT_MULTIPLE,
            pad_k_to_multiple=_INPUT_MULTIPLE,
            has_bias=form.has_bias,
            torch_dtype=form.dtype,
            device=self._device,
        )

    def _compile(self) -> None:
        """With Humming's own tuning for each count of rows. It compiles a table's kernels side by side."""
        gemm_type = "indexed" if self.form.experts else "dense"
        tune = self._humming.tune.get_heuristics_config
        configs = [
            tune(self._layer, rows, gemm_type=gemm_type, device=self._device) for rows in self.row_counts
        ]
        self._block_rows: list[int] = [config["block_shape"][0] for config in configs]
        bounds = [0, *self.row_counts[:-1], _ANY_MORE_ROWS]
        table = list(zip(bounds, bounds[1:], configs, strict=False))
        self._table = self._humming.kernel.humming.HummingKernel.prepare_kernels(
            self._layer.to_str(), json.dumps({"gemm_type": gemm_type}), json.dumps(table), self._device
        )

    def repack(self, matrix: RowMatrix) -> dict[str, Tensor]:
        """New tensors in the kernels' layout. `matrix` is left as it is."""
        with torch.cuda.device(self._device):
            tensors = self._humming.transform.transform_humming_tensors(
                self._layer, restate(matrix, self.form)
            )
        return dict(tensors)

    def launch(self, x: Tensor, tensors: dict[str, Any], routes: Routes | None) -> Tensor:
        """It takes compiled kernels by number, so it never compiles."""
        count = len(x) if routes is None else routes.choices.numel()
        out = x.new_empty((count, self.form.outputs))
        if count == 0:
            return out
        if not x.is_contiguous() or x.data_ptr() % 16:
            x = x.clone(memory_format=torch.contiguous_format)
        routing: dict[str, Any] = {}
        if routes:
            kernel = bisect_left(self.row_counts[:-1], count)  # the one that the launcher will choose
            blocks = pair_blocks(routes, self._block_rows[kernel])
            routing = {
                "sorted_ids": blocks.pairs,
                "expert_ids": blocks.experts,
                "num_tokens_padded": blocks.padded_count,
                "top_k": count // len(x),
            }
            if routes.needs_zeros:
                out.zero_()
        self._humming.ops.launch_kernel(
            configs=self._table, inputs=x, outputs=out, locks=self._locks, **tensors, **routing
        )
        return out


class HummingMatrix(nn.Module):
    """A `RowMatrix`'s weights in Humming's layout, which cannot be turned back."""

    order: Tensor | None

    def __init__(self, kernels: HummingKernels, source: RowMatrix) -> None:
        super().__init__()
        self.count, self.outputs, self.inputs = source.count, source.outputs, source.inputs
        self._kernels = kernels
        tensors = kernels.repack(source)
        self._names = list(tensors)
        for name, tensor in (tensors | {"order": source.order}).items():
            self.register_buffer(name, tensor)

    def multiply(self, x: Tensor) -> Tensor:
        rows = in_stored_order(x.reshape(-1, x.shape[-1]), self.order, None)
        return self._kernels.launch(rows, self._tensors(), None).view(*x.shape[:-1], self.outputs)

    def multiply_routed(self, x: Tensor, routes: Routes) -> Tensor:
        return self._kernels.launch(in_stored_order(x, self.order, routes), self._tensors(), routes)

    def rows(self, ids: Tensor) -> Tensor:
        """Slow, since it multiplies the identity. So an embedding's table is never held this way."""
        if self.count > 1:
            raise NotImplementedError("the rows of experts cannot be read from Humming's layout")
        tensors = self._tensors()
        if "bias" in tensors:
            tensors["bias"] = torch.zeros_like(tensors["bias"])
        identity = torch.eye(self.inputs, dtype=self._kernels.form.dtype, device=ids.device)
        return self._kernels.launch(in_stored_order(identity, self.order, None), tensors, None).T[ids]

    def _tensors(self) -> dict[str, Any]:
        return {name: self._buffers[name] for name in self._names}
