"""Turns the inputs of an embedding model or a reranker into token ids, as sentence-transformers does."""

import logging
from collections.abc import Iterator, Mapping, Sequence
from numbers import Integral
from typing import Any

from runner.params import PoolingParams
from runner.text.inputs.settings import TextSettings
from runner.text.inputs.special_tokens import SpecialTokens, TokenizedInput
from runner.text.inputs.template import InputTemplate
from runner.text.inputs.truncation import LengthLimit
from runner.text.prompt.checks import invalid

logger = logging.getLogger(__name__)

_FIRST_CHARS = 32_768  # Of a longer text, only as much is tokenised as can matter.
_TOKENS_PER_CUT = 32  # more than cutting a word in two can change
_TEXTS_AT_ONCE = 128  # The tokenizer's record of a text takes a hundred times the text's memory.


class InputEncoder:
    """For one model, whose inputs are single texts or else `pairs`. Thread-safe; its methods block."""

    def __init__(
        self, tokenizer: Any, settings: TextSettings, *, pairs: bool, vocab_size: int, template: str | None
    ) -> None:
        """`template` is the operator's, in place of the model's own."""
        self._tokenizer = tokenizer
        self._backend = tokenizer.backend_tokenizer
        self._settings = settings
        self._vocab_size = vocab_size
        roles = ("query", "document") if pairs else ("user",)
        self._special_tokens = SpecialTokens(tokenizer, len(roles))
        self._template = _usable_template(tokenizer, settings, roles, template)

    def texts(self, inputs: Sequence[Any], params: PoolingParams) -> list[TokenizedInput]:
        """Each input is a text, or token ids that the model gets as they are."""
        limit = self._limit(params)
        places = [f"input[{index}]" for index in range(len(inputs))]
        if not isinstance(inputs[0], str):
            return [self._given_ids(ids, limit, where) for ids, where in zip(inputs, places, strict=True)]
        prompt = self._prompt(params, limit)
        texts = {
            where: self._readable(text, limit, where) for text, where in zip(inputs, places, strict=True)
        }
        if self._template:
            return self._through_template(self._template, prompt, [], texts, limit)
        prompted = {where: prompt + text for where, text in texts.items()}
        return self._with_special_tokens([], prompted, limit)

    def pairs(self, query: str, documents: Sequence[str], params: PoolingParams) -> list[TokenizedInput]:
        limit = self._limit(params)
        prompt = self._prompt(params, limit)
        query = self._shortened(self._readable(query, limit, "query"), params.max_tokens_per_query)
        texts = {}
        for index, document in enumerate(documents):
            where = f"documents[{index}]"
            texts[where] = self._shortened(self._readable(document, limit, where), params.max_tokens_per_doc)
        if self._template:
            return self._through_template(self._template, prompt, [query], texts, limit)
        return self._with_special_tokens([prompt + query], texts, limit)

    def prompt_length(self, params: PoolingParams) -> int:
        """The tokens that the prompt takes at the start of each text, with any special token before it."""
        prompt = self._prompt(params, self._limit(params))
        if not prompt or self._template:
            return 0
        token_ids = self._special_tokens.around(list(self._tokenise([prompt]))).token_ids
        if token_ids and token_ids[-1] in self._tokenizer.all_special_ids:
            return len(token_ids) - 1
        return len(token_ids)

    def _with_special_tokens(
        self, query: list[str], texts: Mapping[str, str], limit: LengthLimit
    ) -> list[TokenizedInput]:
        """`query` holds one text for a reranker, and else none. `texts` are keyed by their places."""
        query_ids = list(self._tokenise(query))
        encoded = []
        for where, token_ids in zip(texts, self._tokenise(list(texts.values())), strict=True):
            fitted = limit.fit([*query_ids, token_ids], where, reserved=self._special_tokens.count)
            encoded.append(self._special_tokens.around(fitted))
            self._check_ids(encoded[-1].token_ids, where)
        return encoded

    def _through_template(
        self,
        template: InputTemplate,
        prompt: str,
        query: list[str],
        texts: Mapping[str, str],
        limit: LengthLimit,
    ) -> list[TokenizedInput]:
        ending = 0 if limit.from_left else template.ending_length(prompt)
        encoded = []
        for where, text in texts.items():
            token_ids = template.encode([*query, text], prompt)
            self._check_ids(token_ids, where)
            end = len(token_ids) - ending
            (start,) = limit.fit([token_ids[:end]], where, reserved=ending)
            encoded.append(TokenizedInput(start + token_ids[end:]))
        return encoded

    def _given_ids(self, token_ids: Any, limit: LengthLimit, where: str) -> TokenizedInput:
        is_list = isinstance(token_ids, Sequence) and not isinstance(token_ids, str | bytes)
        if not is_list or not all(map(_is_whole_number, set(map(type, token_ids)))):
            raise invalid(where, "must be a list of token ids; give only texts, or only such lists")
        self._check_ids(token_ids, where)
        (fitted,) = limit.fit([list(map(int, token_ids))], where)
        return TokenizedInput(fitted)

    def _check_ids(self, token_ids: Sequence[int], where: str) -> None:
        if not token_ids:
            raise invalid(where, "is empty; give at least one token")
        for token in (min(token_ids), max(token_ids)):
            if not 0 <= token < self._vocab_size:
                ids = f"this model's ids go from 0 to {self._vocab_size - 1}"
                raise invalid(
                    where, f"holds token {token!s:.40}, but {ids}; send text, not another model's ids"
                )

    def _prompt(self, params: PoolingParams, limit: LengthLimit) -> str:
        return self._readable(self._settings.prompt_for(params), limit, "instruction")

    def _limit(self, params: PoolingParams) -> LengthLimit:
        side = params.truncation_side or self._tokenizer.truncation_side
        return LengthLimit(self._settings.max_length, params.truncate_prompt_tokens, from_left=side == "left")

    def _readable(self, text: object, limit: LengthLimit, where: str) -> str:
        """The text, made safe to tokenise: one that is far past the limit loses most of what lies beyond."""
        if not isinstance(text, str):
            raise invalid(where, "must be text")
        try:
            text.encode()
        except UnicodeEncodeError:
            raise invalid(where, "holds a lone surrogate, which is not valid Unicode") from None
        if self._settings.lower_case:
            text = text.lower()
        chars = _FIRST_CHARS
        while chars < len(text):
            part = text[-chars:] if limit.from_left else text[:chars]
            if len(next(self._tokenise([part]))) > limit.tokens + _TOKENS_PER_CUT:
                return part
            chars *= 4
        return text

    def _shortened(self, text: str, max_tokens: int | None) -> str:
        if max_tokens is None:
            return text
        (encoding,) = self._backend.encode_batch([text], add_special_tokens=False)
        if len(encoding) <= max_tokens:
            return text
        _, end = encoding.token_to_chars(max_tokens - 1)
        return text[:end]

    def _tokenise(self, texts: list[str]) -> Iterator[list[int]]:
        for first in range(0, len(texts), _TEXTS_AT_ONCE):
            batch = texts[first : first + _TEXTS_AT_ONCE]
            for encoding in self._backend.encode_batch_fast(batch, add_special_tokens=False):  # frees the GIL
                yield encoding.ids


def _is_whole_number(kind: type) -> bool:
    return kind is not bool and issubclass(kind, Integral)


def _usable_template(
    tokenizer: Any, settings: TextSettings, roles: Sequence[str], operators: str | None
) -> InputTemplate | None:
    """An operator's template is for chats, unless the model reranks or its files ask for a template."""
    own = tokenizer.get_chat_template() if tokenizer.chat_template and settings.uses_template else None
    is_wanted = own is not None or len(roles) > 1
    source = operators or own
    if not (is_wanted and source):
        return None
    template = InputTemplate(tokenizer, source, roles, settings.template_options)
    if template.shows_every_text():
        return template
    logger.info("The chat template does not write a %s, so inputs go without it", " and a ".join(roles))
    return None
