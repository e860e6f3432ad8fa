"""The README's shell examples and the API page's client, against a real worker."""

import subprocess
import sys
from pathlib import Path

import pytest

from tests.e2e.worker import ROOT, Worker
from tests.programs import require
from tests.test_docs import blocks

ADDRESS = "http://127.0.0.1:8000"


@pytest.fixture(scope="module")
def worker(tiny_model):
    with Worker(tiny_model) as running:
        yield running


def test_the_readmes_requests_get_replies(worker):
    require("curl")
    curl, chat = next(block for block in blocks(ROOT / "README.md", "sh") if "curl" in block).splitlines()
    streamed = subprocess.check_output(curl.replace(ADDRESS, worker.url), shell=True, text=True)
    assert streamed.strip().endswith("data: [DONE]")
    chat = chat.replace(".venv/bin", str(Path(sys.executable).parent))
    shown = subprocess.check_output(f"{chat} --url {worker.url} 2>&1", shell=True, text=True)
    assert "tokens" in shown


def test_the_openai_example_gets_a_reply(worker):
    names = {}
    exec(blocks(ROOT / "docs/api.md", "python")[0].replace(ADDRESS, worker.url), names)
    assert names["reply"].usage.completion_tokens > 0
