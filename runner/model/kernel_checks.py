"""Compare a kernel with its reference on random inputs, which show faults that logits would blur."""

from functools import partial
from itertools import accumulate

import torch
from torch import Tensor

from runner.engine.layout import CacheLayout
from runner.engine.plan import Span
from runner.kernels.layer_cache import write_slots
from runner.kernels.paged import AttentionBatch, PagedAttention, Scoring
from runner.kernels.recurrent import NO_SLOT, Recurrences, ReferenceRecurrences, StateBatch
from runner.kernels.reference import ReferenceAttention
from runner.kernels.states import ConvolutionShape, ScanShape
from runner.kernels.timing import fastest, mismatch
from runner.kernels.top_filter import TRITON_TOP_FILTER, TopFilter, reference_top_filter
from runner.model.paged.cache import reserve, trial_cache
from runner.model.paged.collator import collate
from runner.model.paged.layers import AttentionLayer, Layer, RecurrentLayer
from runner.model.probe import probe_steps

TOLERANCE = {torch.float32: 1e-3, torch.float16: 1e-2, torch.bfloat16: 3e-2}
_CONTEXT = 1100  # long enough for a kernel to split it
_SHORT_CONTEXT = 21
_CHUNK = 70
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


def recurrence_fault(kernel: Recurrences, layer: RecurrentLayer) -> str | None:
    """Why `kernel` differs from the reference for such a layer; None if it agrees."""
    expected = _recur(ReferenceRecurrences(), layer)
    return mismatch(partial(_recur, kernel, layer), expected, TOLERANCE[layer.dtype])


@torch.inference_mode()
def top_filter_beats_reference(kernel: TopFilter, vocab: int, device: torch.device) -> bool:
    """Whether it keeps the same tokens as torch's filter, for top-k and for top-p, and is no slower."""
    logits = 3 * torch.randn((_FILTER_ROWS, vocab), generator=torch.Generator().manual_seed(0))
    probabilities = logits.softmax(1).to(device)
    top_p = torch.linspace(0.5, 0.99, _FILTER_ROWS, dtype=torch.float64)[:, None].to(device)
    top_k = (top_p * vocab / 16).ceil()

    def kept(top_filter: TopFilter) -> Tensor:
        both = probabilities.repeat(2, 1, 1)
        top_filter(both[0], top_k, count=True)
        top_filter(both[1], top_p, count=False)
        return both > 0

    by_torch = partial(kept, reference_top_filter)
    rivals = {TRITON_TOP_FILTER: partial(kept, kernel), "torch top-p": by_torch}
    return fastest(rivals, by_torch(), _FILTER_TOLERANCE, replayed=False) == TRITON_TOP_FILTER


class _Random:
    """Draws the same inputs for a layer every time, on any device."""

    def __init__(self, layer: Layer) -> None:
        self._layer = layer
        self._generator = torch.Generator().manual_seed(0)

    def __call__(self, *size: int) -> Tensor:
        return torch.randn(size, generator=self._generator).to(self._layer.device, self._layer.dtype)


@torch.inference_mode()
def _attend(kernel: PagedAttention, layer: AttentionLayer, block_size: int) -> Tensor:
    """Rows of the results of a chunk and of single tokens, in a long sequence beside a short one."""
    shape, random = layer.shape, _Random(layer)
    blocks_each = -(-_CONTEXT // block_size)
    layout = CacheLayout(2 * blocks_each, block_size)
    cache = trial_cache(kernel, layer, layout)
    scoring = _trial_scoring(layer, random)

    def inputs_of(spans: list[Span]) -> tuple[AttentionBatch, Tensor, Tensor]:
        (batch,) = collate(spans, layout, layer.device).batches
        key = random(len(batch.slot_mapping), shape.kv_heads, shape.key_dim)
        if shape.latent:
            return batch, key, key[..., : shape.value_dim]
        return batch, key, random(len(key), shape.kv_heads, shape.value_dim)

    prompts, *later_steps = probe_steps([0] * _CONTEXT, [0] * _SHORT_CONTEXT, blocks_each, _CONTEXT - _CHUNK)
    batch, key, value = inputs_of(prompts)
    write_slots(cache, batch.slot_mapping, key, value)  # Attending to all of it would take seconds.
    outputs = []
    for spans in later_steps:
        batch, key, value = inputs_of(spans)
        output = kernel(random(len(key), layer.heads, shape.key_dim), key, value, cache, batch, scoring)
        # Only the last rows, so that the long chunk does not drown the single tokens.
        long_rows, short_rows = output.flatten(1).split([span.width for span in spans])
        outputs += [long_rows[-4:], short_rows]
    return torch.cat(outputs)


def _trial_scoring(layer: AttentionLayer, random: _Random) -> Scoring:
    """Sharp scores, sinks that weigh as much as the context, and a window that the sequence leaves."""
    sinks = 6 + random(layer.heads) if layer.has_sinks else None
    window = min(layer.window.size, _WINDOW) if layer.window else None
    return layer.scoring(sinks)._replace(scale=2 * layer.shape.key_dim**-0.5, window=window)


@torch.inference_mode()
def _recur(kernel: Recurrences, layer: RecurrentLayer) -> Tensor:
    """Each sequence's last row in each step, so that the prompts do not drown the single tokens."""
    shape, random = layer.shape, _Random(layer)
    states = reserve(shape.memory(_STATE_SLOTS), torch.float32, layer.device).fill_(torch.nan)
    outputs = []
    for sequences in _RECURRENT_STEPS:
        batch = _state_batch(sequences).to(layer.device)
        if isinstance(shape, ConvolutionShape):
            output = _convolve(kernel, shape, states, batch, random)
        else:
            output = _scan(kernel, shape, states, batch, random)
        last_tokens = batch.query_starts[1:] - 1
        outputs.append(output[last_tokens].flatten(1))
    return torch.cat(outputs)


def _convolve(
    kernel: Recurrences, shape: ConvolutionShape, states: Tensor, batch: StateBatch, random: _Random
) -> Tensor:
    x = random(len(batch.targets), shape.channels)
    weight = random(shape.channels, shape.taps)
    bias = random(shape.channels)
    return kernel.convolve(x, weight, bias, states, batch, activate=True)


def _scan(
    kernel: Recurrences, shape: ScanShape, states: Tensor, batch: StateBatch, random: _Random
) -> Tensor:
    tokens = len(batch.targets)
    query = random(tokens, shape.key_heads, shape.key_dim)
    key = random(tokens, shape.key_heads, shape.key_dim)
    value = random(tokens, shape.heads, shape.value_dim)
    log_decay = -random(tokens, shape.heads, shape.decay_dim).float().abs() / 16
    if shape.is_delta_rule:
        beta = random(tokens, shape.heads).sigmoid()
        return kernel.scan(query, key, value, log_decay, beta, states, batch)
    # Mamba-2's values come in float32, and a kernel is compiled for each type of input.
    return kernel.scan(query, key, value.float(), log_decay, None, states, batch)


def _state_batch(sequences: list[tuple[int, list[int]]]) -> StateBatch:
    sources = [source for source, _ in sequences]
    targets = [target for _, own_targets in sequences for target in own_targets]
    widths = [len(own_targets) for _, own_targets in sequences]
    query_starts = [0, *accumulate(widths)]
    table = partial(torch.tensor, dtype=torch.int32)
    return StateBatch(table(query_starts), table(sources), table(targets), max(widths))
