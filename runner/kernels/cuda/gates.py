# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
# ruff: noqa: N803
"""One launch each for the gates before a recurrent layer's scan, and for the gated norm after it.

Both compute in float32, and read their slice of a merged projection where it lies.
"""

import math
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from runner.kernels.cuda.launch import on_card_of

_GATES = 128  # in one program
_SOFTPLUS_IS_LINEAR = tl.constexpr(20.0)  # from here on, as in torch


@triton.jit
def _offset(index, outer_stride, inner_stride, INNER: tl.constexpr, RUN: tl.constexpr):
    """Of the element with that row-major index, in a tensor of [outer, INNER, RUN]."""
    run = index // RUN
    return run // INNER * outer_stride + run % INNER * inner_stride + index % RUN


def _runs(x: Tensor) -> Tensor:
    """As [tokens, inner, run], with each run's values side by side. Only slices of heads have several."""
    runs = x.reshape(-1, x.shape[-2] if x.ndim == 4 else 1, x.shape[-1])
    return runs if runs.stride(2) == 1 else runs.contiguous()


@triton.jit
def _softplus(x):
    """log(1 + exp(x)). A head that remembers for long has an exp(x) so small that the sum would lose it."""
    power = tl.exp(tl.minimum(x, _SOFTPLUS_IS_LINEAR))
    series = power * (1 - power * (1 / 2 - power * (1 / 3 - power / 4)))
    return tl.where(x < _SOFTPLUS_IS_LINEAR, tl.where(power < 1 / 16, series, tl.log(1 + power)), x)


@triton.jit(
    do_not_specialize=["count", "outer_stride", "inner_stride", "beta_outer_stride", "beta_inner_stride"]
)
def scan_gates(
    raw_steps, bias, rates, raw_beta, steps, beta, count,
    outer_stride, inner_stride, beta_outer_stride, beta_inner_stride, least, most,
    INNER: tl.constexpr, RUN: tl.constexpr, PART: tl.constexpr,
):  # fmt: skip
    """PART of the tokens' heads. `rates`, `raw_beta` and `beta` may be None."""
    cells = tl.program_id(0).to(tl.int64) * PART + tl.arange(0, PART)
    real, heads = cells < count, cells % (INNER * RUN)
    raw = tl.load(raw_steps + _offset(cells, outer_stride, inner_stride, INNER, RUN), real, other=0.0)
    sizes = _softplus(raw.to(tl.float32) + tl.load(bias + heads).to(tl.float32))
    sizes = tl.minimum(tl.maximum(sizes, least), most)
    if rates is not None:
        sizes *= tl.load(rates + heads).to(tl.float32)
        raw = tl.load(
            raw_beta + _offset(cells, beta_outer_stride, beta_inner_stride, INNER, RUN), real, other=0.0
        )
        tl.store(beta + cells, tl.sigmoid(raw.to(tl.float32)), real)
    tl.store(steps + cells, sizes, real)


def step_sizes(raw: Tensor, bias: Tensor, limits: tuple[float, float]) -> Tensor:
    """Mamba-2's `softplus(raw + bias)` within `limits`: [tokens, heads] in float32."""
    return _launch_gates(_runs(raw), bias, limits, None, None)[0]


def delta_gates(raw_steps: Tensor, bias: Tensor, rates: Tensor, raw_beta: Tensor) -> tuple[Tensor, Tensor]:
    """`rates * softplus(raw_steps + bias)` in float32, and `sigmoid(raw_beta)`: each is [tokens, heads]."""
    if raw_beta.shape != raw_steps.shape or rates.shape != bias.shape:
        raise ValueError(f"the gates {tuple(raw_steps.shape)} and {tuple(raw_beta.shape)} are not alike")
    return _launch_gates(_runs(raw_steps), bias, (0.0, math.inf), rates, _runs(raw_beta))


def _launch_gates(
    raw_steps: Tensor,
    bias: Tensor,
    limits: tuple[float, float],
    rates: Tensor | None,
    raw_beta: Tensor | None,
) -> tuple[Tensor, Tensor]:
    tokens, inner, run = raw_steps.shape
    if bias.shape != (inner * run,):
        raise ValueError(f"a bias of {tuple(bias.shape)} is not for {inner * run} heads")
    steps = raw_steps.new_empty((tokens, inner * run), dtype=torch.float32)
    beta = raw_steps.new_empty(steps.shape)
    beta_strides = (0, 0) if raw_beta is None else raw_beta.stride()[:2]
    with on_card_of(raw_steps, bias, rates, raw_beta):
        scan_gates[(triton.cdiv(steps.numel(), _GATES),)](
            raw_steps, bias, rates, raw_beta, steps, beta, steps.numel(),
            *raw_steps.stride()[:2], *beta_strides, *map(float, limits),
            INNER=inner, RUN=run, PART=_GATES, num_warps=4,
        )  # fmt: skip
    return steps, beta


class GatedNorm(NamedTuple):
    """An RMS norm over groups of `size` values, times `weight`, times the activation of a gate."""

    weight: Tensor  # for one group or several
    epsilon: float
    size: int
    gate_first: bool  # before the norm, as in Mamba-2
    is_silu: bool  # or else a sigmoid


@triton.jit(do_not_specialize=["gate_first", "is_silu"])
def gated_rms_norm(
    x, gate, weight, output, outer_stride, inner_stride, epsilon, gate_first, is_silu,
    INNER: tl.constexpr, RUN: tl.constexpr, WEIGHTS: tl.constexpr,
    SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr,
):  # fmt: skip
    """One group, which lies within one of the gate's runs."""
    first, columns = tl.program_id(0).to(tl.int64) * SIZE, tl.arange(0, PADDED_SIZE)
    real = columns < SIZE
    values = tl.load(x + first + columns, real, other=0.0).to(tl.float32)
    gates_at = gate + _offset(first, outer_stride, inner_stride, INNER, RUN) + columns
    gates = tl.load(gates_at, real, other=0.0).to(tl.float32)
    gates = tl.sigmoid(gates) * tl.where(is_silu != 0, gates, 1.0)
    normalised = tl.where(gate_first != 0, values * gates, values)
    scale = tl.rsqrt(tl.sum(normalised * normalised, 0) / SIZE + epsilon)
    gains = tl.load(weight + first % WEIGHTS + columns, real).to(tl.float32)
    tl.store(output + first + columns, values * gates * scale * gains, real)


def gated_norm(norm: GatedNorm, x: Tensor, gate: Tensor) -> Tensor:
    """`gate` has a value for each of `x`'s, in the same order, and may have another shape."""
    if x.shape[-1] != len(norm.weight) or x.shape[-1] % norm.size or gate.numel() != x.numel():
        raise ValueError(f"a norm of size {norm.size} cannot take {tuple(x.shape)} and {tuple(gate.shape)}")
    runs = _runs(gate.reshape(x.shape) if gate.shape[-1] % norm.size else gate)
    output, padded = x.new_empty(x.shape), triton.next_power_of_2(norm.size)
    with on_card_of(x, gate, norm.weight):
        gated_rms_norm[(x.numel() // norm.size,)](
            x.contiguous(), runs, norm.weight, output, *runs.stride()[:2],
            norm.epsilon, int(norm.gate_first), int(norm.is_silu),
            INNER=runs.shape[1], RUN=runs.shape[2], WEIGHTS=len(norm.weight),
            SIZE=norm.size, PADDED_SIZE=padded, num_warps=min(max(padded // 512, 1), 16),
        )  # fmt: skip
    return output
