"""The library's front door."""

import threading
from collections.abc import Iterable, Sequence
from concurrent.futures import Future
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, Self

import numpy as np

from runner.engine.loop import CLOSED
from runner.errors import InvalidRequestError
from runner.images.reader import Requester
from runner.model.tasks import require_task
from runner.options import LoadOptions
from runner.params import PoolingInput, PoolingParams, Prompt, SamplingParams
from runner.replies import PoolingOutput, RankedDocument, Reply
from runner.request import PoolingRequest, Request
from runner.runtime.lease import Lease
from runner.state.context import Context
from runner.state.slots import Slot
from runner.status import EngineStats, ModelInfo
from runner.stream import Stream
from runner.text.vocabulary import token_bytes


class LLMPipeline:
    """Serves one model, given as a hub id or a folder. `options` are the fields of `LoadOptions`.

    It is safe from many threads, whose requests share forward passes. Pipelines with the same model and
    options share the weights, the engine, the cache and the adapters.
    """

    def __init__(self, model: str | Path, **options: Any) -> None:
        self._lease = Lease(model, LoadOptions(**options))

    def generate(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        cache_prompt: bool = True,
        cache_salt: str | None = None,
        adapter: str | None = None,
    ) -> Reply:
        """Wait for the whole reply."""
        with self.stream(
            prompt, params, cache_prompt=cache_prompt, cache_salt=cache_salt, adapter=adapter
        ) as stream:
            return Reply.from_chunks(stream)

    def stream(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        cache_prompt: bool = True,
        cache_salt: str | None = None,
        adapter: str | None = None,
    ) -> Stream:
        """Start a reply, and return its chunks as they come. `adapter` is one of `adapters`, or none."""
        request = self.prepare(
            prompt, params, cache_prompt=cache_prompt, cache_salt=cache_salt, adapter=adapter
        )
        return self.submit(request)

    def generate_batch(
        self,
        prompts: Iterable[Prompt],
        params: SamplingParams | Sequence[SamplingParams] | None = None,
        *,
        adapter: str | Sequence[str | None] | None = None,
    ) -> list[Reply]:
        """Run the prompts together, with one `params` and `adapter` or one each. Replies keep their order."""
        if isinstance(prompts, str):
            raise InvalidRequestError("prompts must be a list of prompts, not one string", "prompts")
        prompts = list(prompts)
        if not isinstance(params, Sequence):
            params = [params or SamplingParams()] * len(prompts)
        if len(params) != len(prompts):
            raise InvalidRequestError(f"{len(prompts)} prompts came with {len(params)} params", "params")
        if isinstance(adapter, str) or not isinstance(adapter, Sequence):
            adapter = [adapter] * len(prompts)
        if len(adapter) != len(prompts):
            raise InvalidRequestError(f"{len(prompts)} prompts came with {len(adapter)} adapters", "adapter")
        requests = [
            self.prepare(prompt, own_params, adapter=name)
            for prompt, own_params, name in zip(prompts, params, adapter, strict=True)
        ]
        with ExitStack() as stack:
            streams = [stack.enter_context(stream) for stream in self.submit_all(requests)]
            return [Reply.from_chunks(stream) for stream in streams]

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        cache_prompt: bool = True,
        cache_salt: str | None = None,
        cancelled: threading.Event | None = None,
        adapter: str | None = None,
    ) -> Request:
        """The slow half of `stream`: template, tokens and grammar. Keep it off an event loop.

        Setting `cancelled` ends a grammar's compile, or the reading of images, with `GenerationError`.
        """
        runtime = self._lease.runtime
        return runtime.preparer.prepare(
            prompt,
            params or SamplingParams(),
            cache_prompt=cache_prompt,
            cache_salt=cache_salt,
            cancelled=cancelled,
            adapter=runtime.adapters.named(adapter),
        )

    def submit(self, request: Request, *, max_unread: int | None = None) -> Stream:
        """The instant half of `stream`. The request fails once `max_unread` chunks wait for their reader.

        Raises `OverloadedError` if it would break the promise of `min_tokens_per_second`.
        """
        return self.submit_all([request], max_unread=max_unread)[0]

    def submit_all(self, requests: Iterable[Request], *, max_unread: int | None = None) -> list[Stream]:
        """`submit` for requests that belong together: the promise admits all of them or none."""
        runtime = self._lease.runtime
        deliveries = [
            runtime.delivery(request, request._recipe.seeded(), max_unread=max_unread) for request in requests
        ]
        self._lease.submit(*deliveries)
        return [Stream(delivery, partial(self._lease.forget, delivery)) for delivery in deliveries]

    def embed(self, inputs: str | Iterable[PoolingInput], params: PoolingParams | None = None) -> np.ndarray:
        """float32: a row for each text or list of token ids, or a single vector for a single text."""
        embeddings = self._pooled(self.prepare_embed(inputs, params)).values
        return embeddings[0] if isinstance(inputs, str) else embeddings

    def rerank(
        self, query: str, documents: Iterable[str], params: PoolingParams | None = None
    ) -> list[RankedDocument]:
        """Score each document's relevance to `query`. The best comes first."""
        return self._pooled(self.prepare_rerank(query, documents, params)).ranking()

    def prepare_embed(
        self,
        inputs: str | Iterable[PoolingInput],
        params: PoolingParams | None = None,
        *,
        cache_salt: str | None = None,
    ) -> PoolingRequest:
        """The slow half of `embed`: checks and tokens. Keep it off an event loop."""
        preparer = self._lease.runtime.pooling_preparer("embed")
        return preparer.embed(inputs, params or PoolingParams(), cache_salt)

    def prepare_rerank(
        self,
        query: str,
        documents: Iterable[str],
        params: PoolingParams | None = None,
        *,
        cache_salt: str | None = None,
    ) -> PoolingRequest:
        """The slow half of `rerank`."""
        preparer = self._lease.runtime.pooling_preparer("rerank")
        return preparer.rerank(query, documents, params or PoolingParams(), cache_salt)

    def submit_pooling(self, request: PoolingRequest) -> Future[PoolingOutput]:
        """The instant half of `embed` and `rerank`. Cancelling the future cancels the request."""
        return self._lease.submit_pooling(request)

    def context(self, *, cache_salt: str | None = None, adapter: str | None = None) -> Context:
        """A new, empty context on this model. It keeps its adapter until it is closed."""
        require_task(self.info, "generate")
        return Context(self._lease, cache_salt, self._lease.runtime.adapters.named(adapter))

    def slot(self) -> Slot:
        """A new, empty slot: it remembers a stream's sequence, so that it can be saved."""
        return Slot(self._lease)

    @property
    def adapters(self) -> tuple[str, ...]:
        """The names of the LoRA adapters that a request can choose."""
        return self._lease.shared.adapters.names

    def load_adapter(self, name: str, path: str | Path, *, replace: bool = False) -> None:
        """Serve the adapter in a folder, or with a hub id. Needs `enable_lora`. Raises `ModelLoadError`."""
        self._lease.runtime.adapters.load(name, path, replace=replace)

    def unload_adapter(self, name: str) -> None:
        """Requests that have been submitted finish with it, as they do with one that is replaced."""
        self._lease.runtime.adapters.unload(name)

    def tokenize(
        self, prompt: Prompt, *, add_special_tokens: bool = True, cancelled: threading.Event | None = None
    ) -> list[int]:
        """The token ids that the model would be given for `prompt`. `cancelled` is as for `prepare`."""
        if prompt == "" and not add_special_tokens:
            return []
        encoder = self._lease.runtime.preparer.encoder
        requester = Requester(cancelled=cancelled)
        return encoder.encode(prompt, add_special_tokens=add_special_tokens, requester=requester).token_ids

    def detokenize(self, token_ids: Sequence[int]) -> str:
        """The text of `token_ids`, special tokens included."""
        runtime = self._lease.runtime
        runtime.preparer.check_token_ids(token_ids, "tokens")
        backend = runtime.model.tokenizer.backend_tokenizer
        return str(backend.decode_batch([list(token_ids)], skip_special_tokens=False)[0])  # frees the GIL

    def token_bytes(self, token_id: int) -> bytes:
        """One token's bytes, which may be only a part of a character."""
        return token_bytes(self._lease.shared.model.tokenizer, token_id)

    @property
    def info(self) -> ModelInfo:
        return self._lease.shared.model.info

    @property
    def failure(self) -> str | None:
        """Why nothing more will be served, or None while the engine is well."""
        return CLOSED if self._lease.closed else self._lease.shared.engine.loop.failure

    def stats(self) -> EngineStats:
        return self._lease.shared.engine.stats()

    def has_room(self) -> bool:
        """False if the promise of `min_tokens_per_second` would refuse even a short request now."""
        return self._lease.shared.engine.has_room()

    def retry_after(self) -> float:
        """An estimate of the seconds until the active work leaves room for more."""
        return self._lease.shared.engine.retry_after()

    def close(self) -> None:
        """End this pipeline's open streams with `EngineError`. The last pipeline on a model frees it."""
        self._lease.close()

    def _pooled(self, request: PoolingRequest) -> PoolingOutput:
        future = self.submit_pooling(request)
        try:
            return future.result()
        finally:
            future.cancel()  # after Ctrl-C

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()
