"""Plans reach the other ranks whole, and their size does not grow with the context."""

import json

from hypothesis import given, settings
from hypothesis import strategies as st

from runner.engine.cache.layout import StateSlots, Table
from runner.engine.plan import Span
from runner.model.parallel.plans import PlanCodec

SMALL = st.integers(0, 2)
IDS = st.lists(SMALL, max_size=4).map(tuple)
TABLE = st.builds(Table, IDS, SMALL)
STATES = st.none() | st.builds(StateSlots, st.none() | SMALL, SMALL, st.sampled_from([(), ((16, 3),)]))
SPANS = st.builds(
    Span, SMALL, SMALL, IDS, st.tuples(TABLE, TABLE), SMALL, SMALL, IDS, STATES, st.none(), st.just(False)
)


@settings(derandomize=True, max_examples=60, deadline=None, database=None)
@given(st.lists(st.lists(SPANS, max_size=3), max_size=5))
def test_every_plan_arrives_as_it_was(plans):
    sender, receiver = PlanCodec(), PlanCodec()
    assert [receiver.decode(json.loads(json.dumps(sender.encode(spans)))) for spans in plans] == plans


def test_a_decode_step_sends_only_its_new_blocks():
    def step(end):
        tables = (Table(tuple(range(end))), Table(tuple(range(end - 500, end)), end - 500))
        return [Span(0, 16 * end - 16, (5,), tables, 1, 16 * end - 15)]

    sender = PlanCodec()
    sender.encode(step(2000))
    assert len(json.dumps(sender.encode(step(2001)))) < 100
