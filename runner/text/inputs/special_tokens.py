"""Puts a tokenizer's special tokens around one text or a pair, such as [CLS] query [SEP] document [SEP]."""

from collections.abc import Sequence
from itertools import groupby
from typing import Any, NamedTuple


class TokenizedInput(NamedTuple):
    token_ids: list[int]
    token_types: tuple[int, ...] = ()  # BERT's segment ids; none if all are 0


class _Piece(NamedTuple):
    text: int | None  # which of the texts stands here; None for special tokens
    token_ids: list[int]
    token_type: int


class SpecialTokens:
    """Learns where they go from a sample, so that texts can be truncated first and lose none of them."""

    def __init__(self, tokenizer: Any, texts: int) -> None:
        sample = tokenizer.backend_tokenizer.encode(*["a"] * texts)
        has_types = "token_type_ids" in tokenizer.model_input_names
        types = sample.type_ids if has_types else [0] * len(sample.ids)
        places = list(zip(sample.sequence_ids, types, strict=True))
        self._pieces = []
        for (text, token_type), positions in groupby(range(len(places)), key=places.__getitem__):
            self._pieces.append(_Piece(text, [sample.ids[position] for position in positions], token_type))
        self.count: int = sample.sequence_ids.count(None)

    def around(self, texts: Sequence[list[int]]) -> TokenizedInput:
        token_ids: list[int] = []
        token_types: list[int] = []
        for piece in self._pieces:
            tokens = piece.token_ids if piece.text is None else texts[piece.text]
            token_ids += tokens
            token_types += [piece.token_type] * len(tokens)
        return TokenizedInput(token_ids, tuple(token_types) if any(token_types) else ())
