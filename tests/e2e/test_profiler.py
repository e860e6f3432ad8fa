"""The client commands against a real worker."""

import csv
import json
import subprocess
import sys

import pytest

from tests.e2e.worker import ROOT, Worker

# The tiny model's tokens are bytes, so most are not text. These requests write only "d".
LETTERS = ("--request-parameter", "regex:d+:string", "--request-parameter", "min_tokens:8:int")


@pytest.fixture(scope="module")
def command(tiny_model):
    with Worker(tiny_model, env={"CAPACITY": 4, "AUTH_TOKEN": "secret", "SPECULATION": "off"}) as worker:

        def run(words, *more):
            server = ("--url", worker.url, "--auth-token", "secret", "--max-tokens", "8", *LETTERS)
            line = [sys.executable, "-m", "app", *words.split(), *server, *more]
            done = subprocess.run(line, cwd=ROOT, capture_output=True, text=True)
            assert done.returncode == 0, done.stdout + done.stderr
            return done

        yield run


@pytest.mark.parametrize("endpoint", ["chat", "completions", "llm"])
def test_ramp_reads_every_token_on_each_endpoint(command, endpoint, tmp_path):
    export = tmp_path / "run.json"
    options = f"--endpoint {endpoint} --periodic-concurrency-range 2:4 --request-period 4 --prompt-tokens 5"
    command(f"bench {options}", "--profile-export-file", export)
    requests = json.loads(export.read_text())["experiments"][0]["requests"]
    seen = [(r["outcome"], r["completion_tokens"], len(r["response_timestamps"])) for r in requests]
    assert seen == [("completed", 8, 8)] * 4


def test_clients_as_many_as_the_capacity_are_never_refused(command, tmp_path):
    command("bench --concurrency-range 4 --request-count 60 --prompt-tokens 5", "--csv", tmp_path / "run.csv")
    [row] = csv.DictReader((tmp_path / "run.csv").read_text().splitlines())
    assert (row["completed"], row["refused"]) == ("60", "0")


def test_calibrate_prints_the_capacity_that_it_confirmed(command):
    done = command("calibrate --min-tokens-per-second 0.01 --max-concurrency 4 --prompt-tokens 5")
    assert "CAPACITY=4 OVERLOAD_STATUS=500" in done.stdout


def test_chat_shows_the_reply_and_its_speed(command):
    done = command("chat Hello")
    assert done.stdout == "dddddddd\n"
    assert done.stderr.startswith("[8 tokens, ")
