"""Find stop strings in text that arrives in pieces."""

from bisect import bisect_left
from collections.abc import Sequence


class StopFilter:
    """Passes text through up to the first stop string, holding back what may turn out to begin one.

    A character joins the held text once and leaves it once, so the time is linear in the reply.
    """

    def __init__(self, stops: Sequence[str], *, include: bool = False) -> None:
        self.found: str | None = None
        self._stops = tuple(sorted(stops))
        self._first_characters = {stop[0] for stop in stops}
        self._include = include
        self._held = ""

    def feed(self, piece: str, *, may_stop: bool = True) -> str:
        if self.found is not None:
            return ""
        if not self._held and self._first_characters.isdisjoint(piece):
            return piece
        text = self._held + piece
        start = 0  # of the longest end of text[:end] that may begin a stop string
        for end in range(len(self._held) + 1, len(text) + 1):
            if may_stop and text.endswith(self._stops, start, end):
                matching = [stop for stop in self._stops if text.endswith(stop, start, end)]
                self.found = max(matching, key=len)
                self._held = ""
                cut = end if self._include else end - len(self.found)
                return text[:cut]
            while start < end and not self._begins_a_stop(text, start, end):
                start += 1
        self._held = text[start:]
        return text[:start]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held

    def _begins_a_stop(self, text: str, start: int, end: int) -> bool:
        if text[start] not in self._first_characters:
            return False
        prefix = text[start:end]
        place = bisect_left(self._stops, prefix)
        return place < len(self._stops) and self._stops[place].startswith(prefix)
