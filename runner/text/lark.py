"""Write grammars over markup, in llguidance's Lark dialect."""

import json
import re
from collections.abc import Mapping
from typing import Any

from runner.errors import InvalidRequestError
from runner.sampling.grammar import GrammarSource
from runner.text.markup import ID, INDEX, KEY, NAME, TAG

TEXT = "/(?s:.*)/"
_SLOTS = {ID: "/[a-zA-Z0-9]{9,12}/", INDEX: "/[0-9]{1,3}/"}  # Mistral's ids have nine characters, Solar's ten
_JSON_LEXEME = re.compile(r'"[^"]*"|[,:] ?|[^",:]')


class Lark:
    """Rules, and the parts that they refer to: schemas and callers' constraints, each compiled by itself.

    `tokens` are the pieces of markup that are one special token, which llguidance never matches as text.
    """

    def __init__(self, tokens: Mapping[str, int], max_bytes: int) -> None:
        self._max_bytes = max_bytes
        self._written = 0
        self._symbols = {text: f"<[{token}]>" for text, token in tokens.items()} | _SLOTS
        longest_first = sorted(self._symbols, key=len, reverse=True)
        self._splitter = re.compile(f"({'|'.join(map(re.escape, longest_first))})")
        self._names: dict[tuple[str, str], str] = {}  # of rules and terminals, by their options and body
        self._parts: list[dict[str, Any]] = []
        self._roots: list[Any] = []

    def rule(self, *alternatives: str, options: str = "") -> str:
        """The name of a rule for any of the alternatives."""
        body = " | ".join(alternative.strip() or '""' for alternative in alternatives)
        self._count(body)
        return self._names.setdefault((options, body), f"r{len(self._names)}")

    def terminal(self, body: str) -> str:
        """The name of a regular expression, which is matched as one lexeme."""
        options = " "  # none; the space keeps it apart from a rule with the same body
        return self._names.setdefault((options, body), f"T{len(self._names)}")

    def literal(self, markup: str, *, name: str = "", key: str = "") -> str:
        """Exactly `markup`, with its slots filled."""
        lexemes = []
        for piece in filter(None, self._splitter.split(markup)):
            if piece in self._symbols:
                lexemes.append(self._symbols[piece])
            else:
                lexemes.append(quoted(piece.replace(NAME, name).replace(KEY, key)))
        return " ".join(lexemes)

    def like_json(self, markup: str, *, name: str = "") -> str:
        """`literal`, in the lexemes that a schema has: the lexer is greedy, and must not rule one out."""
        return " ".join(self.literal(piece, name=name) for piece in _JSON_LEXEME.findall(markup))

    def until(self, markup: str, *, text: str = TEXT, opener: str = "") -> str:
        """`opener`, then `text`, then `markup`, which is enforced from its trigger on."""
        if opener in self._symbols:
            return f"{self.literal(opener)} {self.until(markup, text=text)}"
        if opener:  # one lexeme with the text, or the greedy lexer could not leave it for another
            text = f"{quoted(opener)} ({text})"
        trigger, rest = self.trigger(markup)
        if trigger in self._symbols:
            return f"{self.terminal(text)} {self.literal(trigger + rest)}"
        lazy = self.rule(self.terminal(f"({text}) {self.literal(trigger)}"), options="[lazy]")
        return f"{lazy} {self.literal(rest)}"

    def trigger(self, markup: str) -> tuple[str, str]:
        """The part of `markup` that shows that it has begun, and the rest.

        That is the token or tag that it begins with, after any whitespace; or else all up to its first token.
        """
        inner = markup.lstrip()
        first = self._splitter.match(inner) or TAG.match(inner)
        if first:
            return first[0], inner.removeprefix(first[0])
        trigger = self._splitter.split(markup)[0]
        return trigger, markup.removeprefix(trigger)

    def part(self, kind: str, value: Any, field: str, *, root: Any = None, fallback: Any = None) -> str:
        """A constraint, whose references point into `root`. With a `fallback`, it may be enforced in part."""
        if kind == "lark":
            self._count(value)
        part = {"kind": kind, "value": value, "field": field}
        if fallback is not None:
            part["fallback"] = fallback
        if root is not None and root is not value:
            if not self._roots or self._roots[-1] is not root:
                self._roots.append(root)
            part["root"] = len(self._roots) - 1
        self._parts.append(part)
        return f"@part{len(self._parts) - 1}"

    def text(self, start: str) -> str:
        rules = (f"{name}{options}: {body}" for (options, body), name in self._names.items())
        return "\n".join([f"start: {start}", *rules])

    def another(self) -> "Lark":
        """An empty grammar over the same tokens, to become a part of this one."""
        lark = Lark({}, self._max_bytes)
        lark._symbols, lark._splitter = self._symbols, self._splitter
        return lark

    def source(self, start: str, field: str) -> GrammarSource:
        whole = {"lark": self.text(start), "parts": self._parts, "roots": self._roots}
        try:
            text = json.dumps(whole, ensure_ascii=False, allow_nan=False, separators=(",", ":"))
        except (TypeError, ValueError) as error:
            raise InvalidRequestError(f"{field}: a schema must be a JSON object ({error})", field) from None
        return GrammarSource("composite", text, field)

    def _count(self, text: str) -> None:
        """References can make a small schema's rules enormous. Equal rules are shared, so be lenient."""
        self._written += len(text)
        if self._written > 4 * self._max_bytes:
            limit = f"the limit of {self._max_bytes:,} bytes; shorten them or raise MAX_GRAMMAR_BYTES"
            raise InvalidRequestError(f"tools need a grammar that exceeds {limit}", "tools")


def quoted(text: str) -> str:
    return json.dumps(text, ensure_ascii=False).replace("\x7f", r"\u007f")


def text_without(*pieces: str) -> str:
    """A regular expression for any text that holds none of `pieces`."""
    return f"{TEXT} & ~({TEXT} ({' | '.join(map(quoted, pieces))}) {TEXT})"
