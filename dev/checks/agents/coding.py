"""Run one coding agent in a scratch home, against a scripted model, and read the worker's log."""

import json
import os
import subprocess
import tempfile
from pathlib import Path
from typing import Any

from PIL import Image
from transformers import AutoTokenizer

from dev.checks.agents.programs import AGENTS, ANSWER, KEY, SECRET, TASK, CodingAgent
from dev.checks.agents.scripted import save_scripted_model
from dev.results import Check, say
from dev.servers import REFERENCE_MODEL, Server, worker

# Claude Code's billing line depends on the question, so each session has its own.
_QUESTIONS = (f"What do my notes say? {TASK}", f"Please sum up the notes for me. {TASK}")
_WANTED_CACHED = 0.9
_SECONDS_A_SESSION = 120


def check_coding_agent(name: str, programs: Path, chat_template: Path | None) -> list[Check]:
    agent = AGENTS[name]
    settings: dict[str, object] = {"AUTH_TOKEN": KEY, "SERVED_MODEL_NAME": "*", "LOG_FORMAT": "json"}
    if chat_template:
        settings["CHAT_TEMPLATE"] = chat_template
    with tempfile.TemporaryDirectory() as folder:
        scratch = Path(folder)
        tokenizer = AutoTokenizer.from_pretrained(REFERENCE_MODEL)
        model = save_scripted_model(scratch / "model", tokenizer, _script(agent))
        project = _make_project(scratch / "project")
        with worker(str(model), **settings) as server:
            variables = _variables(agent, scratch, programs, server.url)
            checks = []
            for number, question in enumerate(_QUESTIONS[: agent.sessions], 1):
                say(f"Running {name}, session {number}")
                earlier = len(_requests(server))
                output = _run([*agent.command, question], project, variables)
                requests = _requests(server)[earlier:]
                checks += _judge(f"{name}, session {number}", output, requests, is_first=number == 1)
    return checks


def _script(agent: CodingAgent) -> dict[str, str]:
    script = {}
    for step, (cue, (tool, arguments)) in enumerate(agent.calls.items()):
        call = json.dumps({"name": tool, "arguments": arguments})
        script[cue] = f"<think>\nStep {step}.\n</think>\n\n<tool_call>\n{call}\n</tool_call>"
    return script | {SECRET: f"<think>\nI have the notes.\n</think>\n\n{ANSWER}"}


def _make_project(folder: Path) -> Path:
    folder.mkdir()
    (folder / "notes.txt").write_text(f"{SECRET}\n")
    Image.new("RGB", (64, 48), "teal").save(folder / "screenshot.png")
    return folder


def _variables(agent: CodingAgent, scratch: Path, programs: Path, url: str) -> dict[str, str]:
    """The agent's whole environment, so that it finds none of the user's settings or keys."""
    home, temporary = scratch / "home", scratch / "tmp"
    home.mkdir()
    temporary.mkdir()
    path = f"{programs}{os.pathsep}{os.environ['PATH']}"
    return {"PATH": path, "HOME": str(home), "TMPDIR": str(temporary), **agent.configure(home, url)}


def _run(command: list[str], project: Path, variables: dict[str, str]) -> str:
    """The agent's output. One that has not seen a tool's result calls it again, until its time is up."""
    limited = ["timeout", "--kill-after=5", str(_SECONDS_A_SESSION), *command]
    done = subprocess.run(
        limited, cwd=project, env=variables, stdin=subprocess.DEVNULL, capture_output=True, text=True
    )
    if done.returncode or ANSWER not in done.stdout:
        say(done.stderr[:2000] + done.stdout[:2000])
    return done.stdout


def _requests(server: Server) -> list[dict[str, Any]]:
    """The log's line for each POST so far."""
    lines = [json.loads(line) for line in server.log.read_text().splitlines() if line.startswith("{")]
    return [line for line in lines if line.get("method") == "POST"]


def _judge(session: str, output: str, requests: list[dict[str, Any]], *, is_first: bool) -> list[Check]:
    refused = sum(request["status"] != 200 for request in requests)
    answered = "the answer" if ANSWER in output else "no answer"
    outcome, wanted = f"{answered}, {refused} refused", "the answer, 0 refused"
    checks = [Check(f"{session}: round trip", outcome, wanted, outcome == wanted)]

    longest = max((request.get("prompt_tokens", 0) for request in requests), default=0)
    turns = [each for each in requests if each.get("prompt_tokens", 0) > longest / 2]  # not those for a title
    for number, turn in enumerate(turns, 1):
        if is_first and number == 1:
            continue
        share = turn["cached_tokens"] / turn["prompt_tokens"]
        measured = f"{share:.1%} of {turn['prompt_tokens']:,}"
        checks.append(
            Check(
                f"{session}: turn {number} cached", measured, f"{_WANTED_CACHED:.0%}", share >= _WANTED_CACHED
            )
        )
    return checks
