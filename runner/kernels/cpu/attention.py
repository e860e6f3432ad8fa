"""Paged attention on the CPU, reading blocks in place."""

import torch
from torch import Tensor

from runner.kernels.cpu import abi
from runner.kernels.paged import AttentionBatch, ChunkChoice, HeadShape, LayerCache, Rotation, Scoring


class NativeCache(LayerCache):
    """A cache in the layout that `native/attention.h` describes."""


class NativeAttention:
    """Serves float32 of any block size and head size."""

    name = "native"
    chunk_choice: ChunkChoice | None = None

    def __init__(self, library: abi.Library) -> None:
        self._library = library

    def lay_out(self, pages: Tensor, shape: HeadShape) -> LayerCache:
        if pages.dtype not in (torch.float32, torch.int8) or not pages.is_cpu:
            raise ValueError(
                f"native attention serves float32 on the CPU, not {pages.dtype} on {pages.device}"
            )
        block_size, heads = pages.shape[1] // shape.size, pages.unflatten(1, (shape.kv_heads, -1))
        if shape.latent:
            keys = heads.unflatten(2, (block_size, shape.key_dim))
            return NativeCache(keys, keys[..., : shape.value_dim], latent=True)
        keys, values = heads.split([block_size * shape.key_dim, block_size * shape.value_dim], dim=2)
        return NativeCache(keys.unflatten(2, (-1, block_size)).mT, values.unflatten(2, (block_size, -1)))

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: LayerCache,
        batch: AttentionBatch,
        scoring: Scoring,
        rotation: Rotation | None = None,
    ) -> Tensor:
        if rotation is not None:
            query, key = rotation.apply(query, key)
        scale, window, chunked, softcap, sinks = scoring
        (tokens, heads, key_dim), (_, kv_heads, value_dim) = query.shape, value.shape
        fits = key.shape == (len(value), kv_heads, key_dim) and len(key) == tokens and not heads % kv_heads
        if not fits or (sinks is not None and sinks.numel() != heads):
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (query, key, value))
            raise ValueError(f"native attention needs heads in even groups, with a sink each, not {shapes}")
        sinks = None if sinks is None else sinks.float().contiguous()
        attention = abi.Attention(
            None, None, abi.address(sinks), heads, kv_heads, key_dim, value_dim, window or 0, chunked
        )
        attention.scale, attention.softcap = scale, softcap or 0
        bind_cache(attention, cache)
        output = query.new_empty((tokens, heads, value_dim))
        tensors = (query.contiguous(), key.contiguous(), value.contiguous(), output)
        self._library.run_attention(
            attention, native_batch(batch, tokens), *map(abi.address, tensors), torch.get_num_threads()
        )
        return output


def bind_cache(attention: abi.Attention, cache: LayerCache) -> None:
    """Point `attention` at a cache, which must suit it."""
    _, kv_heads, block_size, key_dim = cache.keys.shape
    wanted = (attention.kv_heads, attention.key_dim, attention.value_dim)
    if not isinstance(cache, NativeCache) or (kv_heads, key_dim, cache.values.shape[3]) != wanted:
        raise ValueError("native attention needs a cache that it laid out for heads of this shape")
    attention.cache, attention.latent = cache.keys.data_ptr(), cache.latent
    attention.scales = None if cache.scales is None else cache.scales.data_ptr()
    attention.block_size, attention.block_stride = block_size, cache.keys.stride(0)


def native_batch(batch: AttentionBatch, tokens: int) -> abi.Batch:
    if batch.slot_mapping.shape != (tokens,):
        raise ValueError(f"the batch has slots for {len(batch.slot_mapping)} tokens, not {tokens}")
    tables = (batch.query_starts, batch.context_lens, batch.block_tables)
    addresses = [abi.address(table, torch.int32) for table in tables]
    return abi.Batch(
        abi.address(batch.slot_mapping, torch.int64), *addresses, tokens, *batch.block_tables.shape
    )
