"""Register the worker and Livepeer's SDK with one stand-in orchestrator, and compare what each sends.
Then call the worker through the SDK's client, starting with the program in docs/livepeer.md.

PYTHON is the interpreter of an environment that has `livepeer-gateway`, which needs Python 3.12.
"""

import argparse
import json
import re
import subprocess
import sys
import textwrap
import time
from collections.abc import Callable
from dataclasses import dataclass
from itertools import groupby
from pathlib import Path
from typing import Any

from dev.checks.livepeer.stand_in import SECRET, Heartbeat, Registry
from dev.ports import free_port
from dev.results import Check, conclude, say
from dev.servers import REFERENCE_MODEL, started

GUIDE = Path(__file__).parents[3] / "docs/livepeer.md"
GUIDES_ORCHESTRATOR, GUIDES_MODEL = "https://127.0.0.1:8935", "Qwen/Qwen3-8B"
PRICE, CAPACITY, LABEL, VERSION = 0.4, 4, "rack-1", "1.2.3"

_SDK_RUNNER = """
import asyncio, json, sys
from livepeer_gateway import register_runner

async def main():
    async with await register_runner(sys.argv[1], **json.loads(sys.argv[2])):
        await asyncio.to_thread(sys.stdin.read)

asyncio.run(main())
"""
_SDK_CLIENT = """
import asyncio, json, sys
from livepeer_gateway import call_runner, runner_selector
from livepeer_gateway.errors import LivepeerHTTPError

QUESTION = {"messages": [{"role": "user", "content": "Name a colour."}], "max_tokens": 12, "temperature": 0}

async def main():
    runner = (await runner_selector(orchestrators=sys.argv[1])).candidates[0]
    seen = {}
    for path in ("/v1/chat/completions", "/llm"):
        whole = await call_runner(runner.url + path, runner=runner, payload=QUESTION, timeout=300)
        stream = await call_runner(runner.url + path, payload=QUESTION | {"stream": True}, stream=True)
        async with stream:
            events = [json.loads(line[6:]) async for line in stream.aiter_lines() if line[:7] == "data: {"]
        streamed = "".join(event["choices"][0]["delta"].get("content") or "" for event in events)
        seen[path] = [whole.data["choices"][0]["message"]["content"], streamed]
    try:
        await call_runner(runner.url + "/v1/chat/completions", runner=runner, payload={"messages": []})
    except LivepeerHTTPError as error:
        seen["mistake"] = [error.status_code, error.body]
    print(json.dumps(seen))

asyncio.run(main())
"""


@dataclass(frozen=True)
class Conversation:
    """What one runner sent, from its registration to its exit."""

    steps: list[str]
    first: Heartbeat
    last_ready: Heartbeat


def wait_until(condition: Callable[[], object]) -> None:
    deadline = time.monotonic() + 60
    while not condition():
        if time.monotonic() > deadline:
            raise TimeoutError("the runner has not done what was expected of it")
        time.sleep(0.05)


def restart_orchestrator(registry: Registry) -> None:
    """With a few heartbeats before it and after."""

    def wait_for_heartbeats() -> None:
        target = len(registry.heartbeats) + 4
        wait_until(lambda: len(registry.heartbeats) >= target)

    wait_for_heartbeats()
    registry.forget()
    wait_for_heartbeats()


def take_conversation(registry: Registry) -> Conversation:
    """Ids and derived secrets differ between runners, and so does the number of heartbeats."""
    steps = []
    for path, authorization, status in registry.calls:
        secret = "orchSecret" if authorization == SECRET else "own secret"
        steps.append(f"{path.rpartition('/')[2]} with {secret}: {status}")
    ready = [beat for beat in registry.heartbeats if beat["status"] == "ready"]
    ids = {beat["runner_id"] for beat in registry.heartbeats[1:]}
    last_ready = ready[-1] | {"runner_id": f"one of {len(ids)}"}
    # The worker registers before it has loaded its model; the SDK's caller does so after.
    first = registry.heartbeats[0] | {"status": "ready"}
    registry.calls.clear()
    registry.heartbeats.clear()
    return Conversation([step for step, _ in groupby(steps)], first, last_ready)


def run_sdk_runner(python: str, registry: Registry, runner_url: str) -> Conversation:
    arguments = {
        "secret": SECRET,
        "runner_url": runner_url,
        "app": f"llm/{GUIDES_MODEL}",
        "mode": "single-shot",
        "price": PRICE,
        "capacity": CAPACITY,
        "label": LABEL,
        "version": VERSION,
    }
    command = [python, "-c", _SDK_RUNNER, registry.url, json.dumps(arguments)]
    with subprocess.Popen(command, stdin=subprocess.PIPE):  # It unregisters when its input closes.
        restart_orchestrator(registry)
    return take_conversation(registry)


def run_worker(python: str, registry: Registry, model: str, port: int) -> tuple[Conversation, list[Check]]:
    settings = {
        "ORCHESTRATOR_URL": registry.url,
        "ORCHESTRATOR_SECRET": SECRET,
        "RUNNER_URL": f"http://127.0.0.1:{port}",
        "RUNNER_PRICE": str(PRICE),
        "RUNNER_LABEL": LABEL,
        "SERVED_MODEL_NAME": GUIDES_MODEL,
        "CAPACITY": str(CAPACITY),
        "VERSION": VERSION,
    }
    command = [sys.executable, "-m", "app", "serve", model, "--host", "127.0.0.1", "--port", "{port}"]
    with started(command, "/ready", settings, port=port):
        restart_orchestrator(registry)
        calls = call_through_sdk(python, registry)
    return take_conversation(registry), calls


def call_through_sdk(python: str, registry: Registry) -> list[Check]:
    def output_of(program: str) -> str:
        command = [python, "-c", program, registry.url]
        return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout.strip()

    [example] = re.findall(r"```python\n(.*?)```", GUIDE.read_text(), re.DOTALL)
    greeting = output_of(textwrap.dedent(example).replace(GUIDES_ORCHESTRATOR, registry.url))
    checks = [Check("The guide's program", repr(greeting[:60]), "a reply", greeting not in ("", "None"))]
    seen = json.loads(output_of(_SDK_CLIENT))
    status, body = seen.pop("mistake")
    for path, (whole, streamed) in seen.items():
        checks.append(Check(f"{path}, streamed", repr(streamed), repr(whole), streamed == whole != ""))
    is_explained = status == 400 and "messages" in body
    return [*checks, Check("A client's mistake", str(status), "400, naming the field", is_explained)]


def compare(name: str, ours: dict[str, Any], theirs: dict[str, Any]) -> Check:
    say(f"{name}\n  ours:  {json.dumps(ours, sort_keys=True)}\n  SDK's: {json.dumps(theirs, sort_keys=True)}")
    differing = sorted(key for key in ours.keys() | theirs.keys() if ours.get(key) != theirs.get(key))
    return Check(f"{name}: fields that differ", ", ".join(differing) or "none", "none", not differing)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python", metavar="PYTHON")
    parser.add_argument("--model", default=REFERENCE_MODEL)
    args = parser.parse_args()
    port = free_port()
    with Registry(interval="200ms") as registry:
        theirs = run_sdk_runner(args.python, registry, f"http://127.0.0.1:{port}")
        ours, calls = run_worker(args.python, registry, args.model, port)
    checks = [
        compare("Registration", ours.first, theirs.first),
        compare("A later heartbeat", ours.last_ready, theirs.last_ready),
        Check("Calls", "; ".join(ours.steps), "; ".join(theirs.steps), ours.steps == theirs.steps),
    ]
    return conclude(checks + calls)


if __name__ == "__main__":
    sys.exit(main())
