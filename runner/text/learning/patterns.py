"""Turn a simple regular expression into a text that it matches."""

import re

from runner.text.markup import KEY, NAME

VALUE = "«value»"

_SLOTS = {"key": KEY, "value": VALUE}  # by a group's name; any other is taken for the function's
_CONTENTS = r"(?:\\.|\[(?:\\.|[^\]])*\]|[^()\\\[])*"  # of a group that holds no other
_NAMED_GROUP = re.compile(rf"\(\?P<(\w+)>{_CONTENTS}\)")
_OPTIONAL_GROUP = re.compile(rf"\(\?:{_CONTENTS}\)[?*]")
_GROUP = re.compile(rf"\(\?:({_CONTENTS})\)")
_ALTERNATION = re.compile(r"(?<!\\)\|")
_OPTIONAL_OR_ANCHOR = re.compile(r"(?:\\.|\[[^\]]*\]|[^\\])[*?]\??|^\^|(?<!\\)\$$")
_ESCAPE = re.compile(r"\\s\+?|\\(.)")


def example_of(pattern: str) -> str:
    """The text has slots for the named groups, takes each first alternative, and leaves out what it may."""
    text = _NAMED_GROUP.sub(lambda group: _SLOTS.get(group[1], NAME), pattern)
    text = _OPTIONAL_GROUP.sub("", text).replace("(?P=key)", KEY)
    text = _GROUP.sub(lambda group: _ALTERNATION.split(group[1])[0], text)
    text = _OPTIONAL_OR_ANCHOR.sub("", text)
    return _ESCAPE.sub(_unescaped, text)


def _unescaped(escape: re.Match[str]) -> str:
    character = escape[1]
    if character is None:  # \s
        return " "
    return "\n" if character == "n" else character
