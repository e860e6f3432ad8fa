"""Turn any kind of prompt into token ids, and say how its reply is to be read."""

import logging
from collections.abc import Collection, Mapping, Sequence
from dataclasses import dataclass, field, replace
from numbers import Integral
from typing import Any

from runner.engine.inputs import RequestInputs
from runner.errors import InvalidRequestError
from runner.images.reader import ANYONE, ImageReader, InputImage, Requester
from runner.options import LoadOptions
from runner.params import Chat, Infill, Prompt, SamplingParams
from runner.sampling.grammar import GrammarSource
from runner.text.prompt.chat import ChatWriter
from runner.text.prompt.control_tokens import MARK
from runner.text.prompt.infill import InfillWriter
from runner.text.prompt.placeholders import ImageFormat, expand_placeholders, place_embeddings
from runner.text.prompt.template import ChatTemplate
from runner.text.reply.format import ReplyFormat
from runner.text.vocabulary import vocabulary_of

logger = logging.getLogger(__name__)

_SLICE_CHARS = 32_768  # a longer text is counted a slice at a time before it is tokenised whole
_TOKENS_PER_CUT = 32  # more than cutting a word or a control token in two can add


@dataclass(frozen=True)
class EncodedPrompt:
    token_ids: list[int]
    is_chat: bool = False
    continues: bool = True  # the reply continues the prompt's own text, rather than opening a turn
    reply_format: ReplyFormat = field(default_factory=ReplyFormat)
    grammar: GrammarSource | None = None  # of a chat's whole reply
    grammar_is_optional: bool = False  # the request is served without it, if it cannot be compiled
    stop_token_ids: tuple[int, ...] = ()  # besides those of the request and the model
    images: tuple[InputImage, ...] = ()  # of the messages, in order
    inputs: RequestInputs | None = None  # where their features go among the ids


class PromptEncoder:
    """Encodes prompts for one model. Thread-safe; `encode` blocks."""

    def __init__(
        self,
        tokenizer: Any,
        *,
        vocab_size: int,
        max_model_len: int,
        eos_token_ids: Collection[int] = (),
        chat_template: str | None = None,
        max_grammar_bytes: int = LoadOptions.max_grammar_bytes,
        images: ImageReader | None = None,  # None for a model that reads only text
        image_format: ImageFormat | None = None,  # None leaves each image one placeholder
    ) -> None:
        self._vocabulary = vocabulary_of(tokenizer)
        self._vocab_size = vocab_size
        self._max_model_len = max_model_len
        self.template = ChatTemplate(tokenizer, eos_token_ids, chat_template)
        if images is not None and not self.template.image_placeholder:
            logger.warning("The chat template has no place for an image, so the model reads only text")
            images = None
        self.takes_images = images is not None
        self._image_format = image_format
        self._writer = ChatWriter(self.template, self._vocabulary, max_grammar_bytes, images)
        self._infills = InfillWriter(self._vocabulary)
        # A tokenizer.json may ask for either, and a prompt must never be cut or padded silently.
        self._vocabulary.backend.no_truncation()
        self._vocabulary.backend.no_padding()

    def encode(
        self,
        prompt: Prompt,
        params: SamplingParams | None = None,
        *,
        add_special_tokens: bool = True,
        requester: Requester = ANYONE,
    ) -> EncodedPrompt:
        """`add_special_tokens` applies to raw text; a chat template writes its own."""
        params = params or SamplingParams()
        keep = self._tokens_to_keep(params)
        if isinstance(prompt, Chat):
            return self._encode_chat(prompt, params, keep, requester)
        if isinstance(prompt, Infill):
            encoded = self._encode_text(self._infills.write(prompt), add_special_tokens, keep)
            return replace(encoded, stop_token_ids=self._infills.stop_token_ids)
        if isinstance(prompt, str):
            return self._encode_text(prompt, add_special_tokens, keep)
        items: Any = prompt
        if isinstance(items, bytes) or not isinstance(items, Sequence):
            raise InvalidRequestError("prompt must be text, token ids or a list of messages", "prompt")
        if items and isinstance(items[0], Mapping):
            return self._encode_chat(Chat(items), params, keep, requester)
        return EncodedPrompt(self._checked(items, "prompt", keep))

    def _tokens_to_keep(self, params: SamplingParams) -> int | None:
        """How many of the prompt's last tokens remain; None if it may not be truncated."""
        if params.truncate_prompt_tokens == -1:
            return max(1, self._max_model_len - (params.max_tokens or 1))
        return params.truncate_prompt_tokens

    def _encode_text(self, text: str, add_special_tokens: bool, keep: int | None) -> EncodedPrompt:
        text = self._bounded(text, "prompt", keep)
        ids = self._ids(text, add_special_tokens) if text else []
        return EncodedPrompt(self._checked(ids, "prompt", keep))

    def _encode_chat(
        self, chat: Chat, params: SamplingParams, keep: int | None, requester: Requester
    ) -> EncodedPrompt:
        try:
            written = self._writer.write(chat, params, requester)
        except RecursionError:
            raise InvalidRequestError("messages or tools are nested too deeply", "messages") from None
        form, inputs = self._image_format, None
        if written.images and form is not None:
            layouts = [form.layout(image.size) for image in written.images]
            ids = self._chat_ids(expand_placeholders(written.text, layouts, form), keep)
            ids, runs = place_embeddings(ids, written.images, layouts, form, is_truncated=keep is not None)
            inputs = RequestInputs(runs) if runs else None
        else:
            ids = self._chat_ids(written.text, keep)
        return EncodedPrompt(
            ids,
            is_chat=True,
            continues=bool(chat.continue_final_message),
            reply_format=written.reply_format,
            grammar=written.grammar,
            grammar_is_optional=written.grammar_is_optional,
            images=written.images,
            inputs=inputs,
        )

    def _chat_ids(self, text: str, keep: int | None) -> list[int]:
        text = self._bounded(text, "messages", keep)
        add_special_tokens = self.template.is_plain  # it writes no BOS, so the tokenizer must
        if MARK in text:
            ids = self._writer.controls.encode(text, add_special_tokens=add_special_tokens)
        else:
            ids = self._ids(text, add_special_tokens)
        return self._checked(ids, "messages", keep)

    def _bounded(self, text: str, field: str, keep: int | None) -> str:
        """The text, made safe to tokenise whole: one far past the context is refused, or loses its start."""
        try:
            text.encode()
        except UnicodeEncodeError:
            message = f"{field} holds a lone surrogate, which is not valid Unicode"
            raise InvalidRequestError(message, field) from None
        if len(text) <= _SLICE_CHARS:
            return text
        count = 0  # a lower bound on the tokens from `end` on
        for end in range(len(text), 0, -_SLICE_CHARS):
            if count > self._max_model_len:
                if keep is None:
                    raise self._too_long(f"over {count:,}", field)
                return text[end:]
            piece = text[max(0, end - _SLICE_CHARS) : end]
            if field == "messages":
                piece = piece.replace(MARK, "")
            count += len(self._ids(piece, add_special_tokens=False)) - _TOKENS_PER_CUT
        return text

    def _ids(self, text: str, add_special_tokens: bool) -> list[int]:
        # The batch form releases the GIL.
        (encoding,) = self._vocabulary.backend.encode_batch_fast(
            [text], add_special_tokens=add_special_tokens
        )
        return list(encoding.ids)

    def _checked(self, ids: Sequence[Any], field: str, keep: int | None) -> list[int]:
        if keep:
            ids = ids[-keep:]
        if not ids:
            raise InvalidRequestError(f"{field} is empty; give at least one token", field)
        if len(ids) > self._max_model_len:
            raise self._too_long(f"{len(ids):,}", field)
        for token in ids:
            is_whole = type(token) is int or (isinstance(token, Integral) and not isinstance(token, bool))
            if not is_whole or not 0 <= int(token) < self._vocab_size:
                limit = f"a token id from 0 to {self._vocab_size - 1:,}"
                raise InvalidRequestError(f"{field} holds {token!r:.40}, which is not {limit}", field)
        return [int(token) for token in ids]

    def _too_long(self, count: str, field: str) -> InvalidRequestError:
        # Agents look for these words, Anthropic's and OpenAI's, and then compact their history.
        limit = f"this model's maximum context length is {self._max_model_len:,} tokens"
        message = f"prompt is too long ({count} tokens): {limit}; shorten it or raise MAX_MODEL_LEN"
        return InvalidRequestError(message, field, code="context_length_exceeded")
