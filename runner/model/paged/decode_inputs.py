"""A decode step's inputs, at the fixed addresses that a CUDA graph replays from."""

from collections.abc import Sequence
from typing import Any

import numpy as np
import torch
from torch import Tensor

from runner.engine.cache.layout import CacheLayout, Table
from runner.engine.plan import Span
from runner.kernels.paged import AttentionBatch
from runner.kernels.recurrent import NO_SLOT, StateBatch
from runner.kernels.transfer import overwrite
from runner.model.paged.collator import StepInputs, state_slots
from runner.model.passes import filled_in

MOST_DRAWN = 4096  # ids that one step may leave for the next


def _fields(buffer: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """Views of [2 + groups, rows] for tokens, [rows] for lengths and [2, rows] for states."""
    return buffer[:-3].flatten().view(torch.int64).view(-1, buffer.shape[1]), buffer[-3], buffer[-2:]


class DecodeInputs:
    """Sends a step to the device without waiting for the step before, which still reads the same buffers.

    Every token is a one-token row. A sequence's drafts are further rows over the same blocks, which is
    right because a kernel writes all of a step's keys before it reads any. Recurrent states allow no drafts.
    """

    def __init__(
        self, max_rows: int, max_model_len: int, layout: CacheLayout, devices: Sequence[torch.device]
    ) -> None:
        """Each of `devices` gets a copy of its own. The token ids are read on the first."""
        self._max_model_len, self._layout = max_model_len, layout
        groups, self._width = len(layout.windows), layout.blocks_for(max_model_len)
        self._padding: tuple[Table, ...] = (Table((layout.padding_block,)),) * groups
        # One upload carries ids, positions and each group's slots in int64, then lengths and state slots.
        staged = torch.zeros((2 * (2 + groups) + 3, max_rows), dtype=torch.int32)
        self._staged = staged.numpy()
        self._tokens, self._lengths, self._states = (field.numpy() for field in _fields(staged))
        self._buffers = {device: torch.zeros_like(staged, device=device) for device in devices}
        self._counting = {it: torch.arange(max_rows + 1, dtype=torch.int32, device=it) for it in devices}
        self._drawn = torch.zeros(MOST_DRAWN, dtype=torch.int64, device=devices[0])
        # What the devices' tables hold, so that only the rows that change are written again.
        self._sent_rows: list[tuple[Table, ...]] = [()] * max_rows
        self._sent_tables = np.zeros((groups, max_rows, self._width), np.int32)
        self._tables = {
            it: torch.zeros(self._sent_tables.shape, dtype=torch.int32, device=it) for it in devices
        }

    def views(self, rows: int, rows_device: torch.device) -> StepInputs:
        """The inputs for a step of that many rows, as `send` has left them. A graph records this call too."""
        first, *others = self._buffers
        tokens, batches = _fields(self._buffers[first])[0][:, None, :rows], self._batches(first, rows)
        copies = {
            (id(batch), device): copy
            for device in others
            for batch, copy in zip(batches, self._batches(device, rows), strict=True)
        }
        *attention, states = batches
        row_ids = self._counting[rows_device][:rows]
        states = states if self._layout.state_slots else None
        return StepInputs(filled_in(tokens[0], self._drawn), tokens[1], row_ids, attention, states, copies)

    def _batches(self, device: torch.device, rows: int) -> list[Any]:
        """Each group's attention batch, then the states'."""
        tokens, lengths, states = (field[..., :rows] for field in _fields(self._buffers[device]))
        starts = self._counting[device][: rows + 1]
        batches = [
            AttentionBatch(slots, starts, lengths, tables[:rows], 1, self._max_model_len)
            for slots, tables in zip(tokens[2:], self._tables[device], strict=True)
        ]
        return [*batches, StateBatch(starts, states[0], states[1], max_query_len=1)]

    def send(self, spans: Sequence[Span], rows: int, drawn: Tensor | None = None) -> None:
        """Queue the copy of `spans`, padded to `rows` tokens."""
        token_ids, positions, tables = [0] * rows, [0] * rows, [self._padding] * rows
        row = 0
        for span in spans:
            for position, token in enumerate(span.inputs, span.start):
                token_ids[row], positions[row], tables[row] = token, position, span.tables
                row += 1
        self._send_tables(tables)
        size, tokens = self._layout.block_size, self._tokens[:, :rows]
        tokens[:2] = token_ids, positions
        blocks, offsets = np.divmod(tokens[1], size)
        tokens[2:] = self._sent_tables[:, np.arange(rows), blocks].astype(np.int64) * size + offsets
        self._lengths[:rows] = tokens[1] + 1
        if self._layout.state_slots:
            self._states[:, len(spans) : rows] = NO_SLOT
            self._states[:, : len(spans)] = state_slots(spans)
        overwrite(self._buffers.values(), self._staged)
        if drawn is not None:
            self._drawn[: len(drawn)] = drawn

    def _send_tables(self, rows: Sequence[tuple[Table, ...]]) -> None:
        sent = self._sent_rows
        changed = [row for row, tables in enumerate(rows) if tables is not sent[row] and tables != sent[row]]
        if not changed:
            return
        for row in changed:
            for group, table in enumerate(rows[row]):
                self._sent_tables[group, row, table.first : table.end] = table.between(0, self._width)
        width = min(max(table.end for row in changed for table in rows[row]), self._width)
        part = slice(None), slice(changed[0], changed[-1] + 1), slice(width)
        overwrite(
            (each[part] for each in self._tables.values()), np.ascontiguousarray(self._sent_tables[part])
        )
        for row in changed:  # last, so that a copy that fails is made again
            sent[row] = rows[row]
