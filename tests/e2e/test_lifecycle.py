"""How a worker process starts and ends."""

import os
import signal
import socket
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.app.server import ENDLESS, HELLO, events, metric
from tests.e2e.worker import ROOT, SERVE, Worker, wait_until
from tests.tiny import save_tiny_model


def run(*args, cwd):
    env = os.environ | {"PYTHONPATH": str(ROOT)}
    return subprocess.run(
        [*SERVE, *map(str, args)], cwd=cwd, env=env, capture_output=True, text=True, timeout=120
    )


def test_neither_the_command_nor_the_application_imports_torch():
    code = "import sys, app.cli, app.main; sys.exit('torch' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", code], cwd=ROOT).returncode == 0


def test_port_in_use_ends_with_one_line(tmp_path):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        result = run("--port", port, cwd=tmp_path)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 2
    assert f"port {port} is in use" in line


def test_missing_model_ends_with_a_short_message(tmp_path):
    result = run(tmp_path / "absent", "--port", 0, cwd=tmp_path)
    assert result.returncode == 1
    assert "absent" in result.stderr.splitlines()[-1]
    assert "Traceback" not in result.stderr


def test_managed_worker_stays_up_to_report_a_failed_load(tmp_path):
    with Worker(tmp_path / "absent", env={"PIPELINE": "llm"}, wait=False) as worker:
        waited = worker.http.post("/llm", json={"messages": HELLO})
        assert waited.status_code == 500
        assert str(tmp_path) not in waited.text
        assert (worker.http.get("/health").json()["status"], worker.http.get("/ready").status_code) == (
            "ERROR",
            503,
        )


def test_ctrl_c_during_loading_ends_quietly(tiny_model):
    with Worker(tiny_model, wait=False) as worker:
        worker.process.send_signal(signal.SIGINT)
        assert worker.process.wait(60) == 0
        assert "Traceback" not in worker.log()
        assert "Ready" not in worker.log()


@pytest.mark.parametrize(
    ("command", "status"),
    [(SERVE, 0), ((sys.executable, "-m", "uvicorn", "app.main:app"), -signal.SIGTERM)],
    ids=["serve", "uvicorn"],
)
def test_sigterm_refuses_new_work_and_ends_the_rest_with_a_final_chunk(tmp_path, command, status):
    model = save_tiny_model(tmp_path, max_position_embeddings=32_768)
    with Worker(model, env={"DRAIN_SECONDS": 2}, command=command) as worker, ThreadPoolExecutor() as pool:
        whole, streamed = (
            pool.submit(worker.http.post, "/llm", json=ENDLESS | {"stream": s}) for s in (False, True)
        )
        wait_until(lambda: metric(worker, "sequences_running") == 2, "both run")
        worker.process.terminate()
        wait_until(lambda: worker.http.get("/ready").status_code == 503, "it drains")
        assert worker.http.post("/llm", json=ENDLESS).status_code == 503

        last = events(streamed.result().text)[-1]
        assert last["choices"][0]["finish_reason"] == "error"
        assert last["usage"]["completion_tokens"] > 0
        assert whole.result().status_code == 500
        assert worker.process.wait(60) == status
        assert "Traceback" not in worker.log()
