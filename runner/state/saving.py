"""Moves a context's state between the engine and bytes."""

from runner.errors import InvalidRequestError, StateError
from runner.runtime.lease import Lease
from runner.state import file
from runner.state.cached import ContextCache
from runner.state.snapshot import Snapshot


def save(lease: Lease, snapshot: Snapshot, cache: ContextCache) -> bytes:
    if snapshot.images:  # A file holds no pixels, from which a cache that is evicted could be computed again.
        raise StateError("a state with images cannot be saved; keep the messages, and send them again")
    return file.encode(snapshot, cache.read(snapshot.tokens), lease.runtime.fingerprint)


def load(lease: Lease, data: bytes) -> tuple[Snapshot, ContextCache]:
    runtime = lease.runtime
    snapshot, saved = file.decode(data, runtime.fingerprint)
    try:
        if snapshot.tokens:
            runtime.preparer.extend([], snapshot.tokens)
        if snapshot.recipe is not None:
            runtime.preparer.request(snapshot.tokens, snapshot.recipe)
    except InvalidRequestError as error:
        raise StateError(f"the saved state cannot be used here: {error}") from error
    return snapshot, ContextCache.restored(lease, snapshot, saved)
