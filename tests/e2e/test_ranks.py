"""A worker that starts its own ranks: what happens when one of its processes is killed."""

import json
import sys
import time

import psutil

from runner.model.parallel.agreement import LONGEST_SILENCE
from tests.e2e.worker import Worker, wait_until

SPLIT = {"TENSOR_PARALLEL_SIZE": 2, "THREADS": 1, "LOG_FORMAT": "json"}
REQUEST = {"prompt": "Once", "max_tokens": 4, "ignore_eos": True}


def rank_of(worker):
    (rank,) = psutil.Process(worker.process.pid).children()
    return rank


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_ranks_listen_on_loopback_and_one_that_dies_idle_is_an_error_within_seconds(tiny_model):
    with Worker(tiny_model, SPLIT, command=(sys.executable, "-m", "uvicorn", "app.main:app")) as worker:
        reply = worker.http.post("/v1/completions", json=REQUEST)
        assert reply.json()["usage"]["completion_tokens"] == 4
        rank = rank_of(worker)
        sockets = [*rank.net_connections(), *rank.parent().net_connections()]
        assert {each.laddr.ip.removeprefix("::ffff:") for each in sockets} == {"127.0.0.1"}
        rank.kill()
        wait_until(
            lambda: worker.http.get("/health").json()["status"] == "ERROR",
            "the worker has noticed",
            timeout=10,
        )
        refusal = worker.http.post("/v1/completions", json=REQUEST)
        assert (refusal.status_code, "rank 1 has stopped" in refusal.text) == (500, True)


def test_ranks_outlast_a_pause_and_not_even_a_frozen_one_outlives_a_killed_server(tiny_model):
    with Worker(tiny_model, SPLIT) as worker:
        assert {json.loads(line)["level"] for line in worker.log().splitlines()} == {"INFO"}
        rank = rank_of(worker)
        server = rank.parent()
        rank.suspend()
        time.sleep(1)  # The server is now waiting for a heartbeat, and a timeout on that wait would expire.
        server.suspend()
        time.sleep(LONGEST_SILENCE)
        server.resume()
        rank.resume()
        assert worker.http.post("/v1/completions", json=REQUEST).json()["usage"]["completion_tokens"] == 4

        rank.suspend()
        worker.process.kill()
        wait_until(lambda: has_ended(rank), "the rank has gone too", timeout=10)
