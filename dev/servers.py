"""Starts the servers that the scripts here measure, each on a free loopback port."""

import http.client
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, closing, contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from dev.ports import free_port

REFERENCE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
_SECONDS_TO_START = 600
_SECONDS_TO_STOP = 15
_SAVE_TINY = """
import sys, transformers, tests.tiny
folder, family, name, context = sys.argv[1:]
tokenizer = transformers.AutoTokenizer.from_pretrained(name) if name else None
sizes = {"vocab_size": len(tokenizer)} if name else {}
tests.tiny.save_tiny_model(folder, family, max_position_embeddings=int(context), **sizes)
if name:
    tokenizer.save_pretrained(folder)
"""
_SAVE_SEEING = """
import sys, tests.seeing
tests.seeing.save_seeing_model(sys.argv[1], "qwen3_vl", max_position_embeddings=int(sys.argv[2]))
"""


class StartError(Exception):
    """A server exited, or was not ready in time. The message ends with its log."""


@dataclass(frozen=True)
class Server:
    url: str
    pid: int
    log: Path
    seconds_to_start: float


def save_tiny_model(folder: Path, family: str = "llama", *, tokenizer: str = "", context: int = 2048) -> str:
    """The tests' random model, perhaps with a real model's tokenizer. A child imports torch for it."""
    command = [sys.executable, "-c", _SAVE_TINY, str(folder), family, tokenizer, str(context)]
    subprocess.run(command, check=True, capture_output=True)
    return str(folder)


def save_seeing_model(folder: Path, *, context: int = 2048) -> str:
    """The tests' random Qwen3-VL."""
    subprocess.run(
        [sys.executable, "-c", _SAVE_SEEING, str(folder), str(context)], check=True, capture_output=True
    )
    return str(folder)


def takes_images(server: Server) -> bool:
    with closing(http.client.HTTPConnection(server.url.removeprefix("http://"), timeout=60)) as connection:
        connection.request("GET", "/status")
        return bool(json.load(connection.getresponse())["engine"]["vision"])


def worker(model: str, **settings: object) -> AbstractContextManager[Server]:
    """`llm-runner serve`. Settings are named as its variables are, and win over those already set."""
    command = [sys.executable, "-m", "app", "serve", model, "--host", "127.0.0.1", "--port", "{port}"]
    return started(command, "/ready", {name: str(value) for name, value in settings.items()})


@contextmanager
def started(
    command: Sequence[str], ready_path: str, env: Mapping[str, str] | None = None, port: int = 0
) -> Iterator[Server]:
    """Run `command`, with `{port}` filled in, until the block ends."""
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # or ending the script would leave it running
    port = port or free_port()
    with tempfile.NamedTemporaryFile(suffix=".log") as output:
        start, log = time.monotonic(), Path(output.name)
        process = subprocess.Popen(
            [word.replace("{port}", str(port)) for word in command],
            env={**os.environ, **(env or {})},
            stdout=output,
            stderr=output,
            start_new_session=True,  # so that its own children can be stopped with it
        )
        try:
            while not _answers(port, ready_path):
                if process.poll() is not None or time.monotonic() - start > _SECONDS_TO_START:
                    tail = log.read_text(errors="replace")[-2000:]
                    raise StartError(f"`{' '.join(command)}` did not become ready:\n{tail}")
                time.sleep(0.1)
            yield Server(f"http://127.0.0.1:{port}", process.pid, log, time.monotonic() - start)
        finally:
            _stop(process)


def _answers(port: int, path: str) -> bool:
    connection = http.client.HTTPConnection("127.0.0.1", port, timeout=5)
    try:
        connection.request("GET", path)
        return connection.getresponse().status == 200
    except (OSError, http.client.HTTPException):
        return False
    finally:
        connection.close()


def _stop(process: subprocess.Popen[bytes]) -> None:
    process.terminate()
    with suppress(subprocess.TimeoutExpired):
        process.wait(_SECONDS_TO_STOP)
    with suppress(ProcessLookupError):
        os.killpg(process.pid, signal.SIGKILL)
    process.wait()
