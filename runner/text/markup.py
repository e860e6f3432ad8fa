"""The text that a model writes around its thoughts and calls, with slots for what varies."""

import re

NAME = "«name»"  # a function's
ARGUMENTS = "«arguments»"
KEY = "«key»"  # an argument's
ID = "«id»"  # a call's
INDEX = "«index»"  # a call's place in its reply
ANY = "«any»"  # a few characters that do not matter

TAG = re.compile(r"<[^<>\s]+>|\[/?[A-Z_]+\]|◁/?\w+▷")
_ATOM = re.compile(r"<[^<>\s«]+>|\[/?[A-Z_]+\]|◁/?\w+▷|«[a-z]+»|\w+|.", re.DOTALL)


def atoms(markup: str) -> list[str]:
    """Tags, slots, words and single characters: markup is never cut inside one."""
    return _ATOM.findall(markup)


def trailing_spaces(markup: str) -> str:
    return markup[len(markup.rstrip()) :]


def shared_start(first: str, second: str) -> str:
    return "".join(_shared_atoms(atoms(first), atoms(second)))


def shared_end(first: str, second: str) -> str:
    backwards = _shared_atoms(atoms(first)[::-1], atoms(second)[::-1])
    return "".join(reversed(backwards))


def _shared_atoms(first: list[str], second: list[str]) -> list[str]:
    shared = []
    for one, other in zip(first, second, strict=False):
        if one != other:
            break
        shared.append(one)
    return shared
