import random
from dataclasses import replace

import pytest
import torch

from runner.engine.cache.layout import CacheLayout, StateSlots, Table, Window
from runner.engine.plan import Span
from runner.model.paged.collator import collate
from runner.model.paged.decode_inputs import DecodeInputs

BLOCK_SIZE, CONTEXT, PADDING = 4, 32, 999
CPU = torch.device("cpu")
LAYOUT = CacheLayout(PADDING, BLOCK_SIZE, (None, Window(6)))


@pytest.fixture
def inputs():
    return DecodeInputs(8, CONTEXT, LAYOUT, [CPU])


def decoding(position, blocks, drafts=()):
    span = Span.of(0, list(range(position + 1)), position, position + 1, blocks, 1 + len(drafts), drafts)
    first = LAYOUT.first_needed(1, position)
    return span._replace(tables=(*span.tables, Table(tuple(block // 2 for block in blocks[first:]), first)))


def assert_holds(inputs, spans, rows):
    padding = Span(0, 0, (0,), (Table((PADDING,)),) * 2, 1, 1)
    actual = inputs.views(rows, CPU)
    expected = collate(spans + [padding] * (rows - sum(span.width for span in spans)), LAYOUT)
    assert actual.input_ids.tolist() == expected.input_ids.tolist()
    assert actual.position_ids.tolist() == expected.position_ids.tolist()
    for group, (batch, wanted) in enumerate(zip(actual.batches, expected.batches, strict=True)):
        assert batch.slots.tolist() == wanted.slots.tolist()
        assert batch.context_lens.tolist() == (actual.position_ids[0] + 1).tolist()
        tables = wanted.block_tables.repeat_interleave(wanted.query_starts.diff(), dim=0)
        for row, position in enumerate(actual.position_ids[0].tolist()):
            used = slice(LAYOUT.first_needed(group, position), position // BLOCK_SIZE + 1)
            assert batch.block_tables[row, used].tolist() == tables[row, used].tolist()


def test_buffers_match_the_collator_as_sequences_join_leave_guess_and_move(inputs):
    draw = random.Random(0)
    live = []  # each is [position, blocks]; the lists change in place, as the scheduler's do
    for _ in range(400):
        live = [entry for entry in live if entry[0] < CONTEXT and draw.random() > 0.05]
        while not live or (len(live) < 4 and draw.random() < 0.1):
            live.insert(draw.randint(0, len(live)), [draw.randrange(CONTEXT), []])
        spans = []
        for position, blocks in live:
            drafts = (7,) if position + 1 < CONTEXT and draw.random() < 0.1 else ()
            while len(blocks) * BLOCK_SIZE <= position + len(drafts):
                blocks.append(draw.randrange(PADDING))
            if draw.random() < 0.05:
                blocks[draw.randrange(len(blocks))] = draw.randrange(PADDING)
            spans.append(decoding(position, blocks, drafts))
        tokens = sum(span.width for span in spans)
        rows = next(bucket for bucket in (1, 4, 8) if bucket >= tokens)
        inputs.send(spans, rows)
        assert_holds(inputs, spans, rows)
        for entry, span in zip(live, spans, strict=True):
            entry[0] += draw.randint(1, span.width)


def test_a_placeholder_takes_the_id_that_the_step_before_drew(inputs):
    spans = [Span.of(0, [5, token], 1, 2, [3], 1) for token in (~2, 9, ~0)]
    inputs.send(spans, 4, torch.tensor([70, 71, 72]))
    assert inputs.views(4, CPU).input_ids.tolist() == [[72, 9, 70, 0]]


def test_padding_rows_neither_read_nor_write_a_state():
    inputs = DecodeInputs(4, CONTEXT, replace(LAYOUT, state_slots=9), [CPU])
    for count in (4, 2):
        inputs.send([decoding(1, [row])._replace(states=StateSlots(row, 4 + row)) for row in range(count)], 4)
    states = inputs.views(4, CPU).states
    assert (states.sources.tolist(), states.targets.tolist()) == ([0, 1, -1, -1], [4, 5, -1, -1])
