"""What a tokenizer's ids stand for."""

import json
import re
from dataclasses import dataclass
from functools import lru_cache
from typing import Any

_BYTE_TOKEN = re.compile(r"<0x([0-9A-Fa-f]{2})>")
# Byte-level vocabularies write a printable byte as itself, and the others as U+0100 onwards.
_PRINTABLE = [*range(0x21, 0x7F), *range(0xA1, 0xAD), *range(0xAE, 0x100)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
_BYTE_OF = {chr(byte): byte for byte in _PRINTABLE}
_BYTE_OF.update({chr(0x100 + rank): byte for rank, byte in enumerate(_UNPRINTABLE)})


@dataclass(frozen=True)
class Vocabulary:
    """Facts about a tokenizer that are too slow to look up for each request."""

    backend: Any  # a tokenizers.Tokenizer
    added: dict[int, str]
    special: frozenset[int]
    byte_level: bool
    anchor: list[int]  # a plain word to decode behind, since decoders strip a text's leading space

    def decode_inside(self, tokens: list[int]) -> str:
        """Decode tokens as they read in the middle of a text."""
        before = self.backend.decode(self.anchor, skip_special_tokens=False)
        whole = self.backend.decode(self.anchor + tokens, skip_special_tokens=False)
        return str(whole[len(before) :])


@lru_cache(maxsize=4)
def vocabulary_of(tokenizer: Any) -> Vocabulary:
    backend = tokenizer.backend_tokenizer
    added = backend.get_added_tokens_decoder()
    steps = []
    if backend.decoder:
        decoder = json.loads(backend.decoder.__getstate__())
        steps = decoder.get("decoders", [decoder])  # a sequence of them, or one alone
    return Vocabulary(
        backend=backend,
        added={token_id: token.content for token_id, token in added.items()},
        special=frozenset(token_id for token_id, token in added.items() if token.special),
        byte_level=any(step["type"] == "ByteLevel" for step in steps),
        anchor=backend.encode("a", add_special_tokens=False).ids,
    )


def token_bytes(tokenizer: Any, token_id: int) -> bytes:
    """The bytes that a token adds to a text; they may be only part of a character. Padding has none."""
    vocabulary = vocabulary_of(tokenizer)
    if token_id in vocabulary.added:
        return vocabulary.added[token_id].encode()
    piece = vocabulary.backend.id_to_token(token_id) or ""
    if vocabulary.byte_level and all(char in _BYTE_OF for char in piece):
        return bytes(_BYTE_OF[char] for char in piece)
    if byte := _BYTE_TOKEN.fullmatch(piece):
        return bytes.fromhex(byte[1])
    return vocabulary.decode_inside([token_id]).encode()
