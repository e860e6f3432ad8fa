"""Keep control tokens that a stranger typed from acting as control tokens.

A mark is put inside each one before the template is rendered. The tokenizer looks for added tokens
first, so it misses these; a normalizer then deletes the marks, and the rest is tokenised as plain text.
"""

import json
import re
from collections.abc import Collection, Mapping
from functools import cached_property
from itertools import groupby
from typing import Any

from tokenizers import Tokenizer

from runner.errors import InvalidRequestError
from runner.text.records import Record
from runner.text.vocabulary import Vocabulary

MARK = "\ufdd0"  # a noncharacter, which Unicode reserves for a program's own use


class ControlTokens:
    """The special tokens, and the other added tokens that the chat template writes."""

    def __init__(self, vocabulary: Vocabulary, template: str) -> None:
        self._backend = vocabulary.backend
        self._tokens = {
            token: text
            for token, text in vocabulary.added.items()
            if token in vocabulary.special or (text in template and not text.isspace())
        }
        self._any = _finder(self._tokens.values())
        self._special = _finder([vocabulary.added[token] for token in vocabulary.special])

    def defuse(self, value: Any) -> Any:
        """Mark the control tokens in every string of a JSON value."""
        return _mark(value, self._any)

    def defuse_message(self, message: Record) -> Record:
        defused: Record = self.defuse(message)
        if message["role"] == "assistant":  # templates look for the model's own tags, such as </think>
            defused["content"] = _mark(message["content"], self._special)
        return defused

    def encode(self, text: str, *, add_special_tokens: bool) -> list[int]:
        """Tokenise a rendered conversation that holds marks."""
        (encoding,) = self._unmarking_backend.encode_batch([text], add_special_tokens=add_special_tokens)
        for token, (start, end) in zip(encoding.ids, encoding.offsets, strict=True):
            # Some vocabularies can spell a control token from plain pieces as well.
            if token in self._tokens and MARK in text[start:end].strip(MARK):
                reason = f"messages hold the control token {self._tokens[token]}, which this model"
                raise InvalidRequestError(f"{reason} cannot read as text; remove it", "messages")
        return list(encoding.ids)

    @cached_property
    def _unmarking_backend(self) -> Any:
        spec = json.loads(self._backend.to_str())
        unmark = {"type": "Replace", "pattern": {"String": MARK}, "content": ""}
        own = [spec["normalizer"]] if spec["normalizer"] else []
        spec["normalizer"] = {"type": "Sequence", "normalizers": [unmark, *own]}
        for token in spec["added_tokens"]:
            if token["id"] in self._tokens:
                token["normalized"] = False  # or it would be looked for after the marks are gone
        return Tokenizer.from_str(json.dumps(spec))


def _mark(value: Any, finder: re.Pattern[str]) -> Any:
    if isinstance(value, str):
        return finder.sub(rf"\g<0>{MARK}", value)
    if isinstance(value, Mapping):
        return {_mark(key, finder): _mark(item, finder) for key, item in value.items()}
    if isinstance(value, list | tuple):
        return [_mark(item, finder) for item in value]
    return value


def _finder(tokens: Collection[str]) -> re.Pattern[str]:
    """Matches the first character of any of the tokens, so that overlapping ones are all found."""
    branches = [f"{first}(?={rest})" for first, rest in _branches(sorted(filter(None, tokens)))]
    return re.compile("|".join(branches) or "(?!)")


def _branches(words: list[str]) -> list[tuple[str, str]]:
    """Sorted words as a trie of patterns: some vocabularies have thousands, too many to try in turn."""
    branches = []
    for first, group in groupby(words, key=lambda word: word[0]):
        rests = [word[1:] for word in group]
        pattern = ""  # where a word ends here, nothing more need match
        if all(rests):
            pattern = "|".join(head + tail for head, tail in _branches(rests))
        branches.append((re.escape(first), f"(?:{pattern})"))
    return branches
