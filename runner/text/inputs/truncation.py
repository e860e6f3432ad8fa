"""Holds an input to the model's length limit: by a clear error, or by cutting it where that was asked for."""

from collections.abc import Sequence
from dataclasses import dataclass

from runner.errors import InvalidRequestError


@dataclass(frozen=True)
class LengthLimit:
    """One request's limit. `where` is an input's path in the request, such as `input[3]`."""

    model_tokens: int
    truncate_to: int | None  # None forbids truncation, and -1 stands for `model_tokens`
    from_left: bool

    @property
    def tokens(self) -> int:
        if self.truncate_to is None or self.truncate_to == -1:
            return self.model_tokens
        return min(self.truncate_to, self.model_tokens)

    def fit(self, texts: Sequence[list[int]], where: str, *, reserved: int = 0) -> list[list[int]]:
        """One text or a pair, short enough to leave room for `reserved` special tokens."""
        lengths = [len(text) for text in texts]
        if sum(lengths) + reserved <= self.tokens:
            return list(texts)
        if self.truncate_to is None:
            raise self._too_long(sum(lengths) + reserved, where)
        room = self.tokens - reserved
        if room < len(texts):
            message = f"truncate_prompt_tokens must leave room for text beside {reserved} special tokens"
            raise InvalidRequestError(message, "truncate_prompt_tokens")
        kept = [room] if len(texts) == 1 else _longest_first(lengths[0], lengths[1], room)
        return [self.cut(text, length) for text, length in zip(texts, kept, strict=True)]

    def cut(self, tokens: list[int], length: int) -> list[int]:
        return tokens[-length:] if self.from_left else tokens[:length]

    def _too_long(self, length: int, where: str) -> InvalidRequestError:
        # "At least", since a very long text is not tokenised to its end.
        fault = f"{where} is too long (at least {length:,} tokens)"
        limit = f"this model's maximum context length is {self.model_tokens:,} tokens"
        message = f"{fault}: {limit}; shorten it, or set truncate_prompt_tokens to -1"
        return InvalidRequestError(message, where.partition("[")[0], code="context_length_exceeded")


def _longest_first(first: int, second: int, room: int) -> list[int]:
    """The lengths that a pair keeps, as in transformers: the shorter text is cut only to half of the room."""
    shorter = min(first, second, room // 2)
    longer = room - shorter
    return [longer, shorter] if first > second else [shorter, longer]
