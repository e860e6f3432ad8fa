import random
from dataclasses import replace

import pytest
import torch

from dev.card import Card
from runner.engine.layout import CacheLayout, StateSlots, Table, Window
from runner.engine.plan import Span
from runner.model.paged.collator import Collator, StepShape

BLOCK_SIZE, CONTEXT, PADDING = 4, 32, 999
CPU = torch.device("cpu")
LAYOUT = CacheLayout(PADDING, BLOCK_SIZE, (None, Window(6)))
DECODE, MIXED = StepShape(4, 4, 4, 1, CONTEXT), StepShape(48, 5, 16, 48, CONTEXT)


def span_at(start, width, blocks):
    span = Span.of(0, list(range(100, 100 + start + width)), start, start + width, blocks, min(width, 2))
    first = LAYOUT.first_needed(1, start)
    return span._replace(tables=(*span.tables, Table(tuple(block // 2 for block in blocks[first:]), first)))


def slot(table, position):
    return table.blocks[position // BLOCK_SIZE - table.first] * BLOCK_SIZE + position % BLOCK_SIZE


def assert_holds(inputs, spans, shape):
    tokens = [(span, position) for span in spans for position in range(span.start, span.end)]
    padding = [0] * (shape.tokens - len(tokens))
    assert inputs.input_ids.tolist() == [[100 + position for _, position in tokens] + padding]
    assert inputs.position_ids.tolist() == [[position for _, position in tokens] + padding]
    wanted = [row for row, (span, position) in enumerate(tokens) if position >= span.end - span.outputs]
    assert inputs.output_rows[: len(wanted)].tolist() == wanted
    for group, batch in enumerate(inputs.batches):
        slots, tables = batch.slot_mapping.tolist(), batch.block_tables.tolist()
        widths, lengths = batch.query_starts.diff().tolist(), batch.context_lens.tolist()
        assert slots[: len(tokens)] == [slot(span.tables[group], position) for span, position in tokens]
        assert {each // BLOCK_SIZE for each in slots[len(tokens) :]} <= {PADDING}
        assert (sum(widths), len(widths)) == (shape.tokens, shape.sequences)
        assert max(widths) <= shape.max_query_len
        for row, span in enumerate(spans):
            table = span.tables[group]
            assert (widths[row], lengths[row]) == (span.width, span.end)
            assert tuple(tables[row][table.first : table.end]) == table.blocks
        for row in range(len(spans), shape.sequences):
            assert widths[row] == lengths[row]
            assert set(tables[row][: LAYOUT.blocks_for(lengths[row])]) <= {PADDING}


@pytest.mark.parametrize("device", [CPU, torch.device("cuda", 1)], ids=str)
def test_the_buffers_hold_each_step_as_sequences_join_leave_and_move(cards, device):
    cards(Card(), Card())
    collator, draw = Collator(MIXED, LAYOUT, [torch.device("cuda", 0), device]), random.Random(0)
    views = {shape: collator.inputs(shape, device) for shape in (DECODE, MIXED)}  # as graphs keep them
    live = []  # each is [position, blocks]
    for _ in range(200):
        live = [entry for entry in live if entry[0] < CONTEXT and draw.random() > 0.05]
        while not live or (len(live) < 4 and draw.random() < 0.1):
            live.insert(draw.randint(0, len(live)), [draw.randrange(CONTEXT), []])
        spans = []
        for position, blocks in live:
            width = min(CONTEXT - position, draw.choice([1] * 10 + [2, 11]))
            while len(blocks) * BLOCK_SIZE < position + width:
                blocks.append(draw.randrange(PADDING))
            if draw.random() < 0.05:
                blocks[draw.randrange(len(blocks))] = draw.randrange(PADDING)
            spans.append(span_at(position, width, blocks))
        shape = DECODE if DECODE.holds(StepShape.of(spans)) else MIXED
        collator.write(spans, shape)
        assert_holds(views[shape], spans, shape)
        for entry, span in zip(live, spans, strict=True):
            entry[0] += span.width


def test_padding_neither_reads_nor_writes_a_state():
    collator = Collator(DECODE, replace(LAYOUT, state_slots=9), [CPU])
    for count in (4, 2):
        spans = [span_at(1, 1, [row])._replace(states=StateSlots(row, 4 + row)) for row in range(count)]
        collator.write(spans, DECODE)
    states = collator.inputs(DECODE, CPU).states
    assert (states.sources.tolist(), states.targets.tolist()) == ([0, 1, -1, -1], [4, 5, -1, -1])
