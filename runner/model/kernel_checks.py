"""Compare a kernel with its reference on random inputs, which show faults that logits would blur."""

from functools import partial
from itertools import accumulate, chain

import torch
from torch import Tensor

from runner.engine.cache.layout import CacheLayout
from runner.kernels.paged import PagedAttention
from runner.kernels.recurrent import NO_SLOT, Recurrences, ReferenceRecurrences, StateBatch
from runner.kernels.reference import ReferenceAttention
from runner.kernels.states import ConvolutionShape
from runner.kernels.timing import fastest, mismatch
from runner.kernels.top_filter import TRITON_TOP_FILTER, TopFilter, reference_top_filter
from runner.model.paged.cache import reserve
from runner.model.paged.collator import collate
from runner.model.paged.layers import AttentionLayer, RecurrentLayer
from runner.model.probe import probe_steps

TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
_CONTEXT = 1100  # long enough for a kernel to split it
_WINDOW = 50
_FILTER_ROWS = 8  # torch's filter slows with every further row, and Triton's only once the card is full
_FILTER_TOLERANCE = 0.05  # one kept token in 400: rounding may move the threshold past a few
_STATE_SLOTS = 3
# Each sequence's source, and its tokens' targets. A prompt of several chunks saves a checkpoint on its way,
# and another goes on from there, beside a stream that stays in its slot.
_RECURRENT_STEPS = (
    [(NO_SLOT, [0]), (NO_SLOT, [*[NO_SLOT] * 15, 1, *[NO_SLOT] * 24, 2])],
    [(0, [_STATE_SLOTS]), (2, [2 + _STATE_SLOTS]), (1, [NO_SLOT] * 9)],
    [(_STATE_SLOTS, [0]), (2 + _STATE_SLOTS, [NO_SLOT] * 9)],
)


def attention_fault(kernel: PagedAttention, layer: AttentionLayer, block_size: int) -> str | None:
    """Why `kernel` differs from the reference for such a layer; None if it agrees."""
    expected = _attend(ReferenceAttention(), layer, block_size)
    return mismatch(partial(_attend, kernel, layer, block_size), expected, TOLERANCE[layer.dtype])


@torch.inference_mode()
def top_filter_beats_reference(kernel: TopFilter, vocab: int, device: torch.device) -> bool:
    """Whether it keeps the same tokens as torch's filter, for top-k and for top-p, and is no slower."""
    logits = 3 * torch.randn((_FILTER_ROWS, vocab), generator=torch.Generator().manual_seed(0))
    weights, shares = logits.softmax(1), torch.linspace(0.5, 0.99, _FILTER_ROWS, dtype=torch.float64)[:, None]
    weights, shares, counts = (each.to(device) for each in (weights, shares, (shares * vocab / 16).ceil()))

    def kept(top_filter: TopFilter) -> Tensor:
        both = weights.repeat(2, 1, 1)
        top_filter(both[0], counts, count=True)
        top_filter(both[1], shares, count=False)
        return both > 0

    ways = {TRITON_TOP_FILTER: partial(kept, kernel), "torch top-p": partial(kept, reference_top_filter)}
    return fastest(ways, kept(reference_top_filter), _FILTER_TOLERANCE, replayed=False) == TRITON_TOP_FILTER


def recurrence_fault(kernel: Recurrences, layer: RecurrentLayer) -> str | None:
    expected = _recur(ReferenceRecurrences(), layer)
    return mismatch(partial(_recur, kernel, layer), expected, TOLERANCE[layer.dtype])


@torch.inference_mode()
def _attend(kernel: PagedAttention, layer: AttentionLayer, block_size: int) -> Tensor:
    """The context is written straight to the cache: attending to all of it would take seconds."""
    shape, layout = layer.shape, CacheLayout(2 * -(-_CONTEXT // block_size), block_size)
    pages = reserve((layout.blocks + 1, block_size * shape.size), layer.dtype, layer.device)
    cache, generator = kernel.lay_out(pages.fill_(torch.nan), shape), torch.Generator().manual_seed(0)

    def random(*size: int) -> Tensor:
        return torch.randn(size, generator=generator).to(layer.device, layer.dtype)

    scoring = layer.scoring(6 + random(layer.heads) if layer.has_sinks else None)
    scoring = scoring._replace(
        scale=2 * shape.key_dim**-0.5, window=scoring.window and min(scoring.window, _WINDOW)
    )
    outputs = []
    for number, spans in enumerate(probe_steps([0] * _CONTEXT, [0] * 21, layout.blocks // 2, _CONTEXT - 70)):
        (batch,) = collate(spans, layout, layer.device).batches
        key = random(len(batch.slot_mapping), shape.kv_heads, shape.key_dim)
        value = key[..., : shape.value_dim] if shape.latent else random(*key.shape[:2], shape.value_dim)
        if number == 0:
            blocks, offsets = batch.slot_mapping // block_size, batch.slot_mapping % block_size
            cache.keys[blocks, :, offsets], cache.values[blocks, :, offsets] = key, value
            continue
        output = kernel(random(len(key), layer.heads, shape.key_dim), key, value, cache, batch, scoring)
        # Only the last rows, so that the long chunk does not drown the single tokens.
        outputs += [output[: span.width][-4:].flatten(1) for span in spans[:1]] + [output[-1:].flatten(1)]
    return torch.cat(outputs)


@torch.inference_mode()
def _recur(kernel: Recurrences, layer: RecurrentLayer) -> Tensor:
    shape, generator = layer.shape, torch.Generator().manual_seed(0)
    states = reserve(shape.memory(_STATE_SLOTS), torch.float32, layer.device).fill_(torch.nan)

    def random(*size: int) -> Tensor:
        return torch.randn(size, generator=generator).to(layer.device, layer.dtype)

    outputs = []
    for sequences in _RECURRENT_STEPS:
        batch = _state_batch(sequences).to(layer.device)
        tokens = len(batch.targets)
        if isinstance(shape, ConvolutionShape):
            x, weight = random(tokens, shape.channels), random(shape.channels, shape.taps)
            output = kernel.convolve(x, weight, random(shape.channels), states, batch, activate=True)
        else:
            query, key = (random(tokens, shape.key_heads, shape.key_dim) for _ in range(2))
            value = random(tokens, shape.heads, shape.value_dim)
            log_decay = -random(tokens, shape.heads, shape.decay_dim).float().abs() / 16
            beta = random(tokens, shape.heads).sigmoid() if shape.is_delta_rule else None
            # Mamba-2's values come in float32, and a kernel is compiled for each type of input.
            value = value if shape.is_delta_rule else value.float()
            output = kernel.scan(query, key, value, log_decay, beta, states, batch)
        # Only each sequence's last row, so that the prompts do not drown the single tokens.
        outputs.append(output[batch.query_starts[1:] - 1].flatten(1))
    return torch.cat(outputs)


def _state_batch(sequences: list[tuple[int, list[int]]]) -> StateBatch:
    sources, targets = zip(*sequences, strict=True)
    widths = [len(each) for each in targets]
    table = partial(torch.tensor, dtype=torch.int32)
    return StateBatch(table([0, *accumulate(widths)]), table(sources), table([*chain(*targets)]), max(widths))
