"""One layer's KV cache in plain torch: its size, and its writes and reads, exact or in 8 bits.

In 8 bits, a head's key and its value each have a scale for every token, which takes the largest magnitude to
127. So a token's codes depend on that token alone. A latent's key is its value followed by a rotary part, and
its key scale is that part's.
"""

from dataclasses import replace

import torch
from torch import Tensor
from torch.nn.functional import pad

from runner.kernels.paged import HeadShape, LayerCache, PagedAttention

LARGEST_CODE = 127
LEAST_PEAK = 1e-20  # gives zeros a scale that can be divided by
_SCALE_BYTES = torch.float32.itemsize


def token_bytes(shape: HeadShape, dtype: torch.dtype) -> int:
    """Of a cache of `dtype`."""
    if dtype != torch.int8:
        return shape.size * dtype.itemsize
    padding = -shape.size % _SCALE_BYTES  # aligns the scales
    return shape.size + padding + 2 * shape.kv_heads * _SCALE_BYTES


def lay_out_cache(kernel: PagedAttention, pages: Tensor, shape: HeadShape, dtype: torch.dtype) -> LayerCache:
    """Views of `pages`, which is [blocks, block_size * token_bytes] in bytes.

    The kernel arranges keys and values. Scales end the page, as [kv_heads, 2, block_size] for every kernel.
    """
    if dtype != torch.int8:
        return kernel.lay_out(pages.view(dtype), shape)
    block_size = pages.shape[1] // token_bytes(shape, dtype)
    codes = pages[:, : block_size * shape.size].view(torch.int8)
    scales = pages.view(torch.float32)[:, -2 * shape.kv_heads * block_size :]
    return replace(kernel.lay_out(codes, shape), scales=scales.unflatten(1, (shape.kv_heads, 2, -1)).mT)


def write_slots(cache: LayerCache, slot_mapping: Tensor, key: Tensor, value: Tensor) -> None:
    """`key` and `value` are [tokens, kv_heads, dim]."""
    block_size = cache.keys.shape[2]
    blocks, offsets = slot_mapping // block_size, slot_mapping % block_size
    if cache.scales is not None:
        key, value, scales = quantise_kv(key, value, latent=cache.latent)
        cache.scales[blocks, :, offsets] = scales
    cache.keys[blocks, :, offsets] = key
    cache.values[blocks, :, offsets] = value


def read_positions(
    cache: LayerCache, tables: Tensor, positions: Tensor, dtype: torch.dtype
) -> tuple[Tensor, Tensor]:
    """Each sequence's keys and values at its row of `positions`: both [rows, positions, kv_heads, dim]."""
    block_size = cache.keys.shape[2]
    blocks, offsets = tables.gather(1, positions // block_size), positions % block_size
    keys, values = cache.keys[blocks, :, offsets], cache.values[blocks, :, offsets]
    if cache.scales is not None:
        keys, values = dequantise_kv(keys, values, cache.scales[blocks, :, offsets], latent=cache.latent)
    return keys.to(dtype), values.to(dtype)


def quantise_kv(key: Tensor, value: Tensor, *, latent: bool) -> tuple[Tensor, Tensor, Tensor]:
    """The codes of both, and their scales, [..., 2]."""
    value_codes, value_scale = _quantise(value)
    if latent:
        rotary_codes, key_scale = _quantise(key[..., value.shape[-1] :])
        key_codes = torch.cat([value_codes, rotary_codes], dim=-1)
    else:
        key_codes, key_scale = _quantise(key)
    return key_codes, value_codes, torch.cat([key_scale, value_scale], dim=-1)


def dequantise_kv(
    key_codes: Tensor, value_codes: Tensor, scales: Tensor, *, latent: bool
) -> tuple[Tensor, Tensor]:
    """In float32."""
    key_scale, value_scale = scales.split(1, dim=-1)
    key, value = key_codes * key_scale, value_codes * value_scale
    if latent:
        key[..., : value.shape[-1]] = value
    return key, value


def _quantise(rows: Tensor) -> tuple[Tensor, Tensor]:
    rows = rows.float()
    peak = pad(rows.abs(), (0, 1), value=LEAST_PEAK).amax(-1, keepdim=True)  # A rotary part may be empty.
    scale = peak / LARGEST_CODE
    return (rows / scale).round().to(torch.int8), scale
