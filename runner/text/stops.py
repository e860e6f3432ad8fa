"""Find strings in text that arrives in pieces."""

from collections.abc import Sequence


def unfinished(text: str, marker: str) -> int:
    """The length of the longest end of `text` that begins `marker` without completing it."""
    start = text.find(marker[0], max(0, len(text) - len(marker) + 1))
    while start >= 0 and not marker.startswith(text[start:]):
        start = text.find(marker[0], start + 1)
    return len(text) - start if start >= 0 else 0


class StopFilter:
    """Passes text through up to the first stop string, holding back what may turn out to begin one."""

    def __init__(self, stops: Sequence[str]) -> None:
        self.stopped = False
        self._stops = stops
        self._held = ""

    def feed(self, piece: str, *, may_stop: bool = True) -> str:
        if self.stopped:
            return ""
        if not self._stops:
            return piece
        text = self._held + piece
        # The stop that is completed first wins, so the result does not depend on how the text was split.
        found = [
            (start + len(stop), start)
            for stop in self._stops
            if may_stop and (start := text.find(stop, max(0, len(self._held) - len(stop) + 1))) >= 0
        ]
        if found:
            self.stopped, self._held = True, ""
            return text[: min(found)[1]]
        safe = len(text) - max(unfinished(text, stop) for stop in self._stops)
        self._held = text[safe:]
        return text[:safe]

    def flush(self) -> str:
        held, self._held = self._held, ""
        return held
