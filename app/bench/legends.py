"""Runs' labels as a legend can show them. Matplotlib's own font lacks many scripts, such as Chinese."""

import textwrap
import unicodedata
from collections.abc import Sequence
from dataclasses import dataclass
from functools import lru_cache

from matplotlib import font_manager

_DEFAULT_FAMILY = "DejaVu Sans"  # it comes with matplotlib
_LABEL_END = 100  # characters that are kept at each end of an absurdly long label


@dataclass(frozen=True)
class Legend:
    entries: list[str]  # one for each run
    families: list[str]  # fonts: each character is drawn in the first that has it
    stand_ins: dict[str, str]  # for each label that no installed font can draw, what is shown in its place

    def wrapped(self, width: int) -> list[str]:
        """The entries, in lines of at most `width` Latin letters' room."""
        lines = []
        for entry in self.entries:
            is_wide = any(unicodedata.east_asian_width(character) in "WF" for character in entry)
            lines.append(textwrap.fill(entry, width // 2 if is_wide else width))
        return lines


def legend_of(labels: Sequence[str]) -> Legend:
    families, undrawable = _fonts_for(frozenset("".join("".join(labels).split())))
    entries = []
    stand_ins: dict[str, str] = {}
    for number, label in enumerate(labels, 1):
        if undrawable.isdisjoint(label):
            entries.append(_shortened(label))
        else:
            entries.append(stand_ins.setdefault(label, f"Run {number}"))
    return Legend(entries, list(families), stand_ins)


def _shortened(label: str) -> str:
    """Whole, since labels may differ anywhere; only an absurd one loses its middle."""
    if len(label) > 2 * _LABEL_END:
        return f"{label[:_LABEL_END]}…{label[-_LABEL_END:]}"
    return label


@lru_cache(maxsize=1)
def _fonts_for(characters: frozenset[str]) -> tuple[tuple[str, ...], frozenset[str]]:
    """The families that draw `characters` between them, and the characters that none has."""
    families = [_DEFAULT_FAMILY]
    missing = _lacking(font_manager.findfont(_DEFAULT_FAMILY), characters)
    if not missing:
        return tuple(families), missing
    # Matplotlib's list of fonts is cached, and would miss one that was installed for this purpose.
    for path in sorted(font_manager.findSystemFonts()):
        try:
            family = font_manager.get_font(path).family_name
            still_missing = _lacking(path, missing)
            is_placeholder = "lastresort" in family.lower().replace(" ", "")  # a box for every character
            if still_missing == missing or is_placeholder:
                continue
            font_manager.fontManager.addfont(path)
        except (OSError, RuntimeError):  # damaged, or only bitmaps, as colour emoji are
            continue
        families.append(family)
        missing = still_missing
        if not missing:
            break
    return tuple(families), missing


def _lacking(font_path: str, characters: frozenset[str]) -> frozenset[str]:
    font = font_manager.get_font(font_path)
    return frozenset(character for character in characters if not font.get_char_index(ord(character)))
