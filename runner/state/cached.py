"""A context's KV cache inside the engine."""

import weakref

from torch import Tensor

from runner.batching.messages import EngineRequest, PromptOutput
from runner.engine.inputs import LoadedAdapter, RequestInputs, with_adapter
from runner.errors import StateError
from runner.request import salt_bytes
from runner.runtime.lease import Lease
from runner.state.snapshot import Snapshot


class ContextCache:
    """Always holds a prefix of its owner's tokens. Whatever the engine has evicted is computed again."""

    def __init__(self, lease: Lease, cache_salt: str | None, adapter: LoadedAdapter | None) -> None:
        self._lease = lease
        self._adapter = adapter
        contexts = lease.runtime.engine.contexts
        with lease.runtime.adapters.kept([adapter]):
            self.id = contexts.open(salt_bytes(cache_salt), with_adapter(None, adapter))
        self._finalizer = weakref.finalize(self, contexts.close, self.id)

    @classmethod
    def restored(cls, lease: Lease, snapshot: Snapshot, saved: dict[str, Tensor]) -> "ContextCache":
        """From the tensors that `read` returned."""
        cache, runtime = cls(lease, snapshot.cache_salt, snapshot.adapter), lease.runtime
        if saved and snapshot.tokens and runtime.model.info.paged:
            try:
                runtime.engine.contexts.restore(cache.id, snapshot.tokens, saved)
            except ValueError as error:
                cache.close()
                raise StateError(f"the saved cache does not fit this model: {error}") from error
        return cache

    @property
    def closed(self) -> bool:
        return not self._finalizer.alive

    def logits(self, tokens: list[int], inputs: RequestInputs | None) -> Tensor:
        """Compute up to the end of `tokens`, and return the last one's logits."""
        return self._evaluate(tokens, "logits", inputs)["logits"]

    def read(self, tokens: list[int]) -> dict[str, Tensor]:
        """Compute up to the end of `tokens`, and return their cache as the tensors of a saved state."""
        if not tokens or not self._lease.runtime.model.info.paged:
            return {}
        return self._evaluate(tokens, "cache")

    def truncate(self, length: int) -> None:
        self._lease.shared.engine.contexts.truncate(self.id, length)

    def share_with(self, child: "ContextCache") -> None:
        self._lease.runtime.engine.contexts.fork(self.id, child.id)

    def close(self) -> None:
        self._finalizer()

    def _evaluate(
        self, tokens: list[int], output: PromptOutput, inputs: RequestInputs | None = None
    ) -> dict[str, Tensor]:
        inputs = with_adapter(inputs, self._adapter)
        request = EngineRequest(prompt=tuple(tokens), request_inputs=inputs, context=self.id, output=output)
        return self._lease.runtime.engine.evaluate(request)
