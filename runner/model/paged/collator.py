"""Lay a step's sequences end to end in one row of tokens."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor

from runner.engine.cache.layout import CacheLayout
from runner.engine.plan import Span
from runner.kernels.paged import AttentionBatch
from runner.kernels.recurrent import NO_SLOT, StateBatch


@dataclass(frozen=True)
class StepInputs:
    """One forward pass's inputs."""

    input_ids: Tensor  # [1, tokens] int64
    position_ids: Tensor  # [1, tokens] int64
    output_rows: Tensor  # [outputs] int64: the tokens whose logits are wanted
    batches: Sequence[AttentionBatch]  # one for each group of layers
    states: StateBatch | None = None
    # Where the above are on other cards already: by a batch's id and the card.
    copies: Mapping[tuple[int, torch.device], AttentionBatch | StateBatch] = field(default_factory=dict)


def collate(spans: Sequence[Span], layout: CacheLayout) -> StepInputs:
    """The result is on the CPU."""
    tokens: list[int] = []
    starts, lengths = [0], []
    output_rows: list[int] = []
    for span in spans:
        tokens += span.inputs
        starts.append(len(tokens))
        lengths.append(span.end)
        output_rows += range(len(tokens) - span.outputs, len(tokens))

    longest, size = max(lengths), layout.block_size
    width = layout.blocks_for(longest)
    tables = np.full((len(layout.windows), len(spans), width), layout.padding_block, dtype=np.int32)
    for row, span in enumerate(spans):
        for group, table in enumerate(span.tables):
            tables[group, row, table.first : table.end] = table.between(0, width)

    query_starts, context_lens = np.array(starts, dtype=np.int32), np.array(lengths, dtype=np.int32)
    widths = np.diff(query_starts)
    owners = np.repeat(np.arange(len(lengths)), widths)  # [tokens]: each token's sequence
    positions = np.arange(len(tokens), dtype=np.int64) + (context_lens - query_starts[1:])[owners]
    sequences = torch.from_numpy(query_starts), torch.from_numpy(context_lens)
    batches = []
    for blocks in tables:
        slots = blocks[owners, positions // size].astype(np.int64) * size + positions % size
        batches.append(
            AttentionBatch(
                torch.from_numpy(slots), *sequences, torch.from_numpy(blocks), int(widths.max()), longest
            )
        )
    states = None
    if layout.state_slots:
        sources, targets = map(torch.from_numpy, state_slots(spans))
        states = StateBatch(sequences[0], sources, targets, int(widths.max()))
    return StepInputs(
        input_ids=torch.from_numpy(np.array([tokens], dtype=np.int64)),
        position_ids=torch.from_numpy(positions[None]),
        output_rows=torch.from_numpy(np.array(output_rows, dtype=np.int64)),
        batches=batches,
        states=states,
    )


def state_slots(spans: Sequence[Span]) -> tuple[np.ndarray, np.ndarray]:
    """A `StateBatch`'s sources and targets."""
    sources: list[int] = []
    targets: list[int] = []
    for span in spans:
        assert span.states is not None
        source, target, kept = span.states
        slots = dict(kept)
        sources.append(NO_SLOT if source is None else source)
        targets += [*(slots.get(position, NO_SLOT) for position in range(span.start + 1, span.end)), target]
    return np.array(sources, np.int32), np.array(targets, np.int32)
