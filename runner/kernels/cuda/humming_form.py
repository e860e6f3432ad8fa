"""Restates a `RowMatrix` as the tensors that humming-kernels takes. It needs only torch.

Ours is `scale * level(code) + offset`. Humming's is `scale * (level(code) - zero_point)`, with the scale in
the type of the arithmetic.
"""

import math
from dataclasses import dataclass
from typing import Literal

import torch
from torch import Tensor

from runner.kernels.codes import unpack
from runner.kernels.matrix import RowMatrix

ZeroPoints = Literal["none", "integer", "float"]

_FP4_LEVELS = [sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)]
_OLDEST_CARD = (7, 5)
_SMALLEST_GROUP, _USUAL_GROUP = 16, 128
_SLICE_CODES = 2**26  # repacked at a time
_MANTISSA_BITS = 23  # of a float32


@dataclass(frozen=True)
class Form:
    """All that Humming compiles into a kernel. Matrices of one form share their kernels."""

    outputs: int
    inputs: int
    experts: int  # 0 for a dense layer
    dtype: torch.dtype
    code_type: str
    group: int  # inputs that share a scale, or 0 for the whole row
    has_exponent_scales: bool  # powers of two in a byte each, as MXFP4's
    zero_points: ZeroPoints
    has_bias: bool

    def __str__(self) -> str:
        return f"{self.outputs}x{self.inputs} {self.code_type} {'experts' if self.experts else 'weights'}"


def form_of(matrix: RowMatrix) -> Form | None:
    """None if Humming cannot hold the matrix."""
    if matrix.scales is None or matrix.dtype not in (torch.float16, torch.bfloat16):
        return None
    if torch.version.hip or torch.cuda.get_device_capability(matrix.values.device) < _OLDEST_CARD:
        return None
    # Rows of inputs and outputs are whole 16-byte vectors, and rows of codes whole 32-bit words.
    if matrix.outputs % 8 or matrix.inputs % 8 or matrix.inputs * matrix.bits % 32:
        return None
    code_type, group = _code_type(matrix), _group(matrix)
    if code_type is None or group is None:
        return None
    return Form(
        outputs=matrix.outputs,
        inputs=matrix.inputs,
        experts=matrix.count if matrix.count > 1 else 0,
        dtype=matrix.dtype,
        code_type=code_type,
        group=group,
        has_exponent_scales=code_type == "float4e2m1" and group > 0 and _has_exponent_scales(matrix),
        zero_points=_kind_of_zero_points(matrix),
        has_bias=matrix.bias is not None,
    )


def restate(matrix: RowMatrix, form: Form) -> dict[str, Tensor]:
    """Humming's tensors by name, before its own padding and repacking. Some share the matrix's memory."""
    scales = _scales(matrix)
    zero_points = None
    if form.zero_points == "float":
        scales, zero_points = _float_zero_points(matrix)
    elif form.zero_points == "integer":
        zero_points = _integer_zero_points(matrix).to(torch.uint8)

    stacked = (form.experts, form.outputs) if form.experts else (form.outputs,)
    groups = form.inputs // (form.group or form.inputs)

    def by_group(values: Tensor) -> Tensor:
        return values.expand(-1, groups).contiguous().view(*stacked, groups)

    tensors = {"weight": _code_words(matrix).view(*stacked, -1)}
    tensors["weight_scale"] = by_group(
        _exponents(scales) if form.has_exponent_scales else scales.to(form.dtype)
    )
    if zero_points is not None:
        tensors["zero_point"] = by_group(zero_points)
    if form.zero_points == "integer":  # These are packed along the outputs.
        words = _as_words(tensors["zero_point"].mT, matrix.bits)
        tensors["zero_point"] = words.mT.clone(memory_format=torch.contiguous_format)
    if matrix.bias is not None:
        tensors["bias"] = matrix.bias.view(stacked)
    return tensors


def _code_type(matrix: RowMatrix) -> str | None:
    if matrix.levels is None and not matrix.is_fp8:
        return f"uint{matrix.bits}"
    if matrix.offsets is not None:  # Only integers have zero points.
        return None
    if matrix.levels is None:
        return "float8e4m3"
    return "float4e2m1" if matrix.levels.tolist() == _FP4_LEVELS else None


def _group(matrix: RowMatrix) -> int | None:
    group = matrix.group
    if group == matrix.inputs:
        if matrix.dtype == torch.bfloat16:
            return 0
        # Humming applies a row's only scale after rounding the sum, which would overflow float16.
        group = math.gcd(matrix.inputs, _USUAL_GROUP)
    # It would split any other group, and hold several times the scales that were planned for.
    is_power_of_two = group.bit_count() == 1
    if is_power_of_two and group >= _SMALLEST_GROUP and matrix.inputs % group == 0:
        return group
    return None


def _scales(matrix: RowMatrix) -> Tensor:
    assert matrix.scales is not None
    assert matrix.factors is not None
    return matrix.scales * matrix.factors[:, None]


def _has_exponent_scales(matrix: RowMatrix) -> bool:
    """Not in float16, where their range is narrow and Humming's kernel would depend on their values."""
    if matrix.dtype != torch.bfloat16:
        return False
    bits = _scales(matrix).view(torch.int32)
    has_sign_or_mantissa = (bits < 0) | (bits % 2**_MANTISSA_BITS != 0)
    return not has_sign_or_mantissa.any()


def _exponents(scales: Tensor) -> Tensor:
    return (scales.view(torch.int32) >> _MANTISSA_BITS).to(torch.uint8).view(torch.float8_e8m0fnu)


def _kind_of_zero_points(matrix: RowMatrix) -> ZeroPoints:
    """AWQ's and GPTQ's offsets are whole steps, symmetric GPTQ's are 0, and GGUF's are anything."""
    if matrix.offsets is None or matrix.scales is None or not matrix.offsets.any():
        return "none"
    if matrix.outputs * matrix.bits % 32:  # Integers would not fill their words.
        return "float"
    offsets = matrix.offsets.float()
    steps = 2 ** (matrix.bits - 1) - _integer_zero_points(matrix)
    # Both were rounded to float16, with a row's largest scale near 1.
    are_whole = torch.isclose(steps * matrix.scales, offsets, rtol=2**-9, atol=2**-14).all()
    return "integer" if are_whole else "float"


def _integer_zero_points(matrix: RowMatrix) -> Tensor:
    """The code that is nearest to standing for 0 in each group, as a float."""
    assert matrix.offsets is not None
    assert matrix.scales is not None
    steps = (matrix.offsets.float() / matrix.scales).nan_to_num().round()
    return torch.clamp(2 ** (matrix.bits - 1) - steps, 0, 2**matrix.bits - 1)


def _float_zero_points(matrix: RowMatrix) -> tuple[Tensor, Tensor]:
    """The scales and zero points. A group with no scale gets one too small to matter beside its offset."""
    assert matrix.offsets is not None
    assert matrix.factors is not None
    scales = _scales(matrix)
    offsets = matrix.offsets * matrix.factors[:, None]
    least = (offsets.abs() * 2**-12).clamp(min=2**-24)  # which float16 still holds
    scales = scales.where(scales.abs() >= least, least).to(matrix.dtype)
    zero_points = 2 ** (matrix.bits - 1) - offsets / scales
    return scales, zero_points.to(matrix.dtype)


def _code_words(matrix: RowMatrix) -> Tensor:
    if matrix.bits in (2, 4, 8):  # Our one plane is already that stream of bits.
        return matrix.values.view(torch.int32)
    words = matrix.values.new_empty(
        (len(matrix.values), matrix.inputs * matrix.bits // 32), dtype=torch.int32
    )
    step = max(1, _SLICE_CODES // matrix.inputs)
    for start in range(0, len(words), step):
        rows = slice(start, start + step)
        high = None if matrix.high is None else matrix.high[rows]
        codes = unpack(matrix.values[rows], high, matrix.bits, matrix.inputs, is_fp8=False)
        words[rows] = _as_words(codes, matrix.bits)
    return words


def _as_words(codes: Tensor, bits: int) -> Tensor:
    """Each row of uint8 codes as one little-endian stream of bits, in int32."""
    eights = codes[..., 0::8].long()  # Eight codes fill `bits` bytes of an int64.
    for place in range(1, 8):
        eights |= codes[..., place::8].long() << (place * bits)
    stream = eights.flatten().view(torch.uint8).view(-1, 8)[:, :bits].contiguous()
    return stream.view(-1).view(torch.int32).view(*codes.shape[:-1], -1)
