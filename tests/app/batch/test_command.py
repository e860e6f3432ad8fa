import json
import signal
import subprocess
import sys
import tracemalloc

import pytest
from typer.testing import CliRunner

from app.batch.results import open_results
from app.batch.rows import Row
from app.cli import cli
from app.client.prompt_file import read_entries
from dev.ports import free_port
from tests.app.server import HELLO, LETTERS, metric
from tests.e2e.worker import ROOT, wait_until

QUICK = ["--max-tokens", "4", "--temperature", "0", "--request-parameter", "regex:[a-z]{4000}:string"]


@pytest.fixture
def files(tmp_path):
    return tmp_path / "in.jsonl", tmp_path / "out.jsonl"


def write(path, rows):
    path.write_text("".join(f"{row if isinstance(row, str) else json.dumps(row)}\n" for row in rows))


def batch(files, *words):
    return CliRunner().invoke(cli, ["batch", *map(str, (*files, *QUICK, *words))], catch_exceptions=False)


def results(files):
    return [json.loads(line) for line in files[1].read_text().splitlines()]


def test_every_kind_of_row_gets_its_result_in_order_and_a_bad_one_its_error(server, files):
    completion = {"model": "tiny", "prompt": "a", "max_tokens": 2, "stream": True}
    rows = [
        {"prompt": "Hello", "id": 7, "max_tokens": 200, "model": "what wrote this row"},
        '{"prompt": "cut',
        {"custom_id": "c", "method": "POST", "url": "/v1/completions", "body": completion},
        {"question": "?"},
        {"custom_id": "d", "url": "/slots/0?action=erase", "body": {}},
        {"messages": HELLO, "temperature": -1},
        {"custom_id": "e", "body": {"model": "gpt-4o", "messages": HELLO}},
        '"Hello"',
    ]
    write(files[0], rows)
    run = batch(files, "--url", server.url)

    found = results(files)
    assert (run.exit_code, [each["row"] for each in found]) == (1, list(range(1, 9)))
    assert "8 of 8 rows done, 5 failed" in run.output
    assert [each["custom_id"] for each in found] == [7, None, "c", None, "d", None, "e", None]
    codes = [each["error"] and each["error"]["code"] for each in found]
    assert codes == [None, "invalid_row", None, "invalid_row", "invalid_row", "http_400", "http_404", None]
    assert found[1]["error"]["message"].startswith("line 2: not valid JSON")
    direct = server.http.post("/llm", json={"messages": HELLO, "max_tokens": 4, "temperature": 0, **LETTERS})
    assert found[7]["text"] == found[0]["text"][:4] == direct.json()["choices"][0]["message"]["content"]
    assert [found[row]["response"]["body"]["usage"]["completion_tokens"] for row in (0, 2)] == [200, 2]

    write(files[1], [each for each in found if each["row"] != 7])  # deleting a line has its row run again
    batch(files, "--url", server.url, "--model", "tiny")
    again = results(files)
    assert (again[6]["text"], again[:6]) == (found[7]["text"], found[:6])


@pytest.mark.parametrize(
    ("url", "body"),
    [
        ("/v1/responses", {"input": "Hello"}),
        ("/v1/messages", {"messages": HELLO}),
        ("/llm", {"messages": HELLO}),
    ],
)
def test_every_routes_reply_gives_its_text(server, files, url, body):
    write(files[0], [{"url": url, "body": body}, '"Hello"'])
    assert batch(files, "--url", server.url).exit_code == 0
    routed, plain = results(files)
    assert (routed["text"], len(plain["text"])) == (plain["text"], 4)


def test_a_file_as_people_save_it_gives_the_same_results(server, files):
    def outcome(text, **how):
        files[0].write_text(text, **how)
        files[1].unlink(missing_ok=True)
        assert batch(files, "--url", server.url).exit_code == 0
        return [
            (each["id"], each["row"], each["text"], each["response"]["body"]["usage"]["prompt_tokens"])
            for each in results(files)
        ]

    clean = '{"prompt": "Café\u2028?"}\n'
    clean += '{"custom_id": "b", "body": {"messages": [{"role": "user", "content": "שלום"}]}}\n'
    expected = outcome(clean, encoding="utf-8")
    for encoding in ("utf-8-sig", "utf-16"):
        assert (
            outcome("\n" + clean.replace("\n", "\n \n").rstrip(), encoding=encoding, newline="\r\n")
            == expected
        )


def test_the_gate_is_kept_full_and_refusals_are_waited_out(server, files, monkeypatch):
    taken, take = [], server.worker.gate.take
    monkeypatch.setattr(
        server.worker.gate,
        "take",
        lambda *given: (take(*given), taken.append(server.worker.gate.in_flight))[0],
    )
    refusals = metric(server, 'refusals_total{reason="capacity"}')
    write(files[0], [{"prompt": str(number), "max_tokens": 60} for number in range(12)])
    assert batch(files, "--url", server.url).exit_code == 0
    assert (max(taken), metric(server, 'refusals_total{reason="capacity"}')) == (4, refusals)

    write(files[0], [{"prompt": str(number), "max_tokens": 30, "n": 1 + number % 4} for number in range(12)])
    files[1].unlink()
    assert batch(files, "--url", server.url, "--concurrency", 9).exit_code == 0
    assert [len(each["response"]["body"]["choices"]) for each in results(files)] == [1, 2, 3, 4] * 3
    assert metric(server, 'refusals_total{reason="capacity"}') > refusals


def test_after_a_kill_no_row_is_lost_or_repeated(server, files):
    write(
        files[0],
        [{"prompt": str(number), "id": number, "max_tokens": 1 + number % 9} for number in range(150)],
    )
    command = [sys.executable, "-m", "app", "batch", *files, "--url", server.url, *QUICK]
    with subprocess.Popen(command, cwd=ROOT) as process:
        wait_until(lambda: files[1].exists() and files[1].read_bytes().count(b"\n") > 10, "some are done")
        process.send_signal(signal.SIGSTOP)
        assert "another batch is writing" in batch(files, "--url", server.url).output
        process.kill()
    kept = files[1].read_text().splitlines()
    assert len(kept) < 150
    files[1].write_text("\n".join(kept)[:-20])  # as if the kill had come in mid-line

    assert f"Resuming: {len(kept) - 1} of 150" in batch(files, "--url", server.url).output
    assert [each["custom_id"] for each in results(files)] == list(range(150))
    assert set(kept[:-1]) < set(files[1].read_text().splitlines())


@pytest.mark.parametrize("kept", [[0, 1], [2, 0]])
@pytest.mark.parametrize("separators", [(", ", ": "), (",", ":")])
def test_an_output_saved_with_a_bom_and_no_last_newline_resumes(server, files, kept, separators):
    write(files[0], ['"a"', '"b"', '"c"'])
    batch(files, "--url", server.url)
    first = results(files)
    files[1].write_text(
        "\r\n".join(json.dumps(first[row], separators=separators) for row in kept), "utf-8-sig"
    )
    assert "Resuming: 2 of 3" in batch(files, "--url", server.url).output
    found = [json.loads(line) for line in files[1].read_text("utf-8-sig").splitlines()]
    assert [each["row"] for each in found] == [1, 2, 3]
    assert [found[row] for row in kept] == [first[row] for row in kept]


@pytest.mark.parametrize(
    "text",
    [
        '{"prompt": "cut\n  {"prompt": "a"}\n\t"b"\n',
        '{"prompt": "no comma"\n  "n": 2}\n"a"\n"b"',
        '{"id": 1,\n  {"n": 1, "prompt": "a"}\n  {\n    "prompt": "b"\n  }\n',
        '{\n  "messages": [\n    {"role": "user", "content": oops},\n    {"role": "user", "content": [\n'
        '      {"type": "text", "text": "x"}]}\n  ]\n}\n"a"\n"b"',
        '[\n  {\n    "prompt": oops\n  },\n  {\n    "prompt": "a"\n  },\n  "b"\n]\n',
    ],
)
def test_a_broken_row_costs_one_error_and_no_other_row(files, text):
    files[0].write_text(text)
    broken, *good = read_entries(files[0])
    assert broken.fault.startswith("not valid JSON")
    assert [entry.fields()["prompt"] for entry in good] == ["a", "b"]


def test_an_array_that_was_cut_between_two_rows_ends_in_an_error(files):
    files[0].write_text('[\n  "a",\n  "b",\n')
    assert [bool(entry.fault) for entry in read_entries(files[0])] == [False, False, True]


def test_no_file_is_spoilt_by_a_wrong_command(server, files):
    write(files[0], ['"a"', '"b"'])
    assert "cannot reach" in batch(files, "--url", f"127.0.0.1:{free_port()}").output
    assert "--dtype is for a model" in batch(files, "--url", server.url, "--dtype", "half").output
    assert batch(files, "--url", server.url).exit_code == 0
    done = files[1].read_bytes()
    for rows, message in ((['"a"', '"c"', '"d"'], "row 2 (line 2) is not the same"), (['"a"'], "ends at 1")):
        write(files[0], rows)
        assert message in batch(files, "--url", server.url).output
    assert "is the input" in batch((files[0], files[0]), "--url", server.url).output
    assert "is not a result" in batch(files[::-1], "--url", server.url).output
    assert (files[0].read_text(), files[1].read_bytes()) == ('"a"\n', done)


def test_it_starts_a_model_of_its_own(long_model, files, caplog):
    for name in ("app", "app.requests", "runner"):
        caplog.set_level("NOTSET", name)  # so that the levels that it sets are put back
    write(files[0], [{"body": {"model": "gpt-4o", "messages": HELLO}}])
    run = batch(files, "--model", long_model, "--kv-cache-bytes", "16MiB", "--max-model-len", "2k")
    assert (run.exit_code, results(files)[0]["response"]["body"]["model"]) == (0, "tiny")


def test_memory_does_not_grow_with_the_file(files):
    def peak(count):
        write(files[0], ({"prompt": f"{number:0200}"} for number in range(count)))
        files[1].unlink(missing_ok=True)
        tracemalloc.start()
        for _ in ("run", "resume"):
            with open_results(files[1]) as kept:
                for number, entry in enumerate(read_entries(files[0]), 1):
                    if not kept.has(row := Row(count + 1 - number, entry)):
                        kept.add(row.failed("code", "message"))
                kept.put_in_order()
        _, most = tracemalloc.get_traced_memory()
        tracemalloc.stop()
        assert [each["row"] for each in results(files)] == list(range(1, count + 1))
        return most

    assert peak(5000) < peak(1000) + 100_000
