"""The grammar rule for a string that is written as plain text, not as JSON."""

import json
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

from runner.text.lark import TEXT, Lark, quoted, text_without
from runner.text.tools.formats import Pairs


@dataclass(frozen=True, kw_only=True)
class Delimiters:
    closer: str  # the markup after the string, which is part of its rule
    stoppers: str = ""  # where there is no closer: the characters that end the string


def string_rule(
    lark: Lark,
    pairs: Pairs,
    schema: Mapping[str, Any],
    delimiters: Delimiters,
    *,
    may_be_null: bool,
    exact: bool,
) -> str:
    """Unless it must be `exact`, a pattern that cannot be enforced is left out."""
    null = ["null"] if may_be_null else []
    values = [schema["const"]] if "const" in schema else schema.get("enum")
    if isinstance(values, list) and values:
        texts = [value if isinstance(value, str) else json.dumps(value) for value in values]
        spellings = [spelling for text in texts for spelling in _spellings(lark, pairs, text)]
        return f"{lark.rule(*spellings, *map(quoted, null))} {lark.literal(delimiters.closer)}"

    limits = _limits(schema)
    if not limits:
        return _text_rule(lark, pairs, delimiters)
    limits += [text_without(written) for _, written in pairs.escapes]  # a limit counts what is read back
    limited, free = lark.another(), lark.another()
    limited_grammar = limited.text(_text_rule(limited, pairs, delimiters, " & ".join(limits), *null))
    fallback = None if exact else free.text(_text_rule(free, pairs, delimiters))
    return lark.part("lark", limited_grammar, "tools", fallback=fallback)


def _spellings(lark: Lark, pairs: Pairs, text: str) -> list[str]:
    spellings = [quoted(pairs.escape(text))]
    if pairs.verbatim:
        opener, closer = map(lark.literal, pairs.verbatim)
        spellings.append(f"{opener} {quoted(text)} {closer}")
    return spellings


def _text_rule(lark: Lark, pairs: Pairs, delimiters: Delimiters, limits: str = "", *also: str) -> str:
    """Text that is within `limits`, or is one of `also`, and then its closer."""
    closer = delimiters.closer
    if not closer:
        text = " & ".join(filter(None, [text_without(*delimiters.stoppers), limits]))
        return lark.terminal(" | ".join([text, *map(quoted, also)]))

    text = _before(lark, closer, limits, *also)
    if not pairs.verbatim:
        return lark.until(closer, text=text)
    opener, quote = pairs.verbatim
    plain = lark.until(closer, text=f"({text}) & ~({quoted(opener)} {TEXT})")
    enclosed = lark.until(quote + closer, text=_before(lark, quote + closer, limits), opener=opener)
    return lark.rule(plain, enclosed)


def _before(lark: Lark, closer: str, limits: str, *also: str) -> str:
    """The regular expression for all that comes before the trigger of `closer`."""
    if not limits:
        return TEXT
    trigger, rest = lark.trigger(closer)
    spaces = closer.removesuffix(trigger + rest)  # they belong to the closer, and must not count as text
    alternatives = [f"{limits} & {text_without(trigger)}", *map(quoted, also)]
    return f"({' | '.join(alternatives)}) {quoted(spaces)}"


def _limits(schema: Mapping[str, Any]) -> list[str]:
    """A string's length and pattern, as regular expressions that match all of it."""
    limits = []
    shortest, longest = schema.get("minLength"), schema.get("maxLength")
    low = shortest if type(shortest) is int else 0
    high = str(longest) if type(longest) is int else ""
    if low or high:
        limits.append(f"/(?s:.{{{low},{high}}})/")
    if isinstance(schema.get("pattern"), str):
        limits.append(_whole_match(schema["pattern"]))
    return limits


def _whole_match(pattern: str) -> str:
    """A schema's pattern may match anywhere in a string, unless it is anchored."""
    from llguidance import regex_to_lark

    inner = pattern.removeprefix("^")
    if not inner.endswith("\\$"):
        inner = inner.removesuffix("$")
    before = "" if pattern.startswith("^") else TEXT
    after = TEXT if pattern.endswith(inner) else ""
    regex = regex_to_lark(inner.encode(errors="replace").decode(), "dw")
    return f"({before} /{regex}/ {after})"
