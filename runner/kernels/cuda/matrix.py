"""Quantised products and experts on a card, with no wait for the host, so that a graph can hold them."""

import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from functools import partial
from typing import Any, Self

import torch
import triton
from torch import Tensor

from runner.kernels.cuda.matrix_programs import dequantise_rows, multiply_rows
from runner.kernels.cuda.routing import pair_blocks
from runner.kernels.matrix import Routes, RowMatrix
from runner.kernels.timing import fastest

_TOLERANCE = 0.02  # bfloat16's rounding makes a quarter of this
_COMPARED_OUTPUTS = 256
_DEQUANTISED_WEIGHTS = 2**25  # at a time


@dataclass(frozen=True)
class Tiling:
    """What one program computes, and how many inputs it takes at a time."""

    rows: int
    outputs: int
    depth: int
    warps: int = 4

    def __str__(self) -> str:
        return f"Triton's {self.rows}x{self.outputs}x{self.depth} tiles"


DEQUANTISED = "cuBLAS on dequantised weights"
GROUPED = "torch's grouped product"
KernelConfig = Tiling | str

_WITHOUT_TENSOR_CORES = Tiling(8, 32, 32, warps=8)  # which Triton uses neither in float32 nor before Ampere
_DEQUANTISING = Tiling(1, 8, 256)
# The candidates for up to so many rows (with experts, rows for each). The last serve any more.
CANDIDATES: dict[int, tuple[KernelConfig, ...]] = {
    1: (Tiling(1, 8, 512), Tiling(1, 8, 256, warps=1), Tiling(16, 32, 128), GROUPED),
    16: (Tiling(16, 32, 128), Tiling(16, 64, 128), _WITHOUT_TENSOR_CORES, DEQUANTISED, GROUPED),
    64: (DEQUANTISED, GROUPED, Tiling(64, 64, 64), _WITHOUT_TENSOR_CORES),
    256: (DEQUANTISED, GROUPED, Tiling(64, 64, 64), Tiling(64, 128, 64), _WITHOUT_TENSOR_CORES),
}
_DEFAULTS = (DEQUANTISED, Tiling(16, 32, 128), _WITHOUT_TENSOR_CORES)  # the first that a matrix allows
_DEFAULT_ROWS = 16
# The config for each count of rows in CANDIDATES. None leaves the product to torch.
Configs = Mapping[int, KernelConfig | None]
ConfigsByShape = dict[object, Configs]


class TritonMatrix(RowMatrix):
    """Until it is given configs, torch multiplies it."""

    configs: Configs = dict.fromkeys(CANDIDATES)

    def use_default(self, known: ConfigsByShape) -> Self:
        """Take one config for any count of rows, if it is right on this card. That compiles one program.

        It serves until projections have been merged, and the shapes that will run are known.
        """
        if self._shape not in known:
            config = self._fastest(_DEFAULT_ROWS, self._allowed(_DEFAULTS)[:1])
            known[self._shape] = dict.fromkeys(CANDIDATES, config)
        self.configs = known[self._shape]
        return self

    def autotune(self, known: ConfigsByShape) -> Self:
        """Keep the fastest candidates that are right on this card, unless `known` has this shape's."""
        if self._shape not in known:
            known[self._shape] = {
                rows: self._fastest(rows, self._allowed(candidates))
                for rows, candidates in CANDIDATES.items()
            }
        self.configs = known[self._shape]
        return self

    @property
    def _shape(self) -> object:
        return self.values.device, self.kind, self.count, self.outputs

    def multiply(self, x: Tensor) -> Tensor:
        return self.run(self._config(x.numel() // self.inputs), x)

    def multiply_routed(self, x: Tensor, routes: Routes) -> Tensor:
        # With a pair for every second expert, few experts are read twice, and sorting would cost more.
        return self.run(self._config(2 * routes.choices.numel() / self.count), x, routes)

    def rows(self, ids: Tensor) -> Tensor:
        triton_works = any(self.configs.values())
        if self.scales is None or self.order is not None or not triton_works:
            return super().rows(ids)
        return self._dequantise_in_one_launch(ids.flatten().long()).view(*ids.shape, self.inputs)

    def run(self, config: KernelConfig | None, x: Tensor, routes: Routes | None = None) -> Tensor:
        if x.shape[-1] != self.inputs or x.dtype != self.dtype:
            raise ValueError(
                f"the matrix takes {self.inputs} values of {self.dtype}, not {x.shape[-1]} of {x.dtype}"
            )
        if isinstance(config, Tiling) and x.numel():
            return self._multiply_in_tiles(config, x, routes)
        if routes is None:
            if config is None:
                return super().multiply(x)
            return self._multiply(x, 0, self._dequantise_in_one_launch, _DEQUANTISED_WEIGHTS)
        if config == GROUPED and x.numel():
            return self._multiply_grouped(x, routes)
        return super().multiply_routed(x, routes)

    def allows(self, config: KernelConfig, generation: int) -> bool:
        """Whether `config` is worth a trial on a card whose compute capability starts with `generation`."""
        if config == DEQUANTISED:
            return self.count == 1
        if isinstance(config, Tiling):
            has_tensor_cores = generation >= 8 and self.dtype != torch.float32
            wants_tensor_cores = config != _WITHOUT_TENSOR_CORES
            return config.rows == 1 or has_tensor_cores == wants_tensor_cores
        # Anywhere else, torch's grouped product loops on the host.
        are_plain_experts = self.count > 1 and self.scales is None and self.dtype == torch.bfloat16
        is_aligned = self.inputs % 8 == 0 and self.outputs % 8 == 0
        return are_plain_experts and is_aligned and generation in (9, 10)

    def _config(self, rows: float) -> KernelConfig | None:
        for most in CANDIDATES:
            if rows <= most:
                return self.configs[most]
        return self.configs[max(CANDIDATES)]

    def _allowed(self, candidates: Sequence[KernelConfig]) -> list[KernelConfig]:
        generation, _ = torch.cuda.get_device_capability(self.values.device)
        return [config for config in candidates if self.allows(config, generation)]

    def _fastest(self, rows: int, candidates: Sequence[KernelConfig]) -> KernelConfig | None:
        device = self.values.device
        generator = torch.Generator().manual_seed(0)
        tokens = rows if self.count == 1 else max(1, rows * self.count // 8)
        x = torch.randn((tokens, self.inputs), generator=generator).to(device, self.dtype)
        choices = torch.randint(self.count, (tokens, 2), generator=generator).to(device)

        def some_outputs(config: KernelConfig | None) -> Tensor:
            routes = None if self.count == 1 else Routes(choices, self.count)
            return self.run(config, x, routes)[:, :: max(1, self.outputs // _COMPARED_OUTPUTS)]

        subject = f"{self.outputs}x{self.inputs} {'weights' if self.count == 1 else 'experts'}, {rows} rows"
        configs = {f"{config} for {subject}": config for config in candidates}
        runs: dict[str, Callable[[], Tensor]] = {
            name: partial(some_outputs, it) for name, it in configs.items()
        }
        winner = fastest(runs, some_outputs(None), _TOLERANCE)
        return configs[winner] if winner else None

    def _multiply_in_tiles(self, tile: Tiling, x: Tensor, routes: Routes | None) -> Tensor:
        shape = x.shape[:-1] if routes is None else (routes.choices.numel(),)
        out = x.new_empty((*shape, self.outputs))
        count = math.prod(shape)
        blocks = triton.cdiv(count, tile.rows)
        choices = pairs = block_experts = padded_count = None
        if routes and tile.rows == 1:
            choices = routes.choices.long().contiguous()
        elif routes:
            pairs, block_experts, padded_count = pair_blocks(routes, tile.rows)
            blocks = len(block_experts)
            if routes.needs_zeros:
                out.zero_()
        x = in_stored_order(x, self.order, routes).contiguous()
        repeats = count * self.inputs // x.numel()
        with torch.cuda.device_of(x):
            multiply_rows[blocks, triton.cdiv(self.outputs, tile.outputs)](
                x, out, choices, pairs, block_experts, padded_count, count, repeats, self.count, self.outputs,
                bias=self.bias, ROWS=tile.rows, **self._arguments(tile),
            )  # fmt: skip
        return out

    def _multiply_grouped(self, x: Tensor, routes: Routes) -> Tensor:
        pairs, starts = routes.by_expert
        choices = routes.choices.view(-1, 1)
        weights = self.values.view(self.count, self.outputs, self.inputs).mT
        pairs_per_row = len(pairs) // len(x)
        products = torch._grouped_mm(x[pairs // pairs_per_row], weights, starts[1:].int())
        out = torch.empty_like(products).index_copy_(0, pairs, products)
        if self.bias is not None:
            out += self.bias.view(self.count, -1)[choices[:, 0].clamp(max=self.count - 1)]
        return out.masked_fill_(choices >= self.count, 0)

    def _dequantise_in_one_launch(self, rows: slice | Tensor) -> Tensor:
        if isinstance(rows, Tensor):
            ids, first, count = rows, 0, len(rows)
        else:
            ids, first, count = None, rows.start, rows.stop - rows.start
        out = self.values.new_empty((count, self.inputs), dtype=self.dtype)
        grid = triton.cdiv(count, _DEQUANTISING.outputs), triton.cdiv(self.inputs, _DEQUANTISING.depth)
        with torch.cuda.device_of(out):
            dequantise_rows[grid](out, ids, first, count, **self._arguments(_DEQUANTISING))
        return out

    def _arguments(self, tile: Tiling) -> dict[str, Any]:
        """What both programs need to read the weights."""
        names = ("values", "high", "scales", "offsets", "levels", "factors", "inputs", "group")
        return {
            **{name: getattr(self, name) for name in names},
            "width": self.values.shape[1],
            "high_width": 0 if self.high is None else self.high.shape[1],
            "groups": 0 if self.scales is None else self.scales.shape[1],
            "BITS": self.bits,
            "IS_FP8": self.is_fp8,
            "OUTPUTS": tile.outputs,
            "DEPTH": tile.depth,
            "RUN": math.gcd(self.group, tile.depth) if self.group < self.inputs else tile.depth,
            "num_warps": tile.warps,
        }


def in_stored_order(x: Tensor, order: Tensor | None, routes: Routes | None) -> Tensor:
    """`x` with its columns in GPTQ's act-order. Experts have an order each, so each pair then gets a row."""
    if order is None:
        return x
    if routes is None:
        return x.index_select(-1, order[0])
    experts = routes.choices.flatten().clamp(max=len(order) - 1)
    return x.repeat_interleave(len(experts) // len(x), dim=0).gather(1, order[experts].long())
