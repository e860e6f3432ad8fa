"""What `make serve` and the image's script ask pip for, with each build of torch, with a card and without."""

import os
import shutil
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest

from tests.programs import require

ROOT = Path(__file__).parents[2]
PROJECT = tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]


def write_program(path, script):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(f"#!/bin/sh\n{script}\n")
    path.chmod(0o755)


def run(command, folder, cuda, has_card):
    """In a copy of the project, where pip only notes its arguments. Returns those, a line for each call."""
    for name in ("Makefile", "pyproject.toml", "constraints.txt"):
        shutil.copy(ROOT / name, folder)
    (folder / "torch.py").write_text(
        f"class version: cuda = {cuda!r}\nclass cuda: is_available = lambda: {has_card}\n"
    )
    tools = folder / ".venv/bin"
    write_program(tools / "pip", 'echo "$@" $(cat requirements.txt 2>/dev/null) >>asked')
    write_program(tools / "python", f'[ "$1" = -m ] && shift && exec "$@"\nexec {sys.executable} "$@"')
    write_program(tools / "llm-runner", "")
    environment = {"PATH": f"{tools}:{os.environ['PATH']}", "TORCH_INDEX_URL": "file:///wheels"}
    subprocess.run(command, cwd=folder, env=environment, check=True, capture_output=True)
    return (folder / "asked").read_text().splitlines()


@pytest.mark.parametrize(
    ("cuda", "has_card", "extras"),
    [("13.0", True, [".[cu13]"]), ("12.8", True, [".[cu12]"]), ("13.0", False, []), (None, False, [])],
)
def test_make_serve_adds_the_kernels_only_for_a_card(tmp_path, cuda, has_card, extras):
    require("make")
    asked = run(["make", "serve"], tmp_path, cuda, has_card)
    assert [line.split()[-1] for line in asked] == [".", *extras]


@pytest.mark.parametrize(
    ("target", "cuda", "extras"), [("cuda", "13.0", ["cu13"]), ("cuda", "12.6", ["cu12"]), ("cpu", None, [])]
)
def test_only_the_cuda_image_has_the_kernels_though_it_is_built_with_no_card(tmp_path, target, cuda, extras):
    script = ROOT / "docker/scripts/install-dependencies.sh"
    _torch, dependencies, *others = run([script, target, tmp_path], tmp_path, cuda, has_card=False)
    assert "transformers" in dependencies
    assert "humming" not in dependencies
    assert [line.partition("requirements.txt ")[2] for line in others] == [
        " ".join(PROJECT["optional-dependencies"][extra]) for extra in extras
    ]


def test_the_command_that_a_worker_logs_installs_what_the_extra_does():
    pytest.importorskip("triton")
    from runner.kernels.cuda.humming_matrix import install_command

    wanted = [requirement.partition(";")[0] for requirement in PROJECT["optional-dependencies"]["cu13"]]
    wanted += [requirement.partition(";")[0] for requirement in PROJECT["optional-dependencies"]["cu12"]]
    assert install_command().split("'")[1] in wanted
