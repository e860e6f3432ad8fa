"""Moves a context's state between the engine and bytes."""

from collections.abc import Collection

from runner.engine.inputs import LoadedAdapter
from runner.errors import InvalidRequestError, StateError
from runner.runtime.lease import Lease
from runner.state import file
from runner.state.cached import ContextCache
from runner.state.snapshot import Snapshot


def save(lease: Lease, snapshot: Snapshot, cache: ContextCache) -> bytes:
    if snapshot.images:  # A file holds no pixels, from which a cache that is evicted could be computed again.
        raise StateError("a state with images cannot be saved; keep the messages, and send them again")
    return file.encode(snapshot, cache.read(snapshot.tokens), lease.runtime.fingerprint)


def load(
    lease: Lease, data: bytes, adapters: Collection[LoadedAdapter | None]
) -> tuple[Snapshot, ContextCache]:
    """The state must have been saved with one of `adapters`, among which None is the base model."""
    runtime = lease.runtime
    snapshot, saved = file.decode(data, runtime.fingerprint, adapters)
    try:
        if snapshot.tokens:
            runtime.preparer.extend([], snapshot.tokens)
        if snapshot.recipe is not None:
            runtime.preparer.request(snapshot.tokens, snapshot.recipe)
        return snapshot, ContextCache.restored(lease, snapshot, saved)
    except InvalidRequestError as error:
        raise StateError(f"the saved state cannot be used here: {error}") from error
