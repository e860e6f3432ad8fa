"""GGUF's types of block. Each function takes [..., bytes of a block], and gives codes, scales and offsets."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import cache, partial

import gguf
import torch
from torch import Tensor

from runner.checkpoint.formats.coded import Decode
from runner.checkpoint.formats.mxfp4 import FP4, powers_of_two
from runner.kernels.weights import Weights

_Fields = tuple[Tensor, Tensor, Tensor | None]  # A weight is scale * (code - 2 ** (bits - 1)) + offset.


def _half(blocks: Tensor, at: int) -> Tensor:
    return blocks[..., at : at + 2].contiguous().view(torch.float16).float()


def _spread(octets: Tensor, bits: int, run: int) -> Tensor:
    """Each `run` bytes hold `run` values in their lowest `bits`, the next `run` above those, and so on."""
    runs, mask = octets.unflatten(-1, (-1, run)), 2**bits - 1
    if run % 8 == 0:  # Eight bytes at a time.
        runs, mask = (
            runs.clone(memory_format=torch.contiguous_format).view(torch.int64),
            mask * 0x0101010101010101,
        )
    shifts = torch.arange(0, 8, bits, dtype=runs.dtype, device=runs.device)
    shifted: Tensor = runs[..., None, :] >> shifts[:, None]
    return shifted.bitwise_and_(mask).view(torch.uint8).flatten(-3)


def _five_bits(octets: Tensor) -> Tensor:
    return _spread(octets[..., 4:], 4, 16) | _spread(octets[..., :4], 1, 1) << 4


def _q4_0(blocks: Tensor) -> _Fields:
    return _spread(blocks[..., 2:], 4, 16), _half(blocks, 0), None


def _q4_1(blocks: Tensor) -> _Fields:
    return _spread(blocks[..., 4:], 4, 16), _half(blocks, 0), _half(blocks, 2) + 8 * _half(blocks, 0)


def _q5_0(blocks: Tensor) -> _Fields:
    return _five_bits(blocks[..., 2:]), _half(blocks, 0), None


def _q5_1(blocks: Tensor) -> _Fields:
    return _five_bits(blocks[..., 4:]), _half(blocks, 0), _half(blocks, 2) + 16 * _half(blocks, 0)


def _q8_0(blocks: Tensor) -> _Fields:
    return blocks[..., 2:] ^ 128, _half(blocks, 0), None


def _scales_and_least(blocks: Tensor) -> tuple[Tensor, Tensor]:
    """Eight of each, in six bits. The last four borrow their top two bits from the first four's bytes."""
    scales, least, rest = blocks[..., 4:16].chunk(3, dim=-1)
    scales = torch.cat([scales & 63, rest & 15 | scales >> 6 << 4], dim=-1)
    least = torch.cat([least & 63, rest >> 4 | least >> 6 << 4], dim=-1)
    return scales * _half(blocks, 0), least * -_half(blocks, 2)


def _q4_k(blocks: Tensor) -> _Fields:
    scales, least = _scales_and_least(blocks)
    return _spread(blocks[..., 16:], 4, 32), scales, least + 8 * scales


def _q5_k(blocks: Tensor) -> _Fields:
    scales, least = _scales_and_least(blocks)
    codes = _spread(blocks[..., 48:], 4, 32) | _spread(blocks[..., 16:48], 1, 32) << 4
    return codes, scales, least + 16 * scales


def _q6_k(blocks: Tensor) -> _Fields:
    codes = _spread(blocks[..., :128], 4, 64) | _spread(blocks[..., 128:192], 2, 32) << 4
    return codes, blocks[..., 192:208].view(torch.int8) * _half(blocks, 208), None


def _iq4_xs(blocks: Tensor) -> _Fields:
    scales = _spread(blocks[..., 4:8], 4, 1) | _spread(blocks[..., 2:4], 2, 1) << 4
    return _spread(blocks[..., 8:], 4, 16), (scales.float() - 32) * _half(blocks, 0), None


def _mxfp4(blocks: Tensor) -> _Fields:
    return _spread(blocks[..., 1:], 4, 16), powers_of_two(blocks[..., :1]), None


@dataclass(frozen=True)
class _Block:
    fields: Callable[[Tensor], _Fields]
    bits: int
    group: int = 32
    levels: Tensor | None = None


_IQ4 = torch.tensor(gguf.quants.IQ4_NL.kvalues, dtype=torch.float32)
KEPT = {
    "Q4_0": _Block(_q4_0, 4),
    "Q4_1": _Block(_q4_1, 4),
    "Q5_0": _Block(_q5_0, 5),
    "Q5_1": _Block(_q5_1, 5),
    "Q8_0": _Block(_q8_0, 8),
    "Q4_K": _Block(_q4_k, 4),
    "Q5_K": _Block(_q5_k, 5),
    "Q6_K": _Block(_q6_k, 6, group=16),
    "IQ4_NL": _Block(_q4_0, 4, levels=_IQ4),
    "IQ4_XS": _Block(_iq4_xs, 4, levels=_IQ4),
    "MXFP4": _Block(_mxfp4, 4, levels=FP4),
}


@cache
def decoder(kind: gguf.GGMLQuantizationType) -> Decode:
    """For a matrix given as [outputs, blocks, bytes of a block]."""
    return partial(_decode, KEPT[kind.name]) if kind.name in KEPT else partial(_widen, kind)


def can_decode(kind: gguf.GGMLQuantizationType) -> bool:
    return hasattr(gguf.quants, kind.name)


def _decode(block: _Block, parts: Mapping[str, Tensor], inputs: int) -> Weights:
    codes, scales, offsets = block.fields(parts[""])
    offsets = None if offsets is None else offsets.flatten(1)
    return Weights(codes.flatten(1), None, scales.flatten(1), offsets, block.bits, block.group, block.levels)


def _widen(kind: gguf.GGMLQuantizationType, parts: Mapping[str, Tensor], inputs: int) -> Weights:
    blocks = parts[""]
    shape = (len(blocks), blocks.shape[1] * gguf.GGML_QUANT_SIZES[kind][0])
    values = blocks.new_empty(shape, dtype=torch.float16)
    if not blocks.is_meta:
        for rows, wide in zip(blocks.flatten(1).split(1024), values.split(1024), strict=True):
            wide.copy_(torch.from_numpy(gguf.dequantize(rows.cpu().numpy(), kind)))
    return Weights(values)
