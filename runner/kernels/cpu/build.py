"""Compiles the kernels for the CPU that runs them, once, and keeps the result."""

import functools
import hashlib
import logging
import os
import platform
import shlex
import subprocess
import tempfile
from collections.abc import Sequence
from pathlib import Path

from runner.kernels.cpu.abi import STRUCTS, Library
from runner.kernels.cpu.struct_layout import StructLayoutError, measures_flag

logger = logging.getLogger(__name__)

SOURCES = Path(__file__).with_name("native")
FLAGS = (
    "-std=c++17",
    "-O2",
    "-fopenmp",  # torch has already loaded its libgomp, so this shares torch's threads.
    "-ffp-contract=fast",
    "-fno-strict-aliasing",
    "-shared",
    "-fPIC",
    "-fvisibility=hidden",
    measures_flag(STRUCTS),
)
THIS_CPU = ("-march=native",) if platform.machine() == "x86_64" else ("-mcpu=native",)
_BUILD_SECONDS = 120
_CPU_INFO_FIELDS = ("model name", "flags", "Features", "CPU part")  # x86's, then ARM's


class BuildError(Exception):
    """The compiler is missing, or it refused the kernels."""


@functools.cache
def native_library() -> Library | None:
    """The kernels for this CPU, or None, with a line in the log, where they cannot be had."""
    try:
        return load_library(THIS_CPU)
    except (BuildError, OSError) as error:
        logger.warning(
            "No native CPU kernels (%s), so torch's slower ones serve. "
            "Install g++, or set CXX to a C++17 compiler with OpenMP.",
            error,
        )
    except StructLayoutError as error:
        logger.warning("No native CPU kernels (%s), so torch's slower ones serve. Please report this.", error)
    return None


def load_library(target: Sequence[str]) -> Library:
    """Load the build for the compiler flags `target`, making it first if the cache has none."""
    name = f"kernels-{_fingerprint(target)}.so"
    try:
        cache_home = Path(os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache")
        return _load_from(cache_home / "llm-runner" / name, target)
    except (OSError, RuntimeError):  # No home, or one that is read-only. A loaded library outlives its file.
        with tempfile.TemporaryDirectory() as private:
            return _load_from(Path(private) / name, target)


def compile_library(output: Path, target: Sequence[str]) -> None:
    """Build the kernels with the compiler that CXX names, or with g++."""
    compiler = shlex.split(os.environ.get("CXX", "")) or ["g++"]
    command = [*compiler, *FLAGS, *target, str(SOURCES / "exports.cpp"), "-o", str(output)]
    try:
        done = subprocess.run(command, capture_output=True, errors="replace", timeout=_BUILD_SECONDS)
    except OSError as error:
        raise BuildError(f"cannot run {compiler[0]}: {error.strerror}") from error
    except subprocess.TimeoutExpired as error:
        raise BuildError(f"{compiler[0]} took over {_BUILD_SECONDS} s") from error
    if done.returncode:
        errors = [line for line in done.stderr.splitlines() if "error" in line]
        reason = errors[0] if errors else f"exit status {done.returncode}"
        raise BuildError(f"{compiler[0]} failed: {reason}")


def _load_from(path: Path, target: Sequence[str]) -> Library:
    try:
        return Library(path)
    except OSError:  # Not built yet, or damaged.
        path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
    logger.info("Compiling the CPU kernels, which can take a minute; they are kept in %s", path.parent)
    # Workers that start together each build in private; the rename is atomic.
    with tempfile.TemporaryDirectory(dir=path.parent) as private:
        built = Path(private) / path.name
        compile_library(built, target)
        built.replace(path)
    return Library(path)


def _fingerprint(target: Sequence[str]) -> str:
    """Of everything that a build depends on."""
    sources = [path.read_text(encoding="utf-8") for path in sorted(SOURCES.iterdir())]
    parts = [*sources, *FLAGS, *target, os.environ.get("CXX", ""), *_describe_cpu()]
    return hashlib.sha256("\0".join(parts).encode()).hexdigest()[:16]


def _describe_cpu() -> list[str]:
    """Its model and instruction sets: machines of several kinds may share one cache."""
    info = Path("/proc/cpuinfo")
    lines = info.read_text().splitlines() if info.exists() else [platform.processor()]
    model_lines = {line for line in lines if line.startswith(_CPU_INFO_FIELDS)}
    return [platform.machine(), *platform.libc_ver(), *sorted(model_lines or lines)]
