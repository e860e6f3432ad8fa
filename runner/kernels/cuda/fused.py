# mypy: allow-untyped-defs, allow-incomplete-defs, allow-untyped-decorators
# ruff: noqa: N803
"""One launch each for operations that take a model eight or ten. All compute in float32."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from runner.kernels.cuda.launch import on_card_of


@triton.jit(do_not_specialize=["inner", "outer_stride", "inner_stride"])
def _rms_norm(
    x, addend, total, weight, output, inner, outer_stride, inner_stride, epsilon, offset,
    SIZE: tl.constexpr, PADDED_SIZE: tl.constexpr,
):  # fmt: skip
    """`x` is [outer, inner, SIZE], with strides counted in rows. `addend` and `total` may be None."""
    row, columns = tl.program_id(0).to(tl.int64), tl.arange(0, PADDED_SIZE)
    real, cells = columns < SIZE, row * SIZE + columns
    source = (row // inner * outer_stride + row % inner * inner_stride) * SIZE + columns
    values = tl.load(x + source, mask=real, other=0.0).to(tl.float32)
    if addend is not None:
        values += tl.load(addend + cells, mask=real, other=0.0).to(tl.float32)
        rounded = values.to(total.dtype.element_ty)  # as the model's own sum is, before its norm
        tl.store(total + cells, rounded, mask=real)
        values = rounded.to(tl.float32)
    gains = tl.load(weight + columns, mask=real).to(tl.float32) + offset
    tl.store(
        output + cells, values * tl.rsqrt(tl.sum(values * values, 0) / SIZE + epsilon) * gains, mask=real
    )


def rms_norm(x: Tensor, *, weight: Tensor, epsilon: float, offset: float) -> Tensor:
    """Scale each row of `x` to a root mean square of 1, then by `offset + weight`."""
    return _normalise(x, None, None, weight, epsilon, offset)


def add_rms_norm(
    x: Tensor, addend: Tensor, *, weight: Tensor, epsilon: float, offset: float
) -> tuple[Tensor, Tensor]:
    """`x + addend`, and the `rms_norm` of that."""
    if (addend.shape, addend.dtype) != (x.shape, x.dtype):
        raise ValueError(f"cannot add {addend.dtype} {tuple(addend.shape)} to {x.dtype} {tuple(x.shape)}")
    total = x.new_empty(x.shape)
    return total, _normalise(x, addend.contiguous(), total, weight, epsilon, offset)


def _normalise(
    x: Tensor, addend: Tensor | None, total: Tensor | None, weight: Tensor, epsilon: float, offset: float
) -> Tensor:
    (size,) = weight.shape
    if x.shape[-1] != size:
        raise ValueError(f"a norm of size {size} cannot take {tuple(x.shape)}")
    rows = x.reshape(-1, x.shape[-2] if x.ndim > 1 else 1, size)  # A merged product's heads need no copy.
    if rows.stride(2) != 1 or rows.stride(0) % size or rows.stride(1) % size:
        rows = rows.clone(memory_format=torch.contiguous_format)
    output, padded = x.new_empty(x.shape), triton.next_power_of_2(size)
    with on_card_of(x, addend, weight):
        _rms_norm[(x.numel() // size,)](
            rows, addend, total, weight, output,
            rows.shape[1], rows.stride(0) // size, rows.stride(1) // size,
            epsilon, offset, size, padded, num_warps=min(max(padded // 512, 1), 16),
        )  # fmt: skip
    return output


@triton.jit(do_not_specialize=["q_head_stride", "q_token_stride", "k_head_stride", "k_token_stride"])
def _rotate(
    query, key, cos, sin, output,
    q_head_stride, q_token_stride, q_dim_stride, k_head_stride, k_token_stride, k_dim_stride,
    HEADS: tl.constexpr, DIM: tl.constexpr, PADDED_DIM: tl.constexpr, TURNED: tl.constexpr,
):  # fmt: skip
    token, head = tl.program_id(0).to(tl.int64), tl.program_id(1).to(tl.int64)  # query heads, then key heads
    dims = tl.arange(0, PADDED_DIM)
    real, turned, first_half = dims < DIM, dims < TURNED, dims < TURNED // 2
    partners = tl.where(first_half, dims + TURNED // 2, dims - TURNED // 2)
    if head < HEADS:
        row = query + head * q_head_stride + token * q_token_stride
        own = tl.load(row + dims * q_dim_stride, mask=real).to(tl.float32)
        partner = tl.load(row + partners * q_dim_stride, mask=turned, other=0.0).to(tl.float32)
    else:
        row = key + (head - HEADS) * k_head_stride + token * k_token_stride
        own = tl.load(row + dims * k_dim_stride, mask=real).to(tl.float32)
        partner = tl.load(row + partners * k_dim_stride, mask=turned, other=0.0).to(tl.float32)
    cosines = tl.load(cos + token * TURNED + dims, mask=turned, other=1.0).to(tl.float32)
    sines = tl.load(sin + token * TURNED + dims, mask=turned, other=0.0).to(tl.float32)
    result = own * cosines + tl.where(first_half, -partner, partner) * sines
    tl.store(output + (token * tl.num_programs(1) + head) * DIM + dims, result, mask=real)


def rotate(query: Tensor, key: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
    """Rotary embedding by halves. `query` and `key` are [1, heads, tokens, dim].

    `cos` and `sin` are [1, tokens, turned]; dimensions past `turned` pass through.
    """
    rows, heads, tokens, dim = query.shape
    kv_heads, turned = key.shape[1], cos.shape[-1]
    angles_fit = cos.shape == sin.shape == (1, tokens, turned) and turned <= dim
    if rows != 1 or key.shape != (1, kv_heads, tokens, dim) or not angles_fit:
        raise ValueError(f"cannot rotate {tuple(query.shape)} and {tuple(key.shape)} by {tuple(cos.shape)}")
    output = query.new_empty((1, tokens, heads + kv_heads, dim))
    with on_card_of(query, key, cos, sin):
        _rotate[tokens, heads + kv_heads](
            query, key, cos.contiguous(), sin.contiguous(), output, *query.stride()[1:], *key.stride()[1:],
            heads, dim, triton.next_power_of_2(dim), turned, num_warps=1,
        )  # fmt: skip
    return output[:, :, :heads].transpose(1, 2), output[:, :, heads:].transpose(1, 2)
