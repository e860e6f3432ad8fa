"""Stores codes of 2 to 8 bits in bytes: a plane of each code's low bits, and perhaps a plane of the rest."""

import torch
from torch import Tensor, nn


def low_bits(bits: int) -> int:
    """The width of the first plane. Both planes' widths divide a byte, so 7 bits take 8."""
    if bits > 6:
        return 8
    return 2 if bits < 4 else 4


def pack(codes: Tensor, bits: int) -> tuple[Tensor, Tensor | None]:
    """The low plane and the high plane of rows of uint8 codes."""
    low = low_bits(bits)
    if low == 8:
        return codes, None
    high = pack_fields(codes >> low, bits - low) if bits > low else None
    return pack_fields(codes & (2**low - 1), low), high


def unpack(values: Tensor, high: Tensor | None, bits: int, inputs: int, *, is_fp8: bool) -> Tensor:
    """The inverse of `pack`, for rows of `inputs` codes."""
    low = low_bits(bits)
    if low == 8:
        return values.view(torch.float8_e4m3fn) if is_fp8 else values
    codes = unpack_fields(values, low)[:, :inputs]
    if high is None:
        return codes
    return codes | (unpack_fields(high, bits - low)[:, :inputs] << low)


def pack_fields(fields: Tensor, bits: int) -> Tensor:
    """Neighbours in a row share a byte, the first in its lowest bits. `bits` divides 8."""
    per_byte = 8 // bits
    fields = nn.functional.pad(fields, (0, -fields.shape[1] % per_byte))
    packed = fields[:, ::per_byte]
    for place in range(1, per_byte):
        packed = packed | (fields[:, place::per_byte] << (place * bits))
    return packed


def unpack_fields(packed: Tensor, bits: int) -> Tensor:
    fields = [(packed >> shift) & (2**bits - 1) for shift in range(0, 8, bits)]
    return torch.stack(fields, dim=-1).flatten(1)
