"""GGUF's types of block, as `Weights`. Each type's function takes [..., bytes of a block]."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial

import gguf
import torch
from torch import Tensor

from runner.checkpoint.formats.coded import Decode
from runner.checkpoint.formats.fields import FP4, powers_of_two
from runner.checkpoint.formats.gguf import grids
from runner.checkpoint.formats.gguf.bits import Fields, float16_at, split_bits
from runner.kernels.weights import Weights

GLOBAL_SCALE = ".scale"  # the suffix of a tensor beside an NVFP4 matrix, which multiplies all of it
_DEQUANTISED_ROWS = 1024  # at a time


def _from_least(codes: Tensor, bits: int, scales: Tensor, least: Tensor) -> Fields:
    """Where a weight is `scale * code + least`. Our codes count from the middle of their range."""
    return Fields(codes, scales, least + 2 ** (bits - 1) * scales)


def _five_bits(octets: Tensor) -> Tensor:
    return split_bits(octets[..., 4:], 4, 16) | split_bits(octets[..., :4], 1, 1) << 4


def _q4_0(blocks: Tensor) -> Fields:
    return Fields(split_bits(blocks[..., 2:], 4, 16), float16_at(blocks, 0))


def _q4_1(blocks: Tensor) -> Fields:
    return _from_least(split_bits(blocks[..., 4:], 4, 16), 4, float16_at(blocks, 0), float16_at(blocks, 2))


def _q5_0(blocks: Tensor) -> Fields:
    return Fields(_five_bits(blocks[..., 2:]), float16_at(blocks, 0))


def _q5_1(blocks: Tensor) -> Fields:
    return _from_least(_five_bits(blocks[..., 4:]), 5, float16_at(blocks, 0), float16_at(blocks, 2))


def _q8_0(blocks: Tensor) -> Fields:
    return Fields(blocks[..., 2:] ^ 128, float16_at(blocks, 0))


def _q2_k(blocks: Tensor) -> Fields:
    scales = (blocks[..., :16] & 15) * float16_at(blocks, 80)
    least = (blocks[..., :16] >> 4) * -float16_at(blocks, 82)
    return _from_least(split_bits(blocks[..., 16:80], 2, 32), 2, scales, least)


def _q3_k(blocks: Tensor) -> Fields:
    codes = split_bits(blocks[..., 32:96], 2, 32) | split_bits(blocks[..., :32], 1, 32) << 2
    scales = split_bits(blocks[..., 96:104], 4, 8) | split_bits(blocks[..., 104:108], 2, 4) << 4
    return Fields(codes, (scales.float() - 32) * float16_at(blocks, 108))


def _scales_and_least(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Eight of each, in six bits. The last four borrow their top two bits from the first four's bytes."""
    scales, least, rest = blocks[..., 4:16].chunk(3, dim=-1)
    scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], dim=-1)
    least = torch.cat([least & 63, rest >> 4 | least >> 6 << 4], dim=-1)
    return scales * float16_at(blocks, 0), least * -float16_at(blocks, 2)


def _q4_k(blocks: Tensor) -> Fields:
    return _from_least(split_bits(blocks[..., 16:], 4, 32), 4, *_scales_and_least(blocks))


def _q5_k(blocks: Tensor) -> Fields:
    codes = split_bits(blocks[..., 48:], 4, 32) | split_bits(blocks[..., 16:48], 1, 32) << 4
    return _from_least(codes, 5, *_scales_and_least(blocks))


def _q6_k(blocks: Tensor) -> Fields:
    codes = split_bits(blocks[..., :128], 4, 64) | split_bits(blocks[..., 128:192], 2, 32) << 4
    return Fields(codes, blocks[..., 192:208].view(torch.int8) * float16_at(blocks, 208))


def _iq4_xs(blocks: Tensor) -> Fields:
    scales = split_bits(blocks[..., 4:8], 4, 1) | split_bits(blocks[..., 2:4], 2, 1) << 4
    return Fields(split_bits(blocks[..., 8:], 4, 16), (scales.float() - 32) * float16_at(blocks, 0))


def _mxfp4(blocks: Tensor) -> Fields:
    return Fields(split_bits(blocks[..., 1:], 4, 16), powers_of_two(blocks[..., :1]))


def _nvfp4(blocks: Tensor) -> Fields:
    scales = blocks[..., :4].view(torch.float8_e4m3fn).float().nan_to_num(0)
    return Fields(split_bits(blocks[..., 4:], 4, 8), scales)


@dataclass(frozen=True)
class _BlockType:
    fields: Callable[[Tensor], Fields]
    bits: int
    group: int = 32
    levels: Tensor | None = None


_IQ4 = torch.tensor(gguf.quants.IQ4_NL.kvalues, dtype=torch.float32)
# The types that stay quantised in memory.
KEPT = {
    "Q4_0": _BlockType(_q4_0, 4),
    "Q4_1": _BlockType(_q4_1, 4),
    "Q5_0": _BlockType(_q5_0, 5),
    "Q5_1": _BlockType(_q5_1, 5),
    "Q8_0": _BlockType(_q8_0, 8),
    "Q2_K": _BlockType(_q2_k, 2, group=16),
    "Q3_K": _BlockType(_q3_k, 3, group=16),
    "Q4_K": _BlockType(_q4_k, 4),
    "Q5_K": _BlockType(_q5_k, 5),
    "Q6_K": _BlockType(_q6_k, 6, group=16),
    "IQ2_XXS": _BlockType(grids.iq2_xxs, 4, levels=grids.levels("IQ2_XXS")),
    "IQ2_XS": _BlockType(grids.iq2_xs, 4, group=16, levels=grids.levels("IQ2_XS")),
    "IQ2_S": _BlockType(grids.iq2_s, 4, group=16, levels=grids.levels("IQ2_S")),
    "IQ3_XXS": _BlockType(grids.iq3_xxs, 4, levels=grids.levels("IQ3_XXS")),
    "IQ3_S": _BlockType(grids.iq3_s, 4, levels=grids.levels("IQ3_S")),
    "IQ4_NL": _BlockType(_q4_0, 4, levels=_IQ4),
    "IQ4_XS": _BlockType(_iq4_xs, 4, levels=_IQ4),
    "MXFP4": _BlockType(_mxfp4, 4, levels=FP4),
    "NVFP4": _BlockType(_nvfp4, 4, group=16, levels=FP4),
}


@cache
def decoder(kind: gguf.GGMLQuantizationType) -> Decode:
    """For a matrix given as [outputs, blocks, bytes of a block]."""
    if kind.name in KEPT:
        return partial(_decode, KEPT[kind.name])
    return partial(_dequantise, kind)


def can_decode(kind: gguf.GGMLQuantizationType) -> bool:
    return hasattr(gguf.quants, kind.name)


def _decode(kind: _BlockType, parts: Mapping[str, Tensor], inputs: int) -> Weights:
    codes, scales, offsets = kind.fields(parts[""])
    if GLOBAL_SCALE in parts:
        scales = scales * parts[GLOBAL_SCALE]
    return Weights(
        codes.flatten(1),
        scales=scales.flatten(1),
        offsets=None if offsets is None else offsets.flatten(1),
        bits=kind.bits,
        group=kind.group,
        levels=kind.levels,
    )


def _dequantise(kind: gguf.GGMLQuantizationType, parts: Mapping[str, Tensor], inputs: int) -> Weights:
    blocks = parts[""]
    block_weights, _ = gguf.GGML_QUANT_SIZES[kind]
    values = blocks.new_empty((len(blocks), blocks.shape[1] * block_weights), dtype=torch.float16)
    if not blocks.is_meta:
        for start in range(0, len(blocks), _DEQUANTISED_ROWS):
            rows = slice(start, start + _DEQUANTISED_ROWS)
            values[rows] = torch.from_numpy(gguf.dequantize(blocks[rows].flatten(1).cpu().numpy(), kind))
    return Weights(values)
