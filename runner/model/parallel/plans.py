"""A step's spans as rank 0 sends them: only the blocks that are new, and the embeddings that it reads."""

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

from runner.engine.cache.layout import Table
from runner.engine.inputs import Embeddings, RequestInputs
from runner.engine.plan import Span
from runner.model.parallel import messages

# A table's first block, how many blocks it shares with the last plan's, and those that follow them.
_TableChange = tuple[int, int, tuple[int, ...]]


class _RowsRead(NamedTuple):
    """The part of an `Embeddings`' rows that one span reads."""

    rows: Any
    first: int
    total: int


class PlanCodec:
    """Each end has one, which must see every plan, in order. Fields that it does not shorten go whole."""

    def __init__(self) -> None:
        self._tables: dict[int, tuple[Table, ...]] = {}  # of the last plan's sequences

    def encode(self, spans: Sequence[Span]) -> bytes:
        """If it raises, the plan counts as never sent."""
        data = messages.dumps([self._shortened(span) for span in spans])
        self._tables = {span.key: span.tables for span in spans}
        return data

    def decode(self, data: bytes) -> list[Span]:
        spans = [self._restored(fields) for fields in messages.loads(data)]
        self._tables = {span.key: span.tables for span in spans}
        return spans

    def _shortened(self, span: Span) -> tuple[Any, ...]:
        changes: Any = [self._change(span.key, group, table) for group, table in enumerate(span.tables)]
        inputs = span.request_inputs and _only_rows_read(span.request_inputs, span.start, span.end)
        return tuple(span._replace(tables=changes, request_inputs=inputs))  # A plain tuple pickles faster.

    def _restored(self, fields: tuple[Any, ...]) -> Span:
        span = Span(*fields)
        changes: Any = span.tables
        tables = tuple(self._table(span.key, group, change) for group, change in enumerate(changes))
        inputs = span.request_inputs and _with_rows_in_place(span.request_inputs)
        return span._replace(tables=tables, request_inputs=inputs)

    def _change(self, key: int, group: int, table: Table) -> _TableChange:
        known = self._known_blocks(key, group, table.first)
        kept = len(known) if table.blocks[: len(known)] == known else 0
        return table.first, kept, table.blocks[kept:]

    def _table(self, key: int, group: int, change: _TableChange) -> Table:
        first, kept, added = change
        return Table(self._known_blocks(key, group, first)[:kept] + added, first)

    def _known_blocks(self, key: int, group: int, first: int) -> tuple[int, ...]:
        if key not in self._tables:
            return ()
        table = self._tables[key][group]
        return table.between(first, table.end)


def _only_rows_read(inputs: RequestInputs, start: int, stop: int) -> RequestInputs:
    inputs = inputs.between(start, stop)
    runs = []
    for run in inputs.embeddings:
        first = max(0, start - run.start)
        rows_read = _RowsRead(run.rows[first : stop - run.start], first, len(run.rows))
        runs.append(replace(run, rows=rows_read))
    return replace(inputs, embeddings=tuple(runs))


def _with_rows_in_place(inputs: RequestInputs) -> RequestInputs:
    return replace(inputs, embeddings=tuple(map(_at_full_length, inputs.embeddings)))


def _at_full_length(run: Embeddings) -> Embeddings:
    """Its length decides later tokens' rotary positions. The rows that were not sent are left unwritten."""
    read, first, total = run.rows
    rows = read.new_empty((total, *read.shape[1:]))
    rows[first : first + len(read)] = read
    return replace(run, rows=rows)
