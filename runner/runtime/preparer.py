"""Checks, tokenises and compiles a request, on the caller's thread."""

import threading
from collections.abc import Iterable, Sequence
from dataclasses import replace

from runner.engine.cache.hashes import hash_blocks
from runner.engine.inputs import LoadedAdapter, RequestInputs, with_adapter
from runner.engine.sequence import Sequence as EngineSequence
from runner.errors import InvalidRequestError
from runner.images.reader import ImageReader, Requester
from runner.model.interface import ServedModel
from runner.model.resources import cpu_limit
from runner.model.tasks import require_task
from runner.options import LoadOptions
from runner.params import Prompt, SamplingParams
from runner.request import Recipe, Request, salt_bytes
from runner.runtime.rules import token_rules
from runner.sampling.compiler import GrammarCompiler
from runner.sampling.grammar import GrammarSource, grammar_source, is_constrained
from runner.text.prompt.encoder import EncodedPrompt, PromptEncoder


class Preparer:
    """Everything that can be wrong with a request is found here, before it takes any of the engine's time."""

    def __init__(self, model: ServedModel, options: LoadOptions, chat_template: str | None) -> None:
        info = model.info
        self._model = model
        self._token_limit = model.token_limit
        self._max_length = info.max_model_len
        self.encoder = PromptEncoder(
            model.tokenizer,
            vocab_size=info.vocab_size,
            max_model_len=info.max_model_len,
            eos_token_ids=model.eos_token_ids,
            chat_template=chat_template,
            max_grammar_bytes=options.max_grammar_bytes,
            images=ImageReader(options, _image_threads()) if model.tower else None,
            image_format=model.tower.family if model.tower else None,
        )
        self._grammars = GrammarCompiler(
            model.tokenizer,
            vocab_size=info.vocab_size,
            eos_token_ids=model.eos_token_ids,
            max_bytes=options.max_grammar_bytes,
            max_seconds=options.max_grammar_seconds,
        )

    def prepare(
        self,
        prompt: Prompt,
        params: SamplingParams,
        *,
        cache_prompt: bool = True,
        cache_salt: str | None = None,
        cancelled: threading.Event | None = None,
        adapter: LoadedAdapter | None = None,
    ) -> Request:
        require_task(self._model.info, "generate")
        encoded = self.encoder.encode(prompt, params, requester=Requester(cache_salt, cancelled))
        recipe = self.recipe(encoded, params, cancelled)
        inputs = with_adapter(encoded.inputs, adapter)
        request = self.request(encoded.token_ids, recipe, cache_salt=cache_salt, inputs=inputs)
        if not (cache_prompt and self._model.info.paged):
            return replace(request, cache_prompt=cache_prompt)
        sequence = EngineSequence(encoded.token_ids, salt_bytes(cache_salt), request_inputs=inputs)
        size = self._model.info.block_size
        hash_blocks(sequence, len(sequence.tokens), size)
        return replace(request, _block_hashes={size: sequence.block_hashes})

    def extend(
        self,
        tokens: list[int],
        prompt: Prompt | None,
        params: SamplingParams | None = None,
        cache_salt: str | None = None,
    ) -> EncodedPrompt:
        """`tokens` followed by text or ids. Messages are a whole conversation, and stand alone."""
        is_empty = isinstance(prompt, Sequence) and not prompt
        if prompt is None or (tokens and is_empty):
            if not tokens:
                raise InvalidRequestError("the context is empty; give it text or token ids first", "prompt")
            return EncodedPrompt(list(tokens))
        added = self.encoder.encode(
            prompt, params, add_special_tokens=not tokens, requester=Requester(cache_salt)
        )
        if added.is_chat:
            return added
        length = len(tokens) + len(added.token_ids)
        if length > self._max_length:
            message = f"{length:,} tokens exceed the context of {self._max_length:,}; truncate it first"
            raise InvalidRequestError(message, "prompt", code="context_length_exceeded")
        return replace(added, token_ids=tokens + added.token_ids)

    def recipe(
        self, prompt: EncodedPrompt, params: SamplingParams, cancelled: threading.Event | None = None
    ) -> Recipe:
        for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
            self.check_token_ids(getattr(params, name) or (), name)
        if prompt.stop_token_ids:
            params = replace(params, stop_token_ids=(*params.stop_token_ids, *prompt.stop_token_ids))
        return Recipe(
            params=params,
            start=len(prompt.token_ids),
            continues=prompt.continues or is_constrained(params),  # to a grammar, a leading space is text
            reply_format=prompt.reply_format,
            grammar_source=self._checked_grammar(prompt, params, cancelled),
        )

    def request(
        self,
        tokens: list[int],
        recipe: Recipe,
        *,
        cache_salt: str | None = None,
        inputs: RequestInputs | None = None,
    ) -> Request:
        source = recipe.grammar_source
        grammar = None if source is None else self._grammars.compile(source)
        return Request(
            prompt_token_ids=tuple(tokens),
            cache_salt=cache_salt,
            _recipe=recipe,
            _inputs=inputs,
            _rules=token_rules(self._model, recipe, tokens[: recipe.start], grammar),
        )

    def check_token_ids(self, ids: Iterable[int], name: str) -> None:
        for token in ids:
            if not 0 <= token < self._token_limit:
                message = f"{name} holds token {token}; this model's ids go from 0 to {self._token_limit - 1}"
                raise InvalidRequestError(message, name)

    def _checked_grammar(
        self, prompt: EncodedPrompt, params: SamplingParams, cancelled: threading.Event | None
    ) -> GrammarSource | None:
        """The reply's grammar. It is compiled now, and `request` finds it in the compiler's cache."""
        source = prompt.grammar or grammar_source(params)
        if source is None:
            return None
        try:
            self._grammars.compile(source, cancelled)
        except InvalidRequestError:
            if prompt.grammar_is_optional:
                return None
            raise
        return source


def _image_threads() -> int:
    """A quarter of the cores, and at most four: each may hold the largest image at its full size."""
    return min(4, max(1, cpu_limit() // 4))
