"""Lays a step's sequences end to end in one row of tokens, in buffers whose addresses never change.

A CUDA graph replays from those addresses, so a step can be padded to the shape that a graph was recorded for.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from functools import lru_cache, partial
from math import prod
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from runner.engine.inputs import Bidirectional, RequestInputs
from runner.engine.layout import CacheLayout, Table
from runner.engine.plan import Span
from runner.kernels.lora import NO_ADAPTER
from runner.kernels.paged import AttentionBatch, PromptChunk
from runner.kernels.recurrent import NO_SLOT, StateBatch
from runner.kernels.transfer import overwrite

_CPU = torch.device("cpu")
_ALIGNMENT = 16  # bytes; Triton compiles a kernel again for a pointer that is aligned otherwise
_REMEMBERED_SHAPES = 256


class StepShape(NamedTuple):
    """The sizes of a step's tensors, and the bounds that its kernels are launched for."""

    tokens: int
    sequences: int
    outputs: int
    max_query_len: int
    max_context_len: int

    @classmethod
    def of(cls, spans: Sequence[Span]) -> "StepShape":
        """With no padding, but for one output: given none, Gemma 4 would drop tokens."""
        widths = [span.width for span in spans]
        outputs = sum(span.outputs for span in spans)
        return cls(sum(widths), len(spans), max(1, outputs), max(widths), max(span.end for span in spans))

    def holds(self, other: "StepShape") -> bool:
        return all(own >= needed for own, needed in zip(self, other, strict=True))


@dataclass(frozen=True)
class StepInputs:
    """One forward pass's inputs, on one device."""

    input_ids: Tensor  # [1, tokens] int64
    position_ids: Tensor  # [1, tokens] int64: the rotary positions
    output_rows: Tensor  # [outputs] int64: the tokens whose logits are wanted
    batches: Sequence[AttentionBatch]  # one for each group of layers
    states: StateBatch | None
    adapter_indices: Tensor | None = None  # [tokens] int64, for a step in which any token has an adapter
    # For a step with images.
    deepstack: Sequence[Callable[[Tensor], Tensor]] = ()  # each adds to the output of one of the first layers
    bidirectional: Bidirectional = "none"  # the layers that take `last_seen`
    last_seen: Tensor | None = None  # as in `AttentionBatch`


class _Fields(NamedTuple):
    """Views of one buffer, so that one copy takes them all to a card. They are tensors, or arrays of them."""

    input_ids: Any
    position_ids: Any
    output_rows: Any
    query_starts: Any
    context_lens: Any
    state_sources: Any
    state_targets: Any
    slot_mappings: Any  # [groups, tokens]
    adapter_indices: Any


class Collator:
    """Writes steps of any shape that `capacity` holds, to the same buffers on each of `devices`.

    A card's copy is queued behind the step before, which may still be reading the buffers.
    Padding tokens form sequences of their own in the padding block. The sequences after those are empty.
    """

    def __init__(self, capacity: StepShape, layout: CacheLayout, devices: Sequence[torch.device]) -> None:
        self.capacity = capacity
        self._layout = layout
        groups = len(layout.windows)
        # A padding sequence can be longer than any real one.
        self._table_width = layout.blocks_for(max(capacity.max_context_len, capacity.max_query_len))
        self._padding_tables = (Table((layout.padding_block,) * layout.blocks_for(capacity.tokens)),) * groups

        size = _offsets(_field_types(groups, *capacity[:3]))[-1]
        self._staged = torch.zeros(size, dtype=torch.uint8, device=_CPU)
        self._staged_tables = np.zeros((groups, capacity.sequences, self._table_width), np.int32)
        self._cards = [device for device in devices if device != _CPU]
        self._buffers = {_CPU: self._staged}
        self._block_tables = {_CPU: torch.from_numpy(self._staged_tables)}
        for card in self._cards:
            self._buffers[card] = torch.zeros(size, dtype=torch.uint8, device=card)
            self._block_tables[card] = torch.zeros(self._staged_tables.shape, dtype=torch.int32, device=card)

        # What each row of the block tables holds, so that only the rows that change are written again.
        self._written_tables: list[tuple[Table, ...]] = [()] * capacity.sequences
        remember = lru_cache(_REMEMBERED_SHAPES)
        self._arrays = remember(partial(_arrays_of, self._staged, groups))
        self._tensors = {it: remember(partial(_fields_of, self._buffers[it], groups)) for it in self._buffers}

    def write(self, spans: Sequence[Span], shape: StepShape) -> None:
        """Fill the buffers with `spans`, padded to `shape`."""
        fields, size = self._arrays(*shape[:3])
        token_ids: list[int] = []
        output_rows: list[int] = []
        starts, lengths = [0], []
        for span in spans:
            token_ids += span.inputs
            starts.append(len(token_ids))
            lengths.append(span.end)
            output_rows += range(len(token_ids) - span.outputs, len(token_ids))
        real_tokens = len(token_ids)
        while starts[-1] < shape.tokens:
            lengths.append(min(shape.max_query_len, shape.tokens - starts[-1]))
            starts.append(starts[-1] + lengths[-1])

        _fill(fields.input_ids[0], token_ids, padding=0)
        _fill(fields.output_rows, output_rows, padding=shape.tokens - 1)
        _fill(fields.query_starts, starts, padding=shape.tokens)
        _fill(fields.context_lens, lengths, padding=0)
        padding_tables = [self._padding_tables] * (len(lengths) - len(spans))
        self._write_block_tables([span.tables for span in spans] + padding_tables)
        self._write_positions(fields, real_tokens)
        fields.adapter_indices[:] = NO_ADAPTER
        for start, span in zip(starts, spans, strict=False):
            if span.request_inputs is not None:
                _write_own_inputs(fields, slice(start, start + span.width), span, span.request_inputs)
        if self._layout.state_slots:
            sources, targets = _state_slots(spans)
            _fill(fields.state_sources, sources, padding=NO_SLOT)
            _fill(fields.state_targets, targets, padding=NO_SLOT)
        if self._cards:
            overwrite([self._buffers[card][:size] for card in self._cards], self._staged[:size])

    def inputs(
        self,
        shape: StepShape,
        device: torch.device,
        chunks: Sequence[PromptChunk] = (),
        *,
        adapters: bool = False,
    ) -> StepInputs:
        """Views of the buffers on `device`. They show whichever step of that shape was written last."""
        fields = self._tensors[device](*shape[:3])
        batches = [
            AttentionBatch(
                slot_mapping=fields.slot_mappings[group],
                query_starts=fields.query_starts,
                context_lens=fields.context_lens,
                block_tables=self._block_tables[device][group, : shape.sequences],
                max_query_len=shape.max_query_len,
                max_context_len=shape.max_context_len,
                chunks=chunks,
            )
            for group in range(len(self._layout.windows))
        ]
        states = None
        if self._layout.state_slots:
            states = StateBatch(
                fields.query_starts, fields.state_sources, fields.state_targets, shape.max_query_len
            )
        indices = fields.adapter_indices if adapters else None
        return StepInputs(fields.input_ids, fields.position_ids, fields.output_rows, batches, states, indices)

    def _write_positions(self, fields: _Fields, real_tokens: int) -> None:
        """Each token's position, and the slot of each group's cache that its key and value go to."""
        ends = fields.query_starts[1:]
        owners = np.repeat(np.arange(len(ends)), ends - fields.query_starts[:-1])  # each token's sequence
        positions = np.arange(len(owners)) + (fields.context_lens - ends)[owners]
        block_size = self._layout.block_size
        columns, offsets = np.divmod(positions, block_size)
        fields.slot_mappings[:] = (
            self._staged_tables[:, owners, columns].astype(np.int64) * block_size + offsets
        )
        # All padding is alike, so it makes a mixture read no more experts than one token does.
        _fill(fields.position_ids[0], positions[:real_tokens], padding=0)

    def _write_block_tables(self, rows: Sequence[tuple[Table, ...]]) -> None:
        written = self._written_tables
        changed = [row for row, tables in enumerate(rows) if tables != written[row]]
        if not changed:
            return
        for row in changed:
            written[row] = ()  # until the copy has been queued, so that one that fails is made again
            for group, table in enumerate(rows[row]):
                self._staged_tables[group, row, table.first : table.end] = table.between(0, self._table_width)
        if self._cards:
            width = max(table.end for row in changed for table in rows[row])
            part = slice(None), slice(changed[0], changed[-1] + 1), slice(width)
            targets = [self._block_tables[card][part] for card in self._cards]
            overwrite(targets, np.ascontiguousarray(self._staged_tables[part]))
        for row in changed:
            written[row] = rows[row]


def collate(spans: Sequence[Span], layout: CacheLayout, device: torch.device = _CPU) -> StepInputs:
    """One step, in buffers of its own."""
    shape = StepShape.of(spans)
    collator = Collator(shape, layout, [device])
    collator.write(spans, shape)
    return collator.inputs(shape, device, prompt_chunks(spans))


def prompt_chunks(spans: Sequence[Span]) -> list[PromptChunk]:
    """Where the spans of more than one token lie."""
    chunks, first_token = [], 0
    for row, span in enumerate(spans):
        if span.width > 1:
            chunks.append(PromptChunk(row, first_token, span.start, span.width))
        first_token += span.width
    return chunks


def _write_own_inputs(fields: _Fields, tokens: slice, span: Span, own: RequestInputs) -> None:
    if own.embeddings or own.rotary_shift:
        fields.position_ids[0, tokens] = own.rotary_positions(span.start, span.end)[0]
    if own.adapter is not None:
        fields.adapter_indices[tokens] = own.adapter.index


def _state_slots(spans: Sequence[Span]) -> tuple[list[int], list[int]]:
    """A `StateBatch`'s sources and targets."""
    sources: list[int] = []
    targets: list[int] = []
    for span in spans:
        assert span.states is not None
        source, target, kept = span.states
        slots = dict(kept)
        sources.append(NO_SLOT if source is None else source)
        targets += [slots.get(position, NO_SLOT) for position in range(span.start + 1, span.end)]
        targets.append(target)
    return sources, targets


def _fill(field: np.ndarray, values: Sequence[int] | np.ndarray, *, padding: int) -> None:
    field[: len(values)] = values
    field[len(values) :] = padding


def _field_types(groups: int, tokens: int, sequences: int, outputs: int) -> _Fields:
    """Each field's type and shape."""
    return _Fields(
        input_ids=(torch.int64, (1, tokens)),
        position_ids=(torch.int64, (1, tokens)),
        output_rows=(torch.int64, (outputs,)),
        query_starts=(torch.int32, (sequences + 1,)),
        context_lens=(torch.int32, (sequences,)),
        state_sources=(torch.int32, (sequences,)),
        state_targets=(torch.int32, (tokens,)),
        slot_mappings=(torch.int64, (groups, tokens)),
        adapter_indices=(torch.int64, (tokens,)),
    )


def _offsets(types: _Fields) -> list[int]:
    """Each field's first byte, and then the end of the last."""
    offsets = [0]
    for dtype, shape in types:
        size = prod(shape) * dtype.itemsize
        offsets.append(offsets[-1] + size + -size % _ALIGNMENT)
    return offsets


def _fields_of(buffer: Tensor, groups: int, *sizes: int) -> _Fields:
    types = _field_types(groups, *sizes)
    views = []
    for (dtype, shape), offset in zip(types, _offsets(types), strict=False):
        views.append(buffer[offset : offset + prod(shape) * dtype.itemsize].view(dtype).view(shape))
    return _Fields(*views)


def _arrays_of(buffer: Tensor, groups: int, *sizes: int) -> tuple[_Fields, int]:
    """The fields as NumPy arrays, which are faster to write, and how many bytes they span."""
    arrays = _Fields(*(field.numpy() for field in _fields_of(buffer, groups, *sizes)))
    return arrays, _offsets(_field_types(groups, *sizes))[-1]
