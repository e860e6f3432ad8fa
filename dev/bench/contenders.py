"""What is compared: this checkout or a commit with some settings, or another server."""

import json
import os
import re
import shlex
import subprocess
import sys
import tempfile
import textwrap
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from multiprocessing.connection import Client
from pathlib import Path
from typing import Any

import psutil

from app.client.errors import CommandError
from app.client.target import Endpoint, Target
from dev.servers import Server, started

ROOT = Path(__file__).parents[2]
_SETTINGS = {
    "SPECULATION": "off",  # A small model repeats itself on random prompts, which would flatter lookup.
    "CAPACITY": "512",
}
_PEERS = {
    "threads": "{python} -m dev.bench.thread_per_request {model} {port} float32",
    "transformers": "{python} -m transformers.cli.transformers serve {model} --host 127.0.0.1 --port {port} "
    "--continuous-batching --dtype float32 --cb-num-blocks 1024 --cb-block-size 32 --cb-max-batch-tokens 512",
}
# It refuses ignore_eos, so it is given an end token that SmolLM2 all but never writes.
_TRANSFORMERS_FIELDS = {"ignore_eos": None, "generation_config": json.dumps({"eos_token_id": 49151})}
_MIB = {"bytes": 2**-20, "KiB": 2**-10, "MiB": 1, "GiB": 2**10}


@dataclass(frozen=True)
class Running:
    """A contender that is ready for requests."""

    url: str
    fields: Mapping[str, Any]
    model: str | None = None  # None takes the first that it lists
    server: Server | None = None  # if it was started here
    card_address: str = ""  # where card_server.py gives its counters

    def target(self, endpoint: Endpoint) -> Target:
        return Target(self.url, endpoint, self.model, timeout=600)

    def kernels(self) -> str:
        found = re.search(r"Kernels: .*", self._log())
        return found[0] if found else "ready"

    def start_figures(self) -> dict[str, float]:
        """With ranks, the weights are rank 0's, and the peak is that of the largest process."""
        if self.server is None:
            return {}
        figures = {
            "Ready after, s": self.server.seconds_to_start,
            "Peak memory, MiB": max(map(_peak_bytes, self._processes())) / 2**20,
        }
        weights = re.search(r"Weights: ([\d.]+) (\w+)", self._log())
        cache = re.search(r"Cache: ([\d,]+) tokens", self._log())
        if weights and cache:
            figures["Weights, MiB"] = float(weights[1]) * _MIB[weights[2]]
            figures["Cache, tokens"] = int(cache[1].replace(",", ""))
        return figures

    def counters(self) -> dict[str, float]:
        """Seconds so far: the server's `processor` time, and a simulated card's `clock` and `busy` time."""
        if self.card_address:
            with Client(self.card_address) as card:
                counters, faults = card.recv()
            if faults:
                raise CommandError(f"the simulated card met a fault: {faults[0]}")
            return dict(counters)
        if self.server is None:
            return {}
        times = [process.cpu_times() for process in self._processes()]
        return {"processor": sum(it.user + it.system + it.children_user + it.children_system for it in times)}

    def _processes(self) -> list[psutil.Process]:
        assert self.server is not None
        first = psutil.Process(self.server.pid)
        return [first, *first.children(recursive=True)]

    def _log(self) -> str:
        return self.server.log.read_text(errors="replace") if self.server else ""


@dataclass(frozen=True)
class Contender:
    """With neither `url` nor `command`, it is this worker."""

    label: str
    url: str = ""
    command: str = ""
    commit: str = ""
    settings: Mapping[str, str] = field(default_factory=dict)
    fields: Mapping[str, Any] = field(default_factory=dict)  # None leaves one out
    # On a simulated card, the seconds that a replayed step takes. With 0 it does its arithmetic instead.
    card_step_seconds: float | None = None

    @classmethod
    def parse(cls, text: str) -> "Contender":
        """As `python -m dev.bench --help` describes it."""
        if text in _PEERS:
            return cls(
                text, command=_PEERS[text], fields=_TRANSFORMERS_FIELDS if text == "transformers" else {}
            )
        if "{port}" in text:
            return cls(textwrap.shorten(text, 60, placeholder="…"), command=text)
        url = commit = ""
        settings, fields = {}, {}
        for word in shlex.split(text):
            name, equals, value = word.partition("=")
            if word.startswith(("http://", "https://")):
                url = word
            elif equals and name.isupper():
                settings[name] = value
            elif equals:
                fields[name] = _json_or_text(value)
            elif word != "this":
                commit = _resolved(word)
        if url and (settings or commit):
            sys.exit(f"{text!r}: a server that is already running takes no setting or commit")
        return cls(text, url=url, commit=commit, settings=settings, fields=fields)

    @contextmanager
    def running(self, model: str, scratch: Path) -> Iterator[Running]:
        """Commits and random models are written to `scratch`, once. Raises StartError."""
        if self.url:
            yield Running(self.url, self.fields)
            return
        model = _written(self.settings.get("MODEL_ID", model), scratch)
        if self.command:
            words = shlex.split(self.command)
            command = [word.replace("{python}", sys.executable).replace("{model}", model) for word in words]
            with started(command, "/health") as server:
                yield Running(server.url, self.fields, model, server)
            return

        program, card_address = ["-m", "app"], ""
        if self.card_step_seconds is not None:
            card_address = f"{tempfile.mkdtemp(dir=scratch)}/card"
            program = [str(ROOT / "dev/bench/card_server.py"), card_address, str(self.card_step_seconds)]
        # -P keeps the working directory off the path, so that app, runner and dev.card are the commit's own.
        command = [sys.executable, "-P", *program, "serve", model, "--host", "127.0.0.1", "--port", "{port}"]
        source = _exported(self.commit, scratch) if self.commit else ROOT
        settings = {**_SETTINGS, **os.environ, **self.settings, "PYTHONPATH": str(source)}
        with started(command, "/ready", settings) as server:
            yield Running(server.url, self.fields, None, server, card_address)


def _json_or_text(value: str) -> Any:
    with suppress(ValueError):
        return json.loads(value)
    return value


def _resolved(name: str) -> str:
    command = ["git", "rev-parse", "--quiet", "--verify", f"{name}^{{commit}}"]
    commit = subprocess.run(command, cwd=ROOT, capture_output=True, text=True).stdout.strip()
    return commit or sys.exit(
        f"{name!r} is not `this`, a commit, NAME=VALUE, a URL or a command with {{port}}"
    )


def _exported(commit: str, scratch: Path) -> Path:
    folder = scratch / commit
    if not folder.exists():
        folder.mkdir()
        archive = subprocess.check_output(["git", "archive", commit], cwd=ROOT)
        subprocess.run(["tar", "-x"], input=archive, cwd=folder, check=True)
    return folder


def _written(model: str, scratch: Path) -> str:
    """A child writes a random model, so that this process holds neither torch nor a card."""
    if not model.startswith("random:"):
        return model
    folder = scratch / model.removeprefix("random:")
    if not folder.exists():
        subprocess.run([sys.executable, "-m", "dev.bench.shapes", folder.name, folder], cwd=ROOT, check=True)
    return str(folder)


def _peak_bytes(process: psutil.Process) -> int:
    status = Path(f"/proc/{process.pid}/status").read_text()
    found = re.search(r"VmHWM:\s*(\d+) kB", status)
    return 1024 * int(found[1]) if found else 0
