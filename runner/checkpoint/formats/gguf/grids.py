"""GGUF's IQ2 and IQ3 blocks: an index picks 4 or 8 magnitudes from a grid, and a bit gives each a sign.

A grid has at most 8 different magnitudes, so a weight becomes a code of 4 bits: its magnitude's rank, and
8 more if it is negative.
"""

from functools import cache

import gguf
import torch
from torch import Tensor

from runner.checkpoint.formats.gguf.bits import Fields, as_words, float16_at, split_bits

_NEGATIVE = 8


def levels(name: str) -> Tensor:
    """What each of the 16 codes stands for."""
    magnitudes = torch.zeros(_NEGATIVE)
    known = getattr(gguf.quants, name).grid_map
    magnitudes[: len(known)] = torch.tensor(known)
    return torch.cat([magnitudes, -magnitudes])


def iq2_xxs(blocks: Tensor) -> Fields:
    groups = blocks[..., 2:].unflatten(-1, (8, 8))  # for 32 weights: 4 indices, then a word
    signs, scales = _signs_and_scales(groups[..., 4:].flatten(-2))
    codes = _codes("IQ2_XXS", groups[..., :4].flatten(-2), signs)
    return Fields(codes, _odd(scales) * float16_at(blocks, 0) / 8)


def iq2_xs(blocks: Tensor) -> Fields:
    words = as_words(blocks[..., 2:66], torch.int16)  # for 8 weights: an index of 9 bits, then 7 signs
    codes = _codes("IQ2_XS", words & 511, _with_eighth_sign(words >> 9))
    return Fields(codes, _odd(split_bits(blocks[..., 66:], 4, 1)) * float16_at(blocks, 0) / 8)


def iq2_s(blocks: Tensor) -> Fields:
    indices = blocks[..., 2:34] | split_bits(blocks[..., 66:74], 2, 1).int() << 8
    codes = _codes("IQ2_S", indices, signs=blocks[..., 34:66])
    return Fields(codes, _odd(split_bits(blocks[..., 74:], 4, 1)) * float16_at(blocks, 0) / 8)


def iq3_xxs(blocks: Tensor) -> Fields:
    signs, scales = _signs_and_scales(blocks[..., 66:])
    return Fields(_codes("IQ3_XXS", blocks[..., 2:66], signs), _odd(scales) * float16_at(blocks, 0) / 4)


def iq3_s(blocks: Tensor) -> Fields:
    indices = blocks[..., 2:66] | split_bits(blocks[..., 66:74], 1, 1).int() << 8
    codes = _codes("IQ3_S", indices, signs=blocks[..., 74:106])
    return Fields(codes, _odd(split_bits(blocks[..., 106:], 4, 1)) * float16_at(blocks, 0))


def _codes(name: str, indices: Tensor, signs: Tensor) -> Tensor:
    """`signs` has a bit for each weight, the first in a byte's lowest."""
    ranks = _look_up(_grid(name), indices)
    return ranks | _look_up(_sign_codes(), signs)


def _look_up(table: Tensor, indices: Tensor) -> Tensor:
    """The bytes of each entry in turn. An entry is one word, since that is quickest to gather."""
    found = table.to(indices.device).index_select(0, indices.flatten().int())
    return found.view(torch.uint8).view(*indices.shape[:-1], -1)


@cache
def _grid(name: str) -> Tensor:
    """For each index, the ranks of its magnitudes."""
    kind = getattr(gguf.quants, name)
    kind.init_grid()
    ranks = torch.searchsorted(torch.tensor(kind.grid_map).float(), torch.tensor(kind.grid[0, 0]))
    word = torch.int32 if ranks.shape[1] == 4 else torch.int64
    return ranks.to(torch.uint8).view(word).flatten()


@cache
def _sign_codes() -> Tensor:
    """For each byte of signs, what they add to eight codes."""
    signs = split_bits(torch.arange(256, dtype=torch.uint8), 1, 1)
    return (signs * _NEGATIVE).view(torch.int64)


def _signs_and_scales(octets: Tensor) -> tuple[Tensor, Tensor]:
    """A word serves 32 weights: four times 7 signs, and then a scale of 4 bits."""
    words = as_words(octets, torch.int32)
    sevens = torch.stack([words >> shift for shift in (0, 7, 14, 21)], dim=-1).flatten(-2)
    return _with_eighth_sign(sevens), words >> 28 & 15


def _with_eighth_sign(fields: Tensor) -> Tensor:
    """The low 7 bits of each field are signs. The eighth makes the number of negative weights even."""
    signs = (fields & 127).to(torch.uint8)
    parity = signs
    for shift in (4, 2, 1):
        parity = parity ^ parity >> shift
    return signs | parity << 7


def _odd(scales: Tensor) -> Tensor:
    """A stored scale counts the odd numbers."""
    return 2 * scales.float() + 1
