"""Turn a reply's tokens into text, one token at a time."""

from collections.abc import Sequence
from typing import Any

from tokenizers.decoders import DecodeStream

from runner.text.vocabulary import vocabulary_of

_LONGEST_RUN = 64  # tokens of bytes that make no character; the stream decodes them all again for each one


class Decoder:
    """Gives out whole characters, and no special token but those in `markup`.

    `context` is the prompt when the reply continues its text; the first piece then keeps its leading space.
    """

    def __init__(self, tokenizer: Any, *, context: Sequence[int], markup: str) -> None:
        self._vocabulary = vocabulary_of(tokenizer)
        self._markup = markup
        self._pending: list[int] = []  # tokens that have not yet made a whole character
        self._restart(inside=any(token not in self._vocabulary.special for token in context))

    def push(self, token: int) -> str:
        if token in self._vocabulary.special and self._vocabulary.added[token] not in self._markup:
            return ""
        self._pending.append(token)
        try:
            piece = self._stream.step(self._vocabulary.backend, token)
        except Exception:  # tokenizers raises nothing narrower
            # With byte fallback, one bad byte spoils its whole run, even characters already sent.
            piece = self._give_up_pending()
        if not piece and len(self._pending) >= _LONGEST_RUN:
            piece = self._give_up_pending()
        if piece:
            self._pending.clear()
        return piece or ""

    def flush(self) -> str:
        """End the reply. An unfinished character becomes U+FFFD."""
        pending, self._pending = self._pending, []
        return self._vocabulary.decode_inside(pending) if pending else ""

    def _give_up_pending(self) -> str:
        """Decode the pending tokens as they are, and go on with a new stream."""
        self._restart(inside=True)
        return self._vocabulary.decode_inside(self._pending)

    def _restart(self, *, inside: bool) -> None:
        """A stream that starts `inside` a text keeps its first token's leading space."""
        self._stream = DecodeStream(skip_special_tokens=False)
        if inside:
            self._stream.step(self._vocabulary.backend, self._vocabulary.anchor)
