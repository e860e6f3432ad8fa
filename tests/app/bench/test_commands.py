import csv
import dataclasses
import json
import signal
import socket
import subprocess
import sys
import threading
import time

import pytest
import typer
from typer.testing import CliRunner

from app.bench.commands import bench, calibrate
from app.bench.export import read_export
from app.bench.plots import PLOTS
from app.client.chat import chat
from tests.app.bench.scripted import Reply, Server, serving
from tests.app.bench.test_export import VERSION_1

cli = typer.Typer()
for command in (bench, calibrate, chat):
    cli.command()(command)


def run(server, command, *arguments, stdin=None):
    with serving(server) as url:
        words = [*command.split(), "--url", url, *map(str, arguments)]
        return CliRunner().invoke(cli, words, input=stdin, catch_exceptions=False)


def test_ramp_writes_perf_analyzers_layout_and_a_row_a_segment(tmp_path):
    server, export, table = Server(), tmp_path / "new" / "run.json", tmp_path / "run.csv"
    before = time.time_ns()
    command = (
        "bench --periodic-concurrency-range 4:8 --request-parameter max_tokens:12:int --auth-token secret"
    )
    result = run(server, command, "--profile-export-file", export, "--csv", table)
    assert result.exit_code == 0, result.output
    saved = json.loads(export.read_text())
    assert (saved["version"], saved["service_kind"], saved["endpoint"]) == (
        "1",
        "openai",
        "v1/chat/completions",
    )
    [experiment] = saved["experiments"]
    assert experiment["experiment"] == {"mode": "periodic_concurrency", "value": 8}
    assert len(experiment["requests"]) == len(server.bodies) == 8
    for request in experiment["requests"]:
        assert before < request["timestamp"] < request["response_timestamps"][0] < time.time_ns()
        assert len(request["response_timestamps"]) == len(request["response_outputs"]) == 12
        assert json.loads(request["request_inputs"]["payload"]) in server.bodies
    assert [row["level"] for row in csv.DictReader(table.read_text().splitlines())] == list("45678")
    assert "secret" not in export.read_text() + result.output


@pytest.mark.parametrize(
    ("options", "requests"),
    [("", 10), ("--concurrency-range 3:4", 28), ("--request-rate 500,900 --request-count 5", 10)],
)
def test_each_level_sends_its_count(options, requests):
    server = Server()
    assert run(server, f"bench --max-tokens 2 {options}").exit_code == 0
    assert len(server.bodies) == requests


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--periodic-concurrency-range 1:2 --request-period 0", "1 or more, not 0"),
        (
            "--periodic-concurrency-range 1:2 --request-period 33 --max-tokens 32",
            "(33) is above max_tokens (32)",
        ),
        (
            "--periodic-concurrency-range 1:2 --request-parameter max_tokens:9:int",
            "(10) is above max_tokens (9)",
        ),
        ("--concurrency-range 2 --request-rate 2", "one mode"),
        ("--request-period 4", "needs --periodic-concurrency-range"),
        ("--concurrency-range 8 --request-count 4", "too few"),
        ("--duration nan", "--duration"),
        ("--input-file missing.txt", "cannot read missing.txt"),
        ("--csv .", "is a folder"),
        (f"--compare {VERSION_1} --csv {VERSION_1}", "overwritten"),
    ],
)
def test_bad_options_are_refused_before_sending(options, message):
    server = Server()
    result = run(server, f"bench {options}")
    assert (result.exit_code, server.bodies) == (1, [])
    assert message in result.stderr


def test_failed_requests_fail_the_command_and_say_why():
    result = run(Server(lambda _: Reply(status=400, error="[bold]no such field")), "bench")
    assert result.exit_code == 1
    assert "10 × error: HTTP 400: [bold]no such field" in result.stdout


@pytest.mark.parametrize("command", ["bench", "calibrate --min-tokens-per-second 1", "chat Hello"])
def test_absent_server_is_a_message(command):
    with socket.socket() as closed:
        closed.bind(("127.0.0.1", 0))
        result = CliRunner().invoke(cli, [*command.split(), "--url", f"127.0.0.1:{closed.getsockname()[1]}"])
    assert result.exit_code == 1
    assert "is the server running?" in result.stderr


def test_report_overlays_runs_and_keeps_labels_as_text(tmp_path):
    page, table, label = tmp_path / "report.html", tmp_path / "runs.csv", r"=<script>$\oops$</script>"
    files = ("--compare", VERSION_1, "--html", page, "--csv", table, "--plot-dir", tmp_path)
    assert run(Server(), "bench --max-tokens 3", "--label", label, *files).exit_code == 0
    html = page.read_text()
    assert html.count("<table>") == 2
    assert html.count("src=") == html.count('src="data:image/png') == len(list(tmp_path.glob("*.png"))) == 5
    assert "<script" not in html
    assert [row["run"] for row in csv.DictReader(table.read_text().splitlines())] == ["old", f"'{label}"]


def test_saved_runs_are_shown_without_a_server():
    result = CliRunner().invoke(cli, ["bench", "--compare", str(VERSION_1)])
    assert result.exit_code == 0
    assert "500/500/500" in result.stdout


def test_ctrl_c_keeps_what_was_measured_and_torch_is_never_imported(tmp_path):
    third = threading.Event()

    def script(number):
        if number == 2:
            third.set()
        return Reply(stall=number == 2)

    program = (
        "import sys, typer; sys.modules['torch'] = None; import app.bench.commands as c; typer.run(c.bench)"
    )
    with serving(Server(script)) as url:
        process = subprocess.Popen(
            [sys.executable, "-c", program, "--url", url, "--profile-export-file", tmp_path / "run.json"],
            preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),  # A background job ignores it.
        )
        assert third.wait(60)
        process.send_signal(signal.SIGINT)
        assert process.wait(60) == 130
    requests = json.loads((tmp_path / "run.json").read_text())["experiments"][0]["requests"]
    assert [request["outcome"] for request in requests] == ["completed", "completed", "interrupted"]


def test_calibrate_prints_entries_to_paste():
    command = "calibrate --min-tokens-per-second 0.5 --max-concurrency 3 --max-tokens 3 --auth-token secret"
    result = run(Server(lambda _: Reply(gap=0.02)), command)
    assert result.exit_code == 0, result.output
    _, promise, live, fixed, external = (part.split("\n", 1)[-1] for part in result.stdout.split("\n\n"))
    assert (promise, fixed) == ("CAPACITY=3 MIN_TOKENS_PER_SECOND=0.5", "CAPACITY=3 OVERLOAD_STATUS=500")
    [runner], [entry] = json.loads(live)["runners"], json.loads(external)
    assert (runner["capacity"], runner["mode"], runner["app"]) == (3, "single-shot", "llm/scripted")
    assert runner["health_url"] == f"{entry['url']}/ready"
    assert (entry["capacity"], entry["model_id"], entry["token"]) == (3, "scripted", "<AUTH_TOKEN>")


def test_chat_sends_the_conversation_so_far_until_reset():
    server = Server(lambda number: Reply(responses=2, text=f"{number}\x1b"))
    result = run(server, "chat --system Brief", stdin="One\n\nTwo\n/reset\nThree\n/exit\nUnsent\n")
    said = [[message["content"] for message in body["messages"]] for body in server.bodies]
    assert said == [["Brief", "One"], ["Brief", "One", "0\x1b0\x1b", "Two"], ["Brief", "Three"]]
    assert result.stdout == "00\n11\n22\n"
    assert result.stderr.count("[2 tokens, ") == 3


def test_chat_sends_images_with_the_first_message_and_keeps_them_in_the_history(tmp_path):
    (tmp_path / "a.png").write_bytes(b"one")
    (tmp_path / "b.JPG").write_bytes(b"two")
    server = Server()
    run(server, f"chat --image {tmp_path}/a.png --image {tmp_path}/b.JPG", stdin="What?\nAnd?\n")
    first, _, second = server.bodies[-1]["messages"]
    urls = [part["image_url"]["url"] for part in first["content"][:2]]
    assert urls == ["data:image/png;base64,b25l", "data:image/jpeg;base64,dHdv"]
    assert (first["content"][2], second["content"]) == ({"type": "text", "text": "What?"}, "And?")
    result = run(Server(), f"chat Hello --image {tmp_path}/absent.png")
    assert (result.exit_code, "cannot read the image" in result.output) == (1, True)


def test_chat_reports_a_reply_that_was_cut_off():
    result = run(Server(lambda _: Reply(responses=2, ending=[])), "chat Hello")
    assert (result.exit_code, result.stdout) == (1, "aa\n")
    assert "without its final event" in result.stderr


def test_a_run_of_errors_gets_a_sentence_in_place_of_empty_plots(tmp_path):
    server = Server(lambda _: Reply(status=500, error="broken"))
    run(server, "bench --request-count 2", "--html", tmp_path / "report.html", "--plot-dir", tmp_path)
    assert "Too few requests produced tokens" in (tmp_path / "report.html").read_text()
    assert [path.name for path in tmp_path.glob("*.png")] == ["timeline.png"]


def test_long_labels_that_differ_at_their_ends_are_told_apart_in_a_legend():
    def drawn(end):
        return PLOTS[0].png([dataclasses.replace(read_export(VERSION_1), label="long/" * 12 + end)])

    assert drawn("int8") == drawn("int8") != drawn("int4")
