"""How each coding agent is pointed at a worker, with telemetry and updates off, and which tools it runs."""

import json
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

KEY = "scripted-key"
TASK = "Qtask"  # in each question
SECRET = "Qsecret"  # in notes.txt, so the model sees it only through a tool
ANSWER = "The round trip is complete."


@dataclass(frozen=True)
class CodingAgent:
    command: Sequence[str]  # the question is added to it
    configure: Callable[[Path, str], dict[str, str]]  # from its home and the worker's URL, its variables
    calls: dict[str, tuple[str, dict[str, Any]]]  # for each cue, the tool to call, and its arguments
    sessions: int = 1


def _configure_codex(home: Path, url: str) -> dict[str, str]:
    (home / ".codex").mkdir()
    (home / ".codex/config.toml").write_text(f"""
model_provider = "llm-runner"
check_for_update_on_startup = false
analytics.enabled = false
feedback.enabled = false
features.plugins = false

[model_providers.llm-runner]
name = "llm-runner"
base_url = "{url}/v1"
env_key = "AUTH_TOKEN"
""")
    return {"AUTH_TOKEN": KEY}


def _configure_claude_code(home: Path, url: str) -> dict[str, str]:
    off = ("CLAUDE_CODE_DISABLE_NONESSENTIAL_TRAFFIC", "DISABLE_AUTOUPDATER", "DISABLE_TELEMETRY")
    return {"ANTHROPIC_BASE_URL": url, "ANTHROPIC_API_KEY": KEY, **dict.fromkeys(off, "1")}


def _configure_opencode(home: Path, url: str) -> dict[str, str]:
    provider = {
        "npm": "@ai-sdk/openai-compatible",
        "options": {"baseURL": f"{url}/v1", "apiKey": KEY},
        "models": {"local": {}},
    }
    config = {"model": "llm-runner/local", "provider": {"llm-runner": provider}}
    (home / "opencode.json").write_text(json.dumps(config | {"enabled_providers": ["llm-runner"]}))
    off = ("AUTOUPDATE", "DEFAULT_PLUGINS", "LSP_DOWNLOAD", "MODELS_FETCH", "SHARE")
    variables = {f"OPENCODE_DISABLE_{name}": "1" for name in off}
    return variables | {"OPENCODE_CONFIG": str(home / "opencode.json"), "npm_config_offline": "true"}


_CODEX = ("codex", "exec", "--skip-git-repo-check")
_READ_IN_JAVASCRIPT = "text(await tools.exec_command({cmd: 'cat notes.txt'}))"
AGENTS = {
    # For its own default model, Codex offers one custom tool that runs a program.
    "codex": CodingAgent(_CODEX, _configure_codex, {TASK: ("exec", {"input": _READ_IN_JAVASCRIPT})}),
    # For any other, it offers functions, namespaces of them, and a hosted tool.
    "codex-named": CodingAgent(
        (*_CODEX, "--model", "local"),
        _configure_codex,
        {TASK: ("get_goal", {}), "remainingTokens": ("exec_command", {"cmd": "cat notes.txt"})},
    ),
    # It reads a screenshot, loads a deferred tool, and then reads the notes.
    "claude": CodingAgent(
        ("claude", "--print"),
        _configure_claude_code,
        {
            TASK: ("Read", {"file_path": "screenshot.png"}),
            "this model reads only text": ("ToolSearch", {"query": "select:CronList", "max_results": 1}),
            "You can now call it": ("CronList", {}),
            "No scheduled jobs": ("Read", {"file_path": "notes.txt"}),
        },
        sessions=2,
    ),
    "opencode": CodingAgent(
        ("opencode", "run"), _configure_opencode, {TASK: ("read", {"filePath": "notes.txt"})}
    ),
}
