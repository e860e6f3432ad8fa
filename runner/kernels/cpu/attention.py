"""Paged attention on the CPU, reading blocks in place."""

import torch
from torch import Tensor

from runner.kernels.cpu import abi
from runner.kernels.cpu.memory import reserve_staggered
from runner.kernels.paged import AttentionBatch, LayerCache

_SLACK_BYTES = 256  # The kernel reads up to two vectors past the end of a row.


class NativeCache(LayerCache):
    """A cache in the layout that `native/attention.h` describes."""


class NativeAttention:
    """Serves float32 of any block size and head size."""

    name = "native"

    def __init__(self, library: abi.Library) -> None:
        self._library = library

    def allocate(
        self, shape: tuple[int, int, int, int], dtype: torch.dtype, device: torch.device
    ) -> LayerCache:
        if dtype != torch.float32 or device.type != "cpu":
            raise ValueError(f"native attention serves float32 on the CPU, not {dtype} on {device}")
        blocks, kv_heads, block_size, head_dim = shape
        size = blocks * kv_heads * 2 * block_size * head_dim * dtype.itemsize
        pages = reserve_staggered(size + _SLACK_BYTES)[:size].view(dtype).view(blocks, kv_heads, 2, -1)
        keys = pages[:, :, 0].unflatten(-1, (head_dim, block_size)).mT
        return NativeCache(keys, pages[:, :, 1].unflatten(-1, (block_size, head_dim)))

    def __call__(
        self,
        query: Tensor,
        key: Tensor,
        value: Tensor,
        cache: LayerCache,
        batch: AttentionBatch,
        *,
        scale: float,
        window: int | None = None,
        softcap: float | None = None,
    ) -> Tensor:
        tokens, heads, head_dim = query.shape
        kv_heads = key.shape[1]
        if not key.shape == value.shape == (tokens, kv_heads, head_dim) or heads % kv_heads:
            shapes = ", ".join(str(tuple(tensor.shape)) for tensor in (query, key, value))
            raise ValueError(f"native attention needs heads of one size in even groups, not {shapes}")
        attention = abi.Attention(None, heads, kv_heads, head_dim, 0, window or 0, scale, softcap or 0)
        bind_cache(attention, cache)
        output = query.new_empty(query.shape)
        tensors = (query.contiguous(), key.contiguous(), value.contiguous(), output)
        self._library.run_attention(
            attention, native_batch(batch, tokens), *map(abi.address, tensors), torch.get_num_threads()
        )
        return output


def bind_cache(attention: abi.Attention, cache: LayerCache) -> None:
    """Point `attention` at a cache, which must suit it."""
    _, kv_heads, block_size, head_dim = cache.keys.shape
    if not isinstance(cache, NativeCache) or (kv_heads, head_dim) != (attention.kv_heads, attention.head_dim):
        raise ValueError("native attention needs a cache that it allocated for heads of this shape")
    attention.cache, attention.block_size = cache.keys.data_ptr(), block_size


def native_batch(batch: AttentionBatch, tokens: int) -> abi.Batch:
    if batch.slots.shape != (tokens,):
        raise ValueError(f"the batch has slots for {len(batch.slots)} tokens, not {tokens}")
    tables = (batch.query_starts, batch.context_lens, batch.block_tables)
    addresses = [abi.address(table, torch.int32) for table in tables]
    return abi.Batch(abi.address(batch.slots, torch.int64), *addresses, tokens, *batch.block_tables.shape)
