"""A real `llm-runner serve` process on a free loopback port."""

import os
import subprocess
import sys
import tempfile
import time
from pathlib import Path

import httpx

from app.settings import Settings
from dev.ports import free_port

SERVE = (sys.executable, "-m", "app", "serve")
ROOT = Path(__file__).parents[2]


def wait_until(condition, what, timeout=120):
    """Poll another process until `condition()` is true, and return that value."""
    deadline = time.monotonic() + timeout
    while not (result := condition()):
        assert time.monotonic() < deadline, f"timed out waiting until {what}"
        time.sleep(0.05)
    return result


class Worker:
    """`with Worker(model) as worker:` waits for /ready; with `wait=False`, only for the port to open.

    `model` may be None, to leave it to `env`. `command` replaces `llm-runner serve`, and is given `--port`.
    """

    def __init__(self, model, env=None, args=(), wait=True, *, port=None, command=SERVE):
        self.port = port or free_port()
        self.url = f"http://127.0.0.1:{self.port}"
        self._command = [*command, "--port", str(self.port), *map(str, args)]
        self._wait = wait
        inherited = {k: v for k, v in os.environ.items() if k.lower() not in Settings.model_fields}
        given = {"PYTHONPATH": ROOT, "MODEL_ID": model or "", **(env or {})}
        self._env = inherited | {name: str(value) for name, value in given.items()}

    def __enter__(self):
        self._folder = tempfile.TemporaryDirectory()  # also keeps a developer's .env out of the test
        self._log = Path(self._folder.name, "worker.log")
        with self._log.open("wb") as log:
            self.process = subprocess.Popen(
                self._command, env=self._env, cwd=self._folder.name, stdout=log, stderr=log
            )
        self.http = httpx.Client(base_url=self.url, timeout=120, trust_env=False)
        try:
            wait_until(self._health, "the port is open")
            if self._wait:
                self.wait_ready()
        except BaseException:
            self.__exit__()
            raise
        return self

    def __exit__(self, _kind=None, error=None, _trace=None):
        if error:
            error.add_note(f"The worker (exit status {self.process.poll()}) logged:\n{self.log()[-3000:]}")
        self.http.close()
        self.process.kill()
        self.process.wait()
        self._last_log, self._log = self.log(), None
        self._folder.cleanup()

    def log(self):
        """All that the process has written so far."""
        return self._log.read_text(errors="replace") if self._log else self._last_log

    def wait_ready(self):
        wait_until(lambda: self._health() != "LOADING", "the model has loaded")
        assert self._health() != "ERROR", self.log()

    def wait_in_flight(self, count):
        wait_until(lambda: self.http.get("/capacity").json()["in_flight"] == count, f"{count} are in flight")

    def _health(self):
        assert self.process.poll() is None, f"the worker has exited:\n{self.log()}"
        try:
            return self.http.get("/health").json()["status"]
        except httpx.TransportError:
            return None
