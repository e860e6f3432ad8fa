"""Paged attention on the CPU, reading blocks in place."""

import torch
from torch import Tensor

from runner.kernels.cpu import abi
from runner.kernels.paged import AttentionBatch, ChunkChoice, HeadShape, LayerCache, Rotation, Scoring


class NativeCache(LayerCache):
    """A cache in the layout that `native/cache.h` describes."""


class NativeAttention:
    """Computes in float32, over an exact or an 8-bit cache of any block size and head size."""

    name = "native"
    chunk_choice: ChunkChoice | None = None

    def __init__(self, library: abi.Library) -> None:
        self._library = library

    def lay_out(self, pages: Tensor, shape: HeadShape) -> LayerCache:
        if pages.dtype not in (torch.float32, torch.int8) or not pages.is_cpu:
            raise ValueError(
                f"native attention serves float32 on the CPU, not {pages.dtype} on {pages.device}"
            )
        block_size = pages.shape[1] // shape.size
        head_pages = pages.unflatten(1, (shape.kv_heads, -1))
        if shape.latent:
            keys = head_pages.unflatten(2, (block_size, shape.key_dim))
            return NativeCache(keys, keys[..., : shape.value_dim], latent=True)
        keys, values = head_pages.split([block_size * shape.key_dim, block_size * shape.value_dim], dim=2)
        keys = keys.unflatten(2, (shape.key_dim, block_size)).mT  # A vector's lanes run over positions.
        values = values.unflatten(2, (block_size, shape.value_dim))
        return NativeCache(keys, values)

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
        _check_heads(query, key, value, scoring.sinks)
        tokens, heads, key_dim = query.shape
        _, kv_heads, value_dim = value.shape
        sinks = None if scoring.sinks is None else scoring.sinks.float().contiguous()
        attention = abi.Attention(
            sinks=abi.address(sinks),
            heads=heads,
            kv_heads=kv_heads,
            key_dim=key_dim,
            value_dim=value_dim,
            window=scoring.window or 0,
            chunked=scoring.chunked,
            scale=scoring.scale,
            softcap=scoring.softcap or 0,
        )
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
    found = (kv_heads, key_dim, cache.values.shape[3])
    wanted = (attention.kv_heads, attention.key_dim, attention.value_dim)
    if not isinstance(cache, NativeCache) or found != wanted:
        raise ValueError("native attention needs a cache that it laid out for heads of this shape")
    attention.cache = cache.keys.data_ptr()
    attention.scales = None if cache.scales is None else cache.scales.data_ptr()
    attention.latent = cache.latent
    attention.block_size = block_size
    attention.block_stride = cache.keys.stride(0)


def native_batch(batch: AttentionBatch, tokens: int) -> abi.Batch:
    if batch.slot_mapping.shape != (tokens,):
        raise ValueError(f"the batch has slots for {len(batch.slot_mapping)} tokens, not {tokens}")
    sequences, table_width = batch.block_tables.shape
    return abi.Batch(
        slot_mapping=abi.address(batch.slot_mapping, torch.int64),
        query_starts=abi.address(batch.query_starts, torch.int32),
        context_lens=abi.address(batch.context_lens, torch.int32),
        block_tables=abi.address(batch.block_tables, torch.int32),
        last_seen=abi.address(batch.last_seen, torch.int32),
        tokens=tokens,
        sequences=sequences,
        table_width=table_width,
    )


def _check_heads(query: Tensor, key: Tensor, value: Tensor, sinks: Tensor | None) -> None:
    """Native code would read past the end of a tensor that is too small."""
    tokens, heads, key_dim = query.shape
    kv_heads = value.shape[1]
    shapes_agree = key.shape == (tokens, kv_heads, key_dim) and len(value) == tokens
    sinks_agree = sinks is None or sinks.numel() == heads
    if not (shapes_agree and sinks_agree and heads % kv_heads == 0):
        shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (query, key, value))
        raise ValueError(f"native attention needs heads in even groups, with a sink each, not {shapes}")
