"""Two torchrun processes serve one model from two network namespaces, which one virtual cable joins.

It needs Linux with `unshare`, `nsenter` and `ip`. Neither namespace reaches the machine's own network, so a
model must be in the cache already.
"""

import argparse
import json
import os
import subprocess
import sys
import tempfile
import time
import urllib.error
import urllib.request
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from pathlib import Path
from typing import Any

import psutil

from dev.results import Check, conclude
from dev.servers import Server, save_tiny_model, started, worker

_ADDRESSES = ("10.0.0.1", "10.0.0.2")
_SETTINGS = {"THREADS": "1", "HF_HUB_OFFLINE": "1"}
_REQUEST = {"prompt": "Once upon a time", "max_tokens": 32, "temperature": 0, "ignore_eos": True}
_NOTICE_SECONDS = 15


def run(*words: object) -> None:
    subprocess.run(list(map(str, words)), check=True)


@contextmanager
def second_namespace() -> Iterator[list[str]]:
    """Yields what runs a command there."""
    holding = ["unshare", "--net", "cat"]
    with subprocess.Popen(holding, stdin=subprocess.PIPE, stdout=subprocess.PIPE, bufsize=0) as holder:
        assert holder.stdin
        assert holder.stdout
        holder.stdin.write(b"\n")
        holder.stdout.readline()  # It is inside by now.
        there = ["nsenter", f"--target={holder.pid}", "--net"]
        run("ip", "link", "add", "end0", "type", "veth", "peer", "name", "end1", "netns", holder.pid)
        for index, prefix in enumerate(([], there)):
            run(*prefix, "ip", "address", "add", f"{_ADDRESSES[index]}/24", "dev", f"end{index}")
            for device in ("lo", f"end{index}"):
                run(*prefix, "ip", "link", "set", device, "up")
        yield there


def torchrun(node: int, model: str) -> list[str]:
    launcher = f"-m torch.distributed.run --nnodes 2 --node-rank {node} --master-addr {_ADDRESSES[0]}"
    return [sys.executable, *launcher.split(), "-m", "app", "serve", model, "-tp", "2"]


def kill_with_children(parent: psutil.Process) -> None:
    for process in (*parent.children(), parent):
        process.kill()


def ask(server: Server, path: str, body: object = None) -> Any:
    data = None if body is None else json.dumps(body).encode()
    request = urllib.request.Request(server.url + path, data, {"Content-Type": "application/json"})
    try:
        reply = urllib.request.build_opener(urllib.request.ProxyHandler({})).open(request, timeout=120)
    except urllib.error.HTTPError as error:
        reply = error
    with reply:
        return json.load(reply)


def completion(server: Server) -> str:
    return str(ask(server, "/v1/completions", _REQUEST)["choices"][0]["text"])


def check(model: str, stack: ExitStack) -> Iterator[Check]:
    there = stack.enter_context(second_namespace())
    with worker(model, **_SETTINGS) as whole:
        expected = completion(whole)
    other = stack.enter_context(subprocess.Popen([*there, *torchrun(1, model)], env=os.environ | _SETTINGS))
    stack.callback(kill_with_children, psutil.Process(other.pid))
    server = stack.enter_context(started([*torchrun(0, model), "--port", "{port}"], "/ready", _SETTINGS))

    (rank,) = psutil.Process(other.pid).children()
    count = len({Path(f"/proc/{pid}/ns/net").readlink() for pid in (rank.pid, server.pid)})
    yield Check("Network namespaces", str(count), "2", count == 2)
    is_split = "(rank 1)" in server.log.read_text()
    yield Check("The model", "split" if is_split else "whole", "split", is_split)
    is_same = completion(server) == expected
    yield Check("The reply, beside one rank's", "the same" if is_same else "another", "the same", is_same)

    run(*there, "ip", "link", "set", "end1", "down")
    start = time.monotonic()
    status = ""
    while status != "ERROR" and time.monotonic() - start < _NOTICE_SECONDS:
        time.sleep(0.1)
        status = ask(server, "/health")["status"]
    measured = f"{status} after {time.monotonic() - start:.1f} s"
    yield Check(
        "/health, once the cable is cut", measured, f"ERROR in {_NOTICE_SECONDS} s", status == "ERROR"
    )


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", help="by default a tiny random one")
    parser.add_argument("--inside", action="store_true", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if not args.inside:
        again = [sys.executable, "-m", "dev.checks.namespaces", "--inside", *sys.argv[1:]]
        os.execvp("unshare", ["unshare", "--net", "--map-root-user", *again])
    with ExitStack() as stack:
        model = args.model or save_tiny_model(Path(stack.enter_context(tempfile.TemporaryDirectory())))
        return conclude(list(check(model, stack)))


if __name__ == "__main__":
    sys.exit(main())
