# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
# ruff: noqa: N803
"""An activation and the product with its gate in one launch, computed in float32."""

import triton
import triton.language as tl
from torch import Tensor

from runner.kernels.cuda.launch import on_card_of

_COLUMNS = 1024  # for each program


@triton.jit
def activate_and_multiply(
    gate, up, output, width, gate_stride, up_stride, alpha, limit,
    ACTIVATION: tl.constexpr, COLUMN_STRIDE: tl.constexpr, COLUMNS: tl.constexpr,
):  # fmt: skip
    row = tl.program_id(0).to(tl.int64)
    columns = tl.program_id(1) * COLUMNS + tl.arange(0, COLUMNS)
    real = columns < width
    gates = tl.load(gate + row * gate_stride + columns * COLUMN_STRIDE, mask=real, other=0.0).to(tl.float32)
    ups = tl.load(up + row * up_stride + columns * COLUMN_STRIDE, mask=real, other=0.0).to(tl.float32)
    if ACTIVATION == "silu":
        openness = tl.sigmoid(gates)
    elif ACTIVATION == "gelu":
        openness = (1 + tl.erf(gates * 0.7071067811865476)) / 2
    elif ACTIVATION == "gelu_tanh":  # (1 + tanh(u)) / 2 is sigmoid(2u)
        openness = tl.sigmoid(1.5957691216057308 * (gates + 0.044715 * gates * gates * gates))
    else:
        tl.static_assert(ACTIVATION == "clamped_swiglu")
        gates = tl.minimum(gates, limit)
        ups = tl.minimum(tl.maximum(ups, -limit), limit) + 1
        openness = tl.sigmoid(alpha * gates)
    tl.store(output + row * width + columns, gates * openness * ups, mask=real)


def gated_activation(gate: Tensor, up: Tensor, activation: str) -> Tensor:
    """`ACTIVATIONS[activation](gate) * up`. Columns of a merged product are read in place."""
    if (gate.shape, gate.dtype) != (up.shape, up.dtype):
        raise ValueError(f"cannot gate {up.dtype} {tuple(up.shape)} by {gate.dtype} {tuple(gate.shape)}")
    return _launch(gate, up, activation)


def clamped_swiglu(gate_up: Tensor, *, alpha: float, limit: float) -> Tensor:
    return _launch(gate_up[..., 0::2], gate_up[..., 1::2], "clamped_swiglu", alpha, limit)


def _launch(gate: Tensor, up: Tensor, activation: str, alpha: float = 0.0, limit: float = 0.0) -> Tensor:
    output = gate.new_empty(gate.shape)
    width = gate.shape[-1]
    gate, up = gate.reshape(-1, width), up.reshape(-1, width)
    if not gate.stride(1) == up.stride(1) <= 2:  # A stride that varies would compile a binary each time.
        gate, up = gate.contiguous(), up.contiguous()
    with on_card_of(gate, up):
        activate_and_multiply[len(gate), triton.cdiv(width, _COLUMNS)](
            gate, up, output, width, gate.stride(0), up.stride(0), alpha, limit,
            ACTIVATION=activation, COLUMN_STRIDE=gate.stride(1), COLUMNS=_COLUMNS,
        )  # fmt: skip
    return output
