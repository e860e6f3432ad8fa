"""A label in a script that matplotlib's own font lacks. No test here depends on this machine's fonts."""

import dataclasses

import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from app.bench import legends
from app.bench.export import read_export
from app.bench.outputs import Outputs
from tests.app.bench.test_export import VERSION_1

pytestmark = pytest.mark.filterwarnings("error:Glyph .* missing from")

LABEL = "量化 int8"


@pytest.fixture
def fonts(monkeypatch):
    """The paths of the installed fonts."""
    paths = []
    monkeypatch.setattr(font_manager, "findSystemFonts", lambda: paths)
    legends._fonts_for.cache_clear()
    yield paths
    legends._fonts_for.cache_clear()


def save_font(path, characters):
    font = FontBuilder(1000, isTTF=True)
    font.setupGlyphOrder([".notdef", "sign"])
    font.setupCharacterMap({ord(character): "sign" for character in characters})
    font.setupGlyf({name: TTGlyphPen(None).glyph() for name in (".notdef", "sign")})
    font.setupHorizontalMetrics({".notdef": (1000, 0), "sign": (1000, 0)})
    font.setupHorizontalHeader(ascent=800, descent=-200)
    font.setupNameTable({"familyName": path.stem, "styleName": "Regular"})
    font.setupOS2()
    font.setupPost()
    font.save(path)
    return str(path)


def report(folder):
    old = read_export(VERSION_1)
    Outputs(html=folder / "report.html").deliver([old, dataclasses.replace(old, label=LABEL)])
    return (folder / "report.html").read_text()


def test_it_is_drawn_in_the_installed_fonts_that_have_its_characters(fonts, tmp_path):
    (tmp_path / "Damaged.ttf").write_text("no font")
    fonts.append(str(tmp_path / "Damaged.ttf"))
    for name, characters in {"First": "量", "Other": "한", "Second": "化"}.items():
        fonts.append(save_font(tmp_path / f"{name}.ttf", characters))

    legend = legends.legend_of(["old", LABEL])
    assert (legend.entries, legend.families[1:]) == (["old", LABEL], ["First", "Second"])
    assert "Run 2" not in report(tmp_path)


def test_with_no_such_font_its_run_is_numbered_and_the_report_gives_the_key(fonts, tmp_path, capsys):
    assert legends.legend_of(["old", LABEL]).entries == ["old", "Run 2"]
    assert f"Run 2: <bdi>{LABEL}</bdi>" in report(tmp_path)
    assert f'No installed font can draw "{LABEL}", so the plots call it "Run 2"' in capsys.readouterr().err
