"""Compiles strangers' constraints, within limits of time and memory."""

import json
import threading
import time
from collections.abc import Collection, Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Any
from weakref import WeakValueDictionary

from runner.errors import GenerationError, InvalidRequestError, OverloadedError
from runner.sampling.grammar import Grammar, GrammarSource, brief
from runner.sampling.grammar_cache import Compiled, GrammarCache
from runner.sampling.trial_process import POLL_SECONDS, TimedOut, run_trial

if TYPE_CHECKING:
    from llguidance import LLTokenizer

_LARGE_BYTES = 16 * 1024
_PARSER_LIMITS: dict[str, Any] = {
    "max_lexer_states": 50_000,  # for one sequence, at a kilobyte or two each
    "max_items_in_row": 200_000,  # an item for each label of a choice, and several for a schema's key
    "step_max_items": 1_000_000,
}


@dataclass(frozen=True)
class _Attempt:
    source: GrammarSource
    deadline: float
    cancelled: threading.Event | None

    def has_time(self) -> bool:
        if self.cancelled is not None and self.cancelled.is_set():
            raise GenerationError("the request was cancelled")
        return time.monotonic() < self.deadline

    def try_again(self, trouble: str) -> OverloadedError:
        """For trouble that is the worker's, and says nothing about this constraint."""
        return OverloadedError(f"could not compile {self.source.field}: the worker {trouble}; try again")

    @contextmanager
    def holding(self, turn: threading.Semaphore) -> Iterator[None]:
        while not turn.acquire(timeout=POLL_SECONDS):
            if not self.has_time():
                raise self.try_again("is too busy with other constraints")
        try:
            yield
        finally:
            turn.release()


class GrammarCompiler:
    """For one tokenizer. Thread-safe. Two compile at once, of which one may be large."""

    def __init__(
        self,
        tokenizer: Any,
        *,
        vocab_size: int,
        eos_token_ids: Collection[int],
        max_bytes: int,
        max_seconds: float,
    ) -> None:
        self._tokenizer = tokenizer
        self._vocab_size = vocab_size
        self._eos_token_ids = sorted(eos_token_ids)
        self._max_bytes = max_bytes
        self._max_seconds = max_seconds
        self._lock = threading.Lock()
        self._cache = GrammarCache()
        self._source_turns = WeakValueDictionary[GrammarSource, threading.Semaphore]()
        self._turns = threading.Semaphore(2)
        self._large_turn = threading.Semaphore()
        self._trie_lock = threading.Lock()
        self._trie: LLTokenizer | str | None = None  # or the reason why there can be none

    def compile(self, source: GrammarSource, cancelled: threading.Event | None = None) -> Grammar:
        """Blocks for at most about `max_seconds`, the wait for a turn included.

        Raises InvalidRequestError for a constraint that is invalid or past a limit, and OverloadedError
        if the worker could not find out.
        """
        self._check(source)
        self._token_trie(source)
        attempt = _Attempt(source, time.monotonic() + self._max_seconds, cancelled)
        with self._lock:
            own_turn = self._source_turns.setdefault(source, threading.Semaphore())
        with attempt.holding(own_turn):  # so that a burst of one schema compiles it once
            result = self._cache.get(source)
            if result is None:
                result = self._compile_in_turn(attempt)
                self._cache.put(source, result)
        if isinstance(result, InvalidRequestError):
            raise InvalidRequestError(str(result), result.field)
        return result

    def _check(self, source: GrammarSource) -> None:
        try:
            size = len(source.text.encode())
        except UnicodeEncodeError:
            raise _refusal(source, "holds a lone surrogate, which is not valid Unicode") from None
        if size > self._max_bytes:
            limit = f"the limit of {self._max_bytes:,}; shorten it or raise MAX_GRAMMAR_BYTES"
            raise _refusal(source, f"({size:,} bytes) exceeds {limit}")
        if not self._eos_token_ids:
            raise _refusal(source, "needs a model with an end-of-sequence token")

    def _compile_in_turn(self, attempt: _Attempt) -> Compiled:
        from llguidance import LLMatcher, LLParserLimits

        source = attempt.source
        is_large = len(source.text) > _LARGE_BYTES
        with ExitStack() as turns:
            if is_large:
                turns.enter_context(attempt.holding(self._large_turn))
            turns.enter_context(attempt.holding(self._turns))
            definition = self._translate(attempt)
            if isinstance(definition, InvalidRequestError):
                return definition
            # Nothing can stop this part, so a large grammar leaves to its masks what the trial did not time.
            limits = LLParserLimits(
                **_PARSER_LIMITS, precompute_large_lexemes=not is_large, verbose_errors=False
            )
            matcher = LLMatcher(self._token_trie(source), definition, log_level=0, limits=limits)
            matcher.compute_bitmask()  # finds a grammar that cannot start, and warms what the copies inherit
        if matcher.is_error():
            return _refusal(source, f"cannot be used: {brief(matcher.get_error())}")
        return Grammar(matcher)

    def _translate(self, attempt: _Attempt) -> str | InvalidRequestError:
        """llguidance's definition of the constraint, once a child process has compiled it as a trial."""
        source = attempt.source
        try:
            trial = run_trial(source, attempt.has_time)
        except OSError as error:
            raise attempt.try_again("could not start a process for it") from error
        if isinstance(trial, TimedOut):
            waited = self._max_seconds - trial.processor_seconds  # for a turn or a core, or while paused
            if waited > max(self._max_seconds / 2, POLL_SECONDS):
                raise attempt.try_again("is too busy")
            cure = "simplify it or raise MAX_GRAMMAR_SECONDS"
            return _refusal(source, f"took over {self._max_seconds:g} s to compile; {cure}")
        if trial.was_killed:
            raise attempt.try_again("lost the process that was compiling it")
        if trial.status != 0:
            return _refusal(source, "is too large or too deeply nested to compile; simplify it")
        result = json.loads(trial.output)
        if result["error"]:
            source = replace(source, field=result.get("field", source.field))
            return _refusal(source, f"cannot be used: {brief(result['error'])}")
        return str(result["definition"])

    def _token_trie(self, source: GrammarSource) -> "LLTokenizer":
        """Building it holds the GIL for a second or so; a server has that done before it is ready."""
        with self._trie_lock:
            if self._trie is None:
                self._trie = self._read_tokenizer()
        if isinstance(self._trie, str):
            reason = f"llguidance cannot read this model's tokenizer ({self._trie})"
            raise _refusal(source, f"cannot be enforced: {reason}")
        return self._trie

    def _read_tokenizer(self) -> "LLTokenizer | str":
        from llguidance import LLTokenizer

        definition = self._tokenizer.backend_tokenizer.to_str()
        size = max(self._vocab_size, len(self._tokenizer))
        try:
            return LLTokenizer(definition, n_vocab=size, eos_token=self._eos_token_ids)
        except (KeyboardInterrupt, SystemExit, MemoryError):
            raise
        except BaseException as error:  # Rust's panics are not `Exception`s, and their class has no import.
            return brief(str(error))


def _refusal(source: GrammarSource, reason: str) -> InvalidRequestError:
    return InvalidRequestError(f"{source.field} {reason}", source.field)
