"""The markup that can end an argument's value, where arguments are written key by key."""

from dataclasses import dataclass
from functools import lru_cache

from runner.text.markup import ID, KEY, NAME, TAG, atoms, shared_start
from runner.text.scanner import Choices, choices
from runner.text.tools.formats import CallFormat, Pairs


@dataclass(frozen=True)
class ValueEnds:
    """A model may stop before its call's last tags. A reply that is cut short must not look the same."""

    whole: Choices  # the markup up to the next value, or up to the end of the call
    final: Choices  # enough of the call's end to show that no other argument was coming
    closer: Choices  # what both begin with: enough, if the tool has no other argument


def key_markup(pairs: Pairs) -> str:
    """A key and what follows it, whatever the value's type: a word that names the type is left open."""
    both = zip(atoms(pairs.assign), atoms(pairs.assign_text), strict=False)
    assign = "".join(one if one == other else ID for one, other in both)
    return KEY + assign.rstrip()


@lru_cache(maxsize=256)
def value_ends(form: CallFormat, name: str, key: str, quote: str = "") -> ValueEnds:
    """The ends of the value of `key`, in a call to `name`.

    `quote` closes a verbatim string. It may also occur inside one, so it counts only if an end follows it.
    """
    pairs = form.pairs
    assert pairs is not None

    def filled(markup: str) -> str:
        return markup.replace(KEY, key).replace(NAME, name)

    between, last = quote + filled(pairs.between), quote + filled(pairs.last)
    closer = shared_start(between, last)
    next_key = between + key_markup(pairs).replace(NAME, name)
    next_call = filled(form.separator or "")
    if quote and not TAG.search(last):  # `')` is common in code, so what follows the call must be there too
        another = [last + next_call + NAME + atoms(pairs.first)[0]] if form.separator is not None else []
        call_ends = [*another, last + filled(form.closer)]
        finals = [_one_atom_past(last, call_ends[-1])]
    else:
        call_ends = [last] if pairs.last.strip() else [last + next_call, last + filled(form.closer)]
        finals = [_one_atom_past(closer, end) for end in call_ends]
    return ValueEnds(
        whole=_loosely(pairs, *map(str.rstrip, call_ends), next_key),
        final=_loosely(pairs, *finals),
        closer=_loosely(pairs, closer.rstrip() if TAG.search(closer) else ""),
    )


def _one_atom_past(start: str, markup: str) -> str:
    """`markup` up to the first tag, word or character after its `start`."""
    rest = markup.removeprefix(start)
    spaces = rest.removesuffix(rest.lstrip())
    return (start + spaces + "".join(atoms(rest.lstrip())[:1])).rstrip()


def _loosely(pairs: Pairs, *ends: str) -> Choices:
    """A model may leave out the whitespace before a tag, or put some after a literal."""
    stripped = [end.lstrip() for end in ends]
    return choices(*ends, *(end for end in stripped if pairs.quotes or TAG.match(end)))
