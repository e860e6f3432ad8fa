"""Keeps recent compiled grammars, and for a while the refusals."""

import math
import threading
import time
from typing import NamedTuple

from runner.errors import InvalidRequestError
from runner.sampling.grammar import Grammar, GrammarSource

Compiled = Grammar | InvalidRequestError

_KEPT_RESULTS = 64
_KEPT_BYTES = 2**19  # of source, which compiles to about a hundred times its size
_REFUSAL_SECONDS = 60.0  # A limit of time or memory that was hit once may not be hit again.


class _Entry(NamedTuple):
    result: Compiled
    expires_at: float


class GrammarCache:
    """Thread-safe. The least recently used result goes first."""

    def __init__(self) -> None:
        self._entries: dict[GrammarSource, _Entry] = {}
        self._lock = threading.Lock()

    def get(self, source: GrammarSource) -> Compiled | None:
        with self._lock:
            entry = self._entries.pop(source, None)
            if entry is None or entry.expires_at <= time.monotonic():
                return None
            self._entries[source] = entry
            return entry.result

    def put(self, source: GrammarSource, result: Compiled) -> None:
        lifetime = math.inf if isinstance(result, Grammar) else _REFUSAL_SECONDS
        with self._lock:
            while self._is_full():
                del self._entries[next(iter(self._entries))]
            self._entries[source] = _Entry(result, time.monotonic() + lifetime)

    def _is_full(self) -> bool:
        kept_bytes = sum(len(source.text) for source in self._entries)
        return len(self._entries) >= _KEPT_RESULTS or kept_bytes > _KEPT_BYTES
