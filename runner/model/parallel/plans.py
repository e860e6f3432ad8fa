"""A plan as rank 0 sends it. Of a sequence's block tables it holds only what is new since the last one."""

from collections.abc import Sequence
from typing import Any

from runner.engine.cache.layout import StateSlots, Table
from runner.engine.plan import Span


class PlanCodec:
    """Each end has one, which must see every plan, in order. What it writes can go through JSON."""

    def __init__(self) -> None:
        self._tables: dict[int, tuple[Table, ...]] = {}  # of the last plan's sequences

    def encode(self, spans: Sequence[Span]) -> list[Any]:
        encoded = []
        for span in spans:
            changes = []
            for group, (blocks, first) in enumerate(span.tables):
                known = self._known(span.key, group, first)
                kept = len(known) if blocks[: len(known)] == known else 0
                changes.append((first, kept, blocks[kept:]))
            encoded.append(span._replace(tables=changes))  # type: ignore[arg-type]
        self._tables = {span.key: span.tables for span in spans}
        return encoded

    def decode(self, encoded: list[Any]) -> list[Span]:
        spans = []
        for key, start, tokens, changes, outputs, length, drafts, slots, *_ in encoded:
            tables = tuple(
                Table((*self._known(key, group, first)[:kept], *added), first)
                for group, (first, kept, added) in enumerate(changes)
            )
            states = slots and StateSlots(slots[0], slots[1], tuple(map(tuple, slots[2])))
            spans.append(Span(key, start, tuple(tokens), tables, outputs, length, tuple(drafts), states))
        self._tables = {span.key: span.tables for span in spans}
        return spans

    def _known(self, key: int, group: int, first: int) -> tuple[int, ...]:
        table = self._tables[key][group] if key in self._tables else Table()
        return table.between(first, table.end)
