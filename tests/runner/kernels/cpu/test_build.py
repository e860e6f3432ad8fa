import platform
import shlex
import shutil

import pytest

from runner.kernels.cpu import build
from tests.programs import require

QUICK = ("-DLANES=4", "-O0")


@pytest.fixture(scope="module")
def built(tmp_path_factory):
    require("g++")
    path = tmp_path_factory.mktemp("built") / "kernels.so"
    build.compile_library(path, QUICK)
    return path


@pytest.fixture
def compilations(built, tmp_path, monkeypatch):
    """Counts the runs of a stand-in compiler that copies a real build."""
    runs = tmp_path / "runs"
    runs.touch()
    script = f'echo >> {runs}; for last; do :; done; cp {built} "$last"'
    monkeypatch.setenv("CXX", shlex.join(["sh", "-c", script, "compiler"]))
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return lambda: len(runs.read_text())


def test_only_the_start_that_compiles_says_so(compilations, caplog):
    caplog.set_level("INFO", "runner")
    for _ in range(2):
        build.load_library(QUICK)
    assert caplog.text.count("Compiling the CPU kernels") == compilations() == 1


def test_a_build_is_made_once_for_each_target_cpu_and_source(compilations, tmp_path, monkeypatch):
    assert build.load_library(QUICK).lanes == build.load_library(QUICK).lanes == 4
    assert compilations() == 1
    build.load_library((*QUICK, "-g"))
    assert compilations() == 2
    monkeypatch.setattr(platform, "machine", lambda: "another")
    build.load_library(QUICK)
    assert compilations() == 3
    monkeypatch.setattr(build, "SOURCES", shutil.copytree(build.SOURCES, tmp_path / "sources"))
    (build.SOURCES / "simd.h").write_text("// edited")
    build.load_library(QUICK)
    assert compilations() == 4


def test_a_damaged_build_is_replaced(compilations, tmp_path):
    damaged = tmp_path / "cache" / "llm-runner" / f"kernels-{build._fingerprint(QUICK)}.so"
    damaged.parent.mkdir(parents=True)
    damaged.write_text("not a library")
    assert build.load_library(QUICK).lanes == 4
    assert compilations() == 1


def test_an_unwritable_cache_does_not_stop_the_build(compilations, tmp_path):
    (tmp_path / "cache").write_text("a file, so no folder can be made here, even by root")
    assert build.load_library(QUICK).lanes == 4


@pytest.mark.parametrize(("compiler", "reason"), [("no-such-c++", "cannot run"), ("false", "exit status 1")])
def test_without_a_compiler_one_line_says_what_to_do(compiler, reason, tmp_path, monkeypatch, caplog):
    monkeypatch.setenv("CXX", compiler)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert build.native_library.__wrapped__() is None
    [line] = caplog.messages
    assert reason in line
    assert "Install g++" in line


@pytest.mark.parametrize(
    ("declared", "changed", "complaint"),
    [
        ("window, chunked;", "chunked, window;", "offsetof(Attention, window) is"),
        ("float epsilon;", "double epsilon;", "sizeof(Norm::epsilon) is 8 in the library, but 4"),
        ("table_width;\n};", "table_width, added;\n};", "sizeof(Batch) is"),
    ],
    ids=["two fields swapped", "a field widened into padding", "a field added"],
)
def test_a_struct_that_differs_from_its_mirror_is_named_and_never_called(
    declared, changed, complaint, tmp_path, monkeypatch, caplog
):
    require("g++")
    sources = shutil.copytree(build.SOURCES, tmp_path / "sources")
    for header in sources.glob("*.h"):
        header.write_text(header.read_text().replace(declared, changed))
    # Without the functions it compiles in a moment.
    exports = sources / "exports.cpp"
    exports.write_text(exports.read_text().partition("EXPORT int64_t vector_lanes")[0])
    monkeypatch.setattr(build, "SOURCES", sources)
    monkeypatch.setattr(build, "THIS_CPU", QUICK)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    assert build.native_library.__wrapped__() is None
    assert complaint in caplog.text


@pytest.mark.skipif(platform.machine() != "x86_64", reason="needs a compiler for x86-64")
@pytest.mark.parametrize(
    ("cpu", "instruction"),
    [("skylake-avx512", "vpmaddubsw"), ("cascadelake", "vpdpbusd"), ("alderlake", "vpdpbusd")],
)
def test_the_avx512_and_vnni_forms_compile(tmp_path, cpu, instruction):
    require("g++")
    build.compile_library(tmp_path / "kernels.s", (f"-march={cpu}", "-S", "-O0", "-Wall", "-Werror"))
    assert instruction in (tmp_path / "kernels.s").read_text()
