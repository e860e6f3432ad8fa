"""Times torch's attention kernels against Triton's on wide chunks of a prompt, for one kind of layer."""

from collections.abc import Callable, Sequence
from functools import partial

import torch
from torch import Tensor

from runner.engine.cost import attention_pairs
from runner.engine.layout import CacheLayout
from runner.engine.plan import Span
from runner.kernels.cuda.attention import TritonAttention
from runner.kernels.cuda.chunk_attention import CUDNN_PIECES, library_kernels
from runner.kernels.layer_cache import write_slots
from runner.kernels.paged import ChunkAttention, ChunkChoice, chunk_kernel_name
from runner.kernels.reference import ReferenceChunks
from runner.kernels.timing import race
from runner.model.kernel_checks import TOLERANCE
from runner.model.paged.cache import trial_cache
from runner.model.paged.collator import collate
from runner.model.paged.layers import AttentionLayer

_NARROWER_WIDTHS = (1024, 512, 128)  # after a full step's
_STREAMS = 3  # share that step, so that a kernel which pads its chunk is checked doing so
_LONGEST_PAST = sum(CUDNN_PIECES) + 100  # a piece of each size, and an odd end
_WRITTEN_AT_ONCE = 2048  # positions of that past, which bounds the memory for quantising them
_TRITON = "triton attention for long prompts"


@torch.inference_mode()
def choose_chunk_kernel(
    layer: AttentionLayer, block_size: int, step_tokens: int, context: int
) -> ChunkChoice | None:
    """The fastest kernel for a full step's chunk, and how narrow a chunk it still wins; None for Triton."""
    widest = min(step_tokens, context) - _STREAMS
    rivals = _rivals(layer, step_tokens)
    if not rivals or widest < _NARROWER_WIDTHS[-1]:
        return None
    past = min(_LONGEST_PAST, context - widest)

    def race_at(width: int, kernels: Sequence[ChunkAttention]) -> tuple[ChunkAttention | None, float]:
        """The winner unless it is Triton, and Triton's seconds."""
        attend = _trial(layer, block_size, past, width)
        candidates = {_TRITON: partial(attend, None)}
        candidates |= {chunk_kernel_name(kernel): partial(attend, kernel) for kernel in kernels}
        name, times = race(candidates, attend(None), TOLERANCE[layer.dtype], replayed=False)
        winner = next((kernel for kernel in kernels if chunk_kernel_name(kernel) == name), None)
        return winner, times.get(_TRITON, 0)

    winner, triton_seconds = race_at(widest, rivals)
    if winner is None or not triton_seconds:
        return None
    least_width = widest * 3 // 4
    for width in _NARROWER_WIDTHS:
        if width < least_width:
            if race_at(width, [winner])[0] is None:
                break
            least_width = width
    seen = min(past, layer.window.size) if layer.window else past
    return ChunkChoice(winner, least_width, triton_seconds / attention_pairs(seen, widest))


def _rivals(layer: AttentionLayer, step_tokens: int) -> list[ChunkAttention]:
    if torch.cuda.get_device_capability(layer.device) < (8, 0):
        return [ReferenceChunks()]
    return library_kernels(layer.shape, layer.scoring(None), layer.dtype, layer.device, step_tokens)


def _trial(
    layer: AttentionLayer, block_size: int, past: int, width: int
) -> Callable[[ChunkAttention | None], Tensor]:
    """What attends to a random chunk after a random `past`, with Triton or with another kernel."""
    shape, end = layer.shape, past + width
    layout = CacheLayout(-(-end // block_size), block_size)
    cache = trial_cache(TritonAttention(), layer, layout)
    random = partial(torch.randn, dtype=layer.dtype, device=layer.device)

    def random_keys_and_values(tokens: int) -> tuple[Tensor, Tensor]:
        key = random(tokens, shape.kv_heads, shape.key_dim)
        if shape.latent:
            return key, key[..., : shape.value_dim]
        return key, random(tokens, shape.kv_heads, shape.value_dim)

    for slot_mapping in torch.arange(past, device=layer.device).split(_WRITTEN_AT_ONCE):
        write_slots(cache, slot_mapping, *random_keys_and_values(len(slot_mapping)))
    span = Span.of(0, [0] * end, past, end, range(layout.blocks), outputs=1)
    (batch,) = collate([span], layout, layer.device).batches
    query = random(width, layer.heads, shape.key_dim)
    key, value = random_keys_and_values(width)
    sinks = query.new_full((layer.heads,), 9.0) if layer.has_sinks else None
    scoring = layer.scoring(sinks)._replace(scale=2 * shape.key_dim**-0.5)

    def attend(kernel: ChunkAttention | None) -> Tensor:
        attention = TritonAttention(ChunkChoice(kernel, width, 0) if kernel else None)
        return attention(query, key, value, cache, batch, scoring)

    return attend
