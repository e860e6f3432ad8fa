"""A conversation that its caller drives token by token, and can put away."""

import threading
import weakref
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import replace
from os import PathLike
from pathlib import Path
from typing import Self, overload

from torch import Tensor

from runner.delivery.delivery import Delivery
from runner.engine.inputs import LoadedAdapter, RequestInputs, with_adapter
from runner.errors import ContextBusyError, InvalidRequestError
from runner.params import Prompt, SamplingParams
from runner.replies import Chunk, Reply
from runner.request import Recipe, Request
from runner.runtime.lease import Lease
from runner.runtime.rules import end_tokens
from runner.sampling.state import Draw
from runner.state import saving
from runner.state.cached import ContextCache
from runner.state.disk import write_atomically
from runner.state.sampler import ContextSampler
from runner.state.snapshot import Snapshot
from runner.stream import Stream
from runner.text.prompt.encoder import EncodedPrompt


class Context:
    """Its own tokens and sampling state, on the pipeline's weights. Get one from `LLMPipeline.context`.

    One call at a time may use it, from any thread; an open stream counts as a call.
    """

    def __init__(self, lease: Lease, cache_salt: str | None, adapter: LoadedAdapter | None = None) -> None:
        self._lease = lease
        self._cache = ContextCache(lease, cache_salt, adapter)
        self._busy = threading.Lock()
        self._stream: weakref.ref[Stream] | None = None
        self._snapshot = Snapshot(cache_salt=cache_salt, inputs=with_adapter(None, adapter))
        self._logits: Tensor | None = None
        self._sampler: ContextSampler | None = None  # at the end of the snapshot's reply
        self._drawn: Draw | None = None  # by the latest `sample`

    @property
    def tokens(self) -> list[int]:
        return list(self._snapshot.tokens)

    @property
    def logits(self) -> Tensor:
        """The scores for the next token: [vocab], float32, on the CPU."""
        with self._exclusive():
            return self._next_logits().clone()

    def eval(self, content: str | Sequence[int]) -> None:
        """Append text or token ids, and compute them. The token just sampled carries its reply on."""
        with self._exclusive():
            encoded = self._encode(content)
            if encoded.is_chat:
                message = "eval takes text or token ids; give messages to generate"
                raise InvalidRequestError(message, "content")
            tokens, held = encoded.token_ids, len(self._snapshot.tokens)
            if len(tokens) == held:
                return
            try:
                logits = self._cache.logits(tokens, encoded.inputs)
            except BaseException:
                self._cache.truncate(held)
                raise
            if self._drawn is not None and tokens[held:] == [self._drawn.token]:
                self._extend_reply(self._drawn)
            else:
                self._become(Snapshot(tokens, self._snapshot.cache_salt, inputs=encoded.inputs))
            self._logits = logits

    def sample(self, params: SamplingParams | None = None) -> int:
        """Choose the next token, without appending it; `eval([token])` does that.

        While `params` stay the same and each token is evaluated, they form one reply: penalties, mirostat
        and grammar carry on. Without `params`, the latest ones are used.
        """
        with self._exclusive():
            logits = self._next_logits()
            if self._sampler is None or self._latest_recipe(params) is None:
                self._sampler = self._new_sampler(params)
                self._drawn = None
            self._drawn = self._sampler.draw(logits)
            return self._drawn.token

    def generate(self, prompt: Prompt | None = None, params: SamplingParams | None = None) -> Reply:
        """`stream`, waiting for the whole reply."""
        with self.stream(prompt, params) as stream:
            return Reply.from_chunks(stream)

    def stream(self, prompt: Prompt | None = None, params: SamplingParams | None = None) -> Stream:
        """Write a reply. The context keeps exactly the tokens of the chunks that you read.

        Text or ids are appended first. Messages are the whole conversation, and replace the tokens.
        With neither a prompt nor other `params`, a reply that was cut short goes on where it stopped.
        """
        self._acquire()
        try:
            delivery = self._resumed(params) if prompt is None else None
            if delivery is None:
                encoded, recipe = self._new_reply(prompt, params)
                delivery = self._delivery(encoded.token_ids, encoded.inputs, recipe)
            return self._start(delivery)
        except BaseException:
            self._busy.release()
            raise

    def fork(self) -> "Context":
        """An independent copy that shares this one's cache. Its draws differ unless a seed was given."""
        with self._exclusive():
            snapshot = self._snapshot.first(len(self._snapshot.tokens))
            if snapshot.recipe is not None:
                snapshot.recipe = snapshot.recipe.seeded()
            child = Context(self._lease, snapshot.cache_salt, snapshot.adapter)
            self._cache.share_with(child._cache)
            child._become(snapshot)
            child._logits = self._logits
            return child

    def truncate(self, length: int) -> None:
        """Keep the first `length` tokens."""
        with self._exclusive():
            held = len(self._snapshot.tokens)
            if not 0 <= length <= held:
                raise InvalidRequestError(f"length must be from 0 to {held}, not {length}", "length")
            for image in self._snapshot.images:
                if image.start < length <= image.stop:
                    cure = f"keep at most {image.start} tokens, or at least {image.stop + 1}"
                    raise InvalidRequestError(f"length {length} ends inside an image; {cure}", "length")
            self._cache.truncate(length)
            self._become(self._snapshot.first(length))

    def reset(self) -> None:
        """Forget every token, and the sampling state."""
        self.truncate(0)

    @overload
    def save_state(self, path: None = None) -> bytes: ...
    @overload
    def save_state(self, path: str | PathLike[str]) -> None: ...
    def save_state(self, path: str | PathLike[str] | None = None) -> bytes | None:
        """Write the tokens, cache and sampling state to `path`, or return them as bytes."""
        with self._exclusive():
            data = saving.save(self._lease, self._snapshot, self._cache)
        if path is None:
            return data
        write_atomically(Path(path), data)
        return None

    def load_state(self, source: bytes | str | PathLike[str]) -> None:
        """Become what `save_state` saved. If that is refused with `StateError`, nothing changes."""
        with self._exclusive():
            data = source if isinstance(source, bytes) else Path(source).read_bytes()
            snapshot, cache = saving.load(self._lease, data, [self._snapshot.adapter])
            self._cache.close()
            self._cache = cache
            self._become(snapshot)

    def close(self) -> None:
        """Cancel its open stream, if it has one, and free its blocks."""
        stream = None if self._stream is None else self._stream()
        if stream is not None:
            stream.close()
        with self._exclusive(closing=True):
            self._cache.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        self.close()

    def _acquire(self, *, closing: bool = False) -> None:
        if not self._busy.acquire(blocking=False):
            raise ContextBusyError(
                "this context is in use by another call or an open stream; give each thread its own fork()"
            )
        if not closing and self._cache.closed:
            self._busy.release()
            raise InvalidRequestError("this context is closed")

    @contextmanager
    def _exclusive(self, *, closing: bool = False) -> Iterator[None]:
        self._acquire(closing=closing)
        try:
            yield
        finally:
            self._busy.release()

    def _become(self, snapshot: Snapshot) -> None:
        self._snapshot = snapshot
        self._logits = self._sampler = self._drawn = None

    def _next_logits(self) -> Tensor:
        if self._logits is None:
            self._logits = self._cache.logits(self._encode(None).token_ids, self._snapshot.inputs)
        return self._logits

    def _encode(self, prompt: Prompt | None, params: SamplingParams | None = None) -> EncodedPrompt:
        """All the tokens that the context will hold once it has `prompt`."""
        encoded = self._lease.runtime.preparer.extend(
            self._snapshot.tokens, prompt, params, self._snapshot.cache_salt
        )
        inputs = encoded.inputs if encoded.is_chat else self._snapshot.inputs
        return replace(encoded, inputs=with_adapter(inputs, self._snapshot.adapter))

    def _request(self, tokens: list[int], recipe: Recipe, inputs: RequestInputs | None = None) -> Request:
        preparer = self._lease.runtime.preparer
        return preparer.request(tokens, recipe, cache_salt=self._snapshot.cache_salt, inputs=inputs)

    def _new_reply(
        self, prompt: Prompt | None, params: SamplingParams | None
    ) -> tuple[EncodedPrompt, Recipe]:
        if params is None:
            latest = self._snapshot.recipe
            params = SamplingParams() if latest is None else latest.params
        if params.n != 1:
            raise InvalidRequestError("a context writes one reply at a time; fork() it for more", "n")
        encoded = self._encode(prompt, params)
        return encoded, self._lease.runtime.preparer.recipe(encoded, params).seeded()

    def _latest_recipe(self, params: SamplingParams | None) -> Recipe | None:
        """That of the latest reply, unless there is none or `params` ask for another."""
        recipe = self._snapshot.recipe
        if recipe is None or params not in (None, recipe.params):
            return None
        return recipe

    def _new_sampler(self, params: SamplingParams | None) -> ContextSampler:
        """Carry the latest reply on, or else begin another."""
        snapshot = self._snapshot
        recipe, draws = self._latest_recipe(params), snapshot.draws
        if recipe is None or (draws and draws[-1].token in end_tokens(self._lease.runtime.model, recipe)):
            _, recipe = self._new_reply(None, params)
            draws = []
        rules = self._request(snapshot.tokens, recipe)._rules
        sampler = ContextSampler(rules, recipe, draws)
        snapshot.recipe = recipe
        snapshot.mus = [draw.mu for draw in draws]
        return sampler

    def _extend_reply(self, draw: Draw) -> None:
        """Append the token that `sample` chose."""
        assert self._sampler is not None
        self._snapshot.add(draw)
        self._drawn = None
        if draw.token in self._sampler.end_tokens:
            self._sampler = None
        else:
            self._sampler.advance(draw)

    def _delivery(
        self, tokens: list[int], inputs: RequestInputs | None, recipe: Recipe, earlier: Sequence[Draw] = ()
    ) -> Delivery:
        request = self._request(tokens, recipe, inputs)
        return self._lease.runtime.delivery(request, recipe, context=self._cache.id, earlier=earlier)

    def _resumed(self, params: SamplingParams | None) -> Delivery | None:
        """The rest of the latest reply, if it was cut short."""
        recipe = self._latest_recipe(params)
        if recipe is None:
            return None
        delivery = self._delivery(self._snapshot.tokens, self._snapshot.inputs, recipe, self._snapshot.draws)
        return delivery if delivery.replay() else None

    def _start(self, delivery: Delivery) -> Stream:
        (choice,) = delivery.choices
        tokens = list(delivery.request.prompt_token_ids)
        mus = [draw.mu for draw in choice.draws]  # of the tokens that were replayed
        snapshot = Snapshot(tokens, self._snapshot.cache_salt, choice.recipe, mus, delivery.request._inputs)
        self._cache.truncate(snapshot.common_length(self._snapshot))
        self._lease.submit(delivery)
        self._become(snapshot)

        def on_chunk(chunk: Chunk) -> None:
            if chunk.token_ids:
                snapshot.add(choice.draws[len(snapshot.mus)])

        def on_close() -> None:
            self._lease.forget(delivery)
            self._cache.truncate(len(snapshot.tokens))  # The engine may have run ahead of the reader.
            self._busy.release()

        stream = Stream(delivery, on_close, on_chunk)
        self._stream = weakref.ref(stream)
        return stream
