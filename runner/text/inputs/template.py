"""Writes an input through a chat template, as decoders that rerank expect it."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner.errors import InvalidRequestError
from runner.text.prompt.control_tokens import MARK, ControlTokens
from runner.text.vocabulary import vocabulary_of

_SAMPLES = ("sample 1", "sample 2")  # They end in different tokens.


class InputTemplate:
    """Each of an input's texts is a message with one of `roles`, and the prompt is a system message."""

    def __init__(self, tokenizer: Any, source: str, roles: Sequence[str], options: Mapping[str, Any]) -> None:
        self._tokenizer = tokenizer
        self._source = source
        self._roles = roles
        self._options = options
        self._controls = ControlTokens(vocabulary_of(tokenizer), source)

    def shows_every_text(self) -> bool:
        """A template that was only inherited from a chat model drops the roles that it does not know."""
        samples = _SAMPLES[: len(self._roles)]
        try:
            written = self._render(samples, "")
        except InvalidRequestError:
            return False
        return all(sample in written for sample in samples)

    def encode(self, texts: Sequence[str], prompt: str) -> list[int]:
        """A control token in a document stays text, so that it cannot write the model's verdict."""
        written = self._render(self._controls.defuse(texts), self._controls.defuse(prompt))
        if MARK in written:
            return self._controls.encode(written, add_special_tokens=False)
        (encoding,) = self._tokenizer.backend_tokenizer.encode_batch_fast([written], add_special_tokens=False)
        return list(encoding.ids)

    def ending_length(self, prompt: str) -> int:
        """How many tokens follow the last text. The model answers after them, so truncation keeps them."""
        one, other = (self.encode([sample] * len(self._roles), prompt) for sample in _SAMPLES)
        from_the_end = enumerate(zip(reversed(one), reversed(other), strict=False))
        return next((length for length, (this, that) in from_the_end if this != that), 0)

    def _render(self, texts: Sequence[str], prompt: str) -> str:
        messages = [{"role": role, "content": text} for role, text in zip(self._roles, texts, strict=True)]
        options = dict(self._options)
        if prompt:  # Templates for sentence-transformers read the message, and those for vLLM the variable.
            messages.insert(0, {"role": "system", "content": prompt})
            options["instruction"] = prompt
        try:
            written: str = self._tokenizer.apply_chat_template(
                messages, chat_template=self._source, tokenize=False, **options
            )
        except Exception as error:  # A template is a program, and can raise anything.
            raise InvalidRequestError(
                f"the model's chat template refused the input: {error!s:.300}"
            ) from error
        return written
