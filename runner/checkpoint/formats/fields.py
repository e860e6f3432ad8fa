"""Reads the fields that formats have in common: packed codes, scales, zero points and activation order."""

from collections.abc import Collection
from dataclasses import replace

import torch
from torch import Tensor

from runner.kernels.weights import GROUP_STEP, Weights

FP4 = torch.tensor([sign * size for sign in (1, -1) for size in (0, 0.5, 1, 1.5, 2, 3, 4, 6)])  # E2M1

# The outputs and the inputs that share a scale. 0 stands for all of them.
Block = tuple[int, int]
WHOLE_MATRIX: Block = (0, 0)
WHOLE_ROW: Block = (1, 0)


def as_bytes(words: Tensor) -> Tensor:
    """The bytes of each row, little-endian."""
    # By way of one dimension: torch calls a column contiguous whatever its stride, and then cannot view it.
    octets = words.contiguous().view(-1).view(torch.uint8)
    return octets.view(*words.shape[:-1], words.shape[-1] * words.itemsize)


def unpack(words: Tensor, bits: int) -> Tensor:
    """Codes of 4 or 8 bits, one a byte, from rows of words that hold their first code in the lowest bits."""
    octets = as_bytes(words)
    if bits == 8:
        return octets
    pairs = octets.short()  # Several times faster than stacking the halves.
    return as_bytes(pairs.bitwise_or_(pairs << 4).bitwise_and_(0x0F0F))


def packed_bits(words: Tensor, inputs: int) -> int:
    """The width of the codes in rows of `words`, whose last word may be only partly filled."""
    for bits in (4, 8):
        if _ceil_div(inputs * bits, 8 * words.itemsize) == words.shape[-1]:
            return bits
    raise ValueError(f"{words.shape[-1]} words do not hold {inputs} codes of 4 or 8 bits")


def group_size(length: int, groups: int, stated: Collection[int]) -> int:
    """How many of `length` weights share each of `groups` scales.

    `stated` has the sizes that the configuration allows, where 0 or less is the whole length.
    Smaller groups than those are accepted. Larger ones mean that scales are missing.
    """
    sizes = [size if size > 0 else length for size in stated]
    for size in sizes:
        if _ceil_div(length, size) == groups:
            return size
    fewest = _ceil_div(length, max(sizes))
    if groups < fewest or length % groups:
        raise ValueError(f"{groups} scales for {length} weights, where {fewest} are needed")
    return length // groups


def is_usable_group(size: int | None) -> bool:
    return size is None or size <= 0 or size % GROUP_STEP == 0


def powers_of_two(exponents: Tensor) -> Tensor:
    """Scales that are stored as E8M0."""
    return (exponents.float() - 127).exp2()


def with_scales(codes: Tensor, scales: Tensor, blocks: Collection[Block], bits: int = 8) -> Weights:
    """`scales` has one value for each block of `codes`. `blocks` are those that the configuration allows."""
    if scales.ndim == 0:  # a layer that is scaled per tensor, whatever the others are
        blocks = [WHOLE_MATRIX]
    if scales.ndim != 2:
        scales = scales.reshape(-1, 1)
    scales = powers_of_two(scales) if scales.dtype == torch.uint8 else scales.float()
    outputs, inputs = codes.shape
    rows = group_size(outputs, scales.shape[0], [block[0] for block in blocks])
    group = group_size(inputs, scales.shape[1], [block[1] for block in blocks])
    by_output = scales.repeat_interleave(rows, dim=0)[:outputs]
    return Weights(codes, scales=by_output, bits=bits, group=group)


def fp4_weights(pairs: Tensor, scales: Tensor, blocks: Collection[Block], factors: Tensor | None) -> Weights:
    """MXFP4 or NVFP4, with two codes a byte. NVFP4's scales are FP8, and need the matrix's global scale.

    `factors` is that scale; a fused gate and up projection may have one each.
    """
    weights = replace(with_scales(unpack(pairs, 4), scales, blocks, bits=4), levels=FP4)
    if factors is None:
        if scales.dtype == torch.float8_e4m3fn:
            raise ValueError("it lacks its global scale")
        return weights
    assert weights.scales is not None
    by_output = factors.reshape(-1, 1).repeat_interleave(weights.outputs // factors.numel(), dim=0)
    return replace(weights, scales=weights.scales * by_output)


def with_zero_points(weights: Weights, zeros: Tensor) -> Weights:
    """`zeros` has the code that stands for zero in each group: [outputs, groups]."""
    assert weights.scales is not None
    if zeros.shape != weights.scales.shape:
        raise ValueError(
            f"zero points of shape {tuple(zeros.shape)} for scales of {tuple(weights.scales.shape)}"
        )
    centre = 2 ** (weights.bits - 1)
    return replace(weights, offsets=(centre - zeros.float()) * weights.scales.float())


def with_group_index(weights: Weights, index: Tensor) -> Weights:
    """Activation order: `index` has each input's group. Sorting the inputs by it makes each group a run."""
    in_order = torch.arange(weights.inputs, device=index.device) // weights.group
    index = index.long().where(index >= 0, in_order)  # -1 where none was worked out
    groups, order = index.sort(stable=True)
    if not index.is_meta and not groups.equal(in_order):
        raise ValueError("its group index does not give each group the same number of inputs")
    codes = weights.values.gather(1, order.expand(weights.outputs, -1))
    return replace(weights, values=codes, order=order)


def _ceil_div(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
