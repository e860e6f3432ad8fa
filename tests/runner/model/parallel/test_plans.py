"""Plans reach the other ranks whole, and their size does not grow with the context."""

import pickle
from dataclasses import dataclass

import numpy as np
import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from runner.engine.inputs import Embeddings, RequestInputs
from runner.engine.layout import StateSlots, Table
from runner.engine.plan import Span
from runner.model.parallel.plans import PlanCodec

SMALL = st.integers(0, 2)
IDS = st.lists(SMALL, max_size=4).map(tuple)
TABLE = st.builds(Table, IDS, SMALL)
STATES = st.none() | st.builds(StateSlots, st.none() | SMALL, SMALL, st.sampled_from([(), ((16, 3),)]))
SPANS = st.builds(
    Span, SMALL, SMALL, IDS, st.tuples(TABLE, TABLE), SMALL, SMALL, IDS, STATES, st.none(), st.booleans()
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.lists(SPANS, max_size=3), max_size=5))
def test_every_plan_arrives_as_it_was(plans):
    sender, receiver = PlanCodec(), PlanCodec()
    assert [receiver.decode(sender.encode(spans)) for spans in plans] == plans


def test_a_decode_step_sends_only_its_new_blocks():
    def step(end):
        tables = (Table(tuple(range(end))), Table(tuple(range(end - 500, end)), end - 500))
        return [Span(0, 16 * end - 16, (5,), tables, 1, 16 * end - 15)]

    sender = PlanCodec()
    sender.encode(step(2000))
    assert len(sender.encode(step(2001))) < 100


def chunk(start, stop, inputs):
    return Span.of(0, [0] * 300, start, stop, range(20), outputs=0)._replace(request_inputs=inputs)


def test_a_span_sends_its_features_with_their_rotary_positions():
    rows = torch.randn(200, 1, 1024, dtype=torch.bfloat16)[10:20]
    offsets = np.indices((1, 10, 20), np.int32).reshape(3, 200)
    run = Embeddings(np.arange(50, 250), b"picture", offsets, rows=rows)
    inputs = RequestInputs((run,), rotary_shift=-3)
    data = PlanCodec().encode([chunk(60, 70, inputs)])
    arrived = PlanCodec().decode(data)[0].request_inputs

    assert (arrived.rotary_positions(60, 70) == inputs.rotary_positions(60, 70)).all()
    assert arrived.embeddings[0].rows.equal(rows)
    assert len(data) < rows.nbytes + offsets.nbytes + run.positions.nbytes + 1500


@dataclass(frozen=True, eq=False)
class LaterInputs(RequestInputs):
    added: object = None


def test_a_field_that_the_codec_does_not_know_arrives_or_fails_on_rank_0(monkeypatch):
    monkeypatch.setattr(LaterInputs, "__module__", RequestInputs.__module__)
    monkeypatch.setattr(f"{RequestInputs.__module__}.LaterInputs", LaterInputs, raising=False)
    sender, receiver = PlanCodec(), PlanCodec()
    with pytest.raises(TypeError, match="a Linear cannot be sent"):
        sender.encode([chunk(0, 5, LaterInputs(added=torch.nn.Linear(1, 1)))])

    sent = chunk(0, 5, LaterInputs(added=(3, np.int64(4), {"name": b"digest"})))
    (arrived,) = receiver.decode(sender.encode([sent]))
    assert (arrived.request_inputs.added, arrived.tables) == (sent.request_inputs.added, sent.tables)


def test_a_message_cannot_name_code():
    with pytest.raises(pickle.UnpicklingError, match=r"names builtins\.print"):
        PlanCodec().decode(pickle.dumps(print))
