"""A step's spans as rank 0 sends them: of their tables, only the blocks that are new."""

from collections.abc import Sequence
from typing import Any

from runner.engine.layout import Table
from runner.engine.plan import Span
from runner.model.parallel import messages

# A table's first block, how many blocks it shares with the last plan's, and those that follow them.
_TableChange = tuple[int, int, tuple[int, ...]]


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
        return tuple(span._replace(tables=changes))  # A plain tuple pickles faster.

    def _restored(self, fields: tuple[Any, ...]) -> Span:
        span = Span(*fields)
        changes: Any = span.tables
        tables = tuple(self._table(span.key, group, change) for group, change in enumerate(changes))
        return span._replace(tables=tables)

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
