"""Real HAProxy and nginx on loopback, with the configurations that the project ships."""

import contextlib
import socket
import subprocess
import tempfile
from dataclasses import dataclass
from pathlib import Path

from dev.ports import free_port
from tests.e2e.worker import ROOT, wait_until
from tests.programs import require


@dataclass
class Balancer:
    url: str
    names: list[str]  # each worker's, as X-Worker gives them
    log: Path

    def answered_by(self, response):
        """The worker's index. nginx lists all that it tried, in order."""
        return self.names.index(response.headers["X-Worker"].split(", ")[-1])


@contextlib.contextmanager
def haproxy(ports, **environment):
    port = free_port()
    environment |= {f"WORKER_{index}": f"127.0.0.1:{worker}" for index, worker in enumerate(ports)}
    command = [require("haproxy"), "-db", "-f", ROOT / "docker/haproxy.cfg"]
    with _running(command, port, environment | {"LISTEN": f"127.0.0.1:{port}"}) as log:
        yield Balancer(f"http://127.0.0.1:{port}", ["worker-0", "worker-1"], log)


@contextlib.contextmanager
def nginx(ports, gateway="off"):
    port = free_port()
    site = (ROOT / "docker/nginx.conf").read_text().replace("$llm_gateway off", f"$llm_gateway {gateway}")
    for shipped, actual in zip((8000, 8001, 8002), (port, *ports), strict=True):
        site = site.replace(f"127.0.0.1:{shipped}", f"127.0.0.1:{actual}")
    scratch = "".join(
        f"{use}_temp_path {use};" for use in ("client_body", "proxy", "fastcgi", "uwsgi", "scgi")
    )
    main = f"daemon off; master_process off; pid pid; events {{}} http {{ access_log off; {scratch} {site} }}"
    with tempfile.TemporaryDirectory() as folder:
        Path(folder, "nginx.conf").write_text(main)
        with _running([require("nginx"), "-e", "stderr", "-p", folder, "-c", "nginx.conf"], port, {}) as log:
            yield Balancer(f"http://127.0.0.1:{port}", [f"127.0.0.1:{worker}" for worker in ports], log)


@contextlib.contextmanager
def _running(command, port, environment):
    def listening():
        assert process.poll() is None, Path(log.name).read_text()
        with socket.socket() as probe:
            return probe.connect_ex(("127.0.0.1", port)) == 0

    with (
        tempfile.NamedTemporaryFile() as log,
        subprocess.Popen(command, env=environment, stdout=log, stderr=log) as process,
    ):
        try:
            wait_until(listening, "the balancer listens")
            yield Path(log.name)
        finally:
            process.kill()
