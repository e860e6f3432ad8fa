"""Work out how a template writes awkward values, where arguments are written key by key."""

from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Any

from runner.text.learning.probes import FUNCTIONS, KEYS, NUMBERS, TEXTS, gaps_around
from runner.text.markup import KEY
from runner.text.tools.formats import SPECIAL_CHARACTERS, Nesting, Pairs

Writer = Callable[[Mapping[str, Any]], str]  # gives the text of a call with these arguments


def with_escapes(pairs: Pairs, write: Writer) -> Pairs:
    """`pairs`, with what the template does to a string that holds characters which markup uses."""
    if pairs.quotes:
        # Double quotes stay JSON's whatever the template does, since a grammar writes those.
        _, backslash, _ = _string_with("\\", write)
        is_verbatim = pairs.quotes == ("'", "'") and backslash == "\\"
        return replace(pairs, verbatim=pairs.quotes) if is_verbatim else pairs

    plain_before, _, plain_after = _string_with("x", write)
    verbatim, escapes = None, []
    for character in SPECIAL_CHARACTERS:
        before, written, after = _string_with(character, write)
        if written != character and written.strip():
            escapes.append((character, written))
        opener, closer = before.removeprefix(plain_before), after.removesuffix(plain_after)
        is_enclosed = before == plain_before + opener and after == closer + plain_after
        if is_enclosed and opener.strip() and closer.strip():
            verbatim = (opener, closer)
    return replace(pairs, verbatim=verbatim, escapes=tuple(escapes))


def _string_with(character: str, write: Writer) -> list[str]:
    """The text before a string that holds `character`, what stands for that, and the text after it."""
    return gaps_around(write({KEYS[0]: character.join(TEXTS)}), *TEXTS)


def with_nesting(pairs: Pairs, write: Writer) -> Pairs:
    """`pairs`, with the elements in which the template writes objects and lists, if it does."""
    outer, inner = KEYS
    number = str(NUMBERS[0])
    try:
        _, _, assign, call_end = gaps_around(write({outer: NUMBERS[0]}), FUNCTIONS[0], outer, number)
        in_object = gaps_around(write({outer: {inner: NUMBERS[0]}}), outer, inner, number)
        _, before_item, _ = gaps_around(write({outer: [NUMBERS[0]]}), outer, number)
    except ValueError:  # it refuses such values, or leaves them out
        return pairs
    _, before_key, _, after_value = in_object
    opener = before_key.removeprefix(assign)
    closer = after_value.removesuffix(call_end).replace(inner, KEY)
    item = before_item.removeprefix(assign + opener).removesuffix(assign)
    is_like_an_argument = "".join((closer + opener).split()) == "".join(pairs.between.split())
    if not (is_like_an_argument and closer.strip() and item.isidentifier()):
        return pairs
    return replace(pairs, nesting=Nesting(opener=opener, closer=closer, item=item))
