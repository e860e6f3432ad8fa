"""Remembers the last sequence that a client ran, so that an operator can save it."""

from dataclasses import dataclass, replace
from os import PathLike
from pathlib import Path

from runner.delivery.choice import ChoiceWriter
from runner.errors import InvalidRequestError, StateError
from runner.params import SamplingParams
from runner.request import Request, salt_bytes
from runner.runtime.lease import Lease
from runner.state import saving
from runner.state.cached import ContextCache
from runner.state.disk import write_atomically
from runner.state.snapshot import Snapshot
from runner.stream import Stream


@dataclass(frozen=True)
class _Followed:
    """A stream's choice, which may still be growing."""

    request: Request
    choice: ChoiceWriter

    def snapshot(self) -> Snapshot:
        recipe, draws = self.choice.recipe, list(self.choice.draws)
        prompt = self.request.prompt_token_ids[: recipe.start]
        return Snapshot(
            tokens=[*prompt, *(draw.token for draw in draws)],
            cache_salt=self.request.cache_salt,
            recipe=replace(recipe, params=replace(recipe.params, n=1)),
            mus=[draw.mu for draw in draws],
            inputs=self.request._inputs,
        )


class Slot:
    """Get one from `LLMPipeline.slot`, and let one thread at a time change it.

    A slot holds tokens. Their blocks stay in the prefix cache for as long as there is room, and a save
    computes whatever has gone. Its files are those of `Context.save_state`.
    """

    def __init__(self, lease: Lease) -> None:
        self._lease = lease
        self._held: _Followed | Snapshot = Snapshot()
        self._restored: ContextCache | None = None

    def assign(self, stream: Stream, index: int = 0) -> None:
        """Follow choice `index` of `stream`, in place of what the slot held."""
        request = stream._delivery.request
        if request._inputs is not None:  # The slot outlives the request, and an image may take megabytes.
            request = replace(request, _inputs=request._inputs.without_files())
        self._hold(_Followed(request, stream._delivery.choices[index]))

    @property
    def params(self) -> SamplingParams | None:
        held = self._held
        recipe = held.choice.recipe if isinstance(held, _Followed) else held.recipe
        return None if recipe is None else recipe.params

    @property
    def n_decoded(self) -> int:
        held = self._held
        return len(held.choice.draws if isinstance(held, _Followed) else held.mus)

    @property
    def n_remain(self) -> int:
        """What is left of `max_tokens`; -1 without one."""
        params = self.params
        if params is None or params.max_tokens is None:
            return -1
        return params.max_tokens - self.n_decoded

    def save(self, path: str | PathLike[str], *, max_bytes: int | None = None) -> tuple[int, int]:
        """Write the sequence to `path`. Returns its tokens and the file's bytes."""
        snapshot = self._snapshot()
        if not snapshot.tokens:
            raise StateError("the slot is empty: there is nothing to save")
        try:
            cache = ContextCache(self._lease, snapshot.cache_salt, snapshot.adapter)
        except InvalidRequestError as error:
            raise StateError(f"the slot cannot be saved: {error}") from error
        try:
            data = saving.save(self._lease, snapshot, cache)
        finally:
            cache.close()
        if max_bytes is not None and len(data) > max_bytes:
            raise StateError(
                f"the state takes {len(data):,} bytes, and only {max(max_bytes, 0):,} are allowed"
            )
        write_atomically(Path(path), data)
        return len(snapshot.tokens), len(data)

    def restore(self, path: str | PathLike[str]) -> tuple[int, int]:
        """Hold the saved sequence, cached for the next prompt that starts with it. Returns as `save` does."""
        data = Path(path).read_bytes()
        snapshot, cache = saving.load(self._lease, data, [None, *self._lease.runtime.adapters.loaded])
        self._hold(snapshot, cache)
        return len(snapshot.tokens), len(data)

    def erase(self) -> int:
        """Forget the sequence, in the prefix cache too. Returns how many tokens it had."""
        snapshot, runtime = self._snapshot(), self._lease.runtime
        self._hold(Snapshot())
        runtime.engine.contexts.uncache(snapshot.tokens, salt_bytes(snapshot.cache_salt), snapshot.inputs)
        return len(snapshot.tokens)

    def _hold(self, held: _Followed | Snapshot, restored: ContextCache | None = None) -> None:
        if self._restored is not None:
            self._restored.close()
        self._held, self._restored = held, restored

    def _snapshot(self) -> Snapshot:
        held = self._held
        return held.snapshot() if isinstance(held, _Followed) else held
