"""A machine with a card may have only a checkout and a stock PyTorch image."""

import os
import subprocess
import sys

from dev.gpu_benchmark import ROOT

# The server's package needs the project installed, for its version.
MISSING = (
    "app aiohttp anthropic fastapi hypothesis openai prometheus_client pydantic_settings starlette uvicorn"
)
COLLECT = f"""
import sys
sys.modules.update(dict.fromkeys({MISSING.split()}))
import pytest
from dev.gpu_benchmark import gpu_test_arguments
sys.exit(pytest.main(["--collect-only", "-p", "no:cacheprovider", *gpu_test_arguments()]))
"""


def test_the_gpu_tests_are_collected_without_the_project_installed_or_any_http_package():
    command = [sys.executable, "-c", COLLECT]
    environment = {**os.environ, "PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"}
    collected = subprocess.run(command, cwd=ROOT, env=environment, capture_output=True, text=True)
    assert collected.returncode == 0, collected.stdout + collected.stderr
    assert "test_nccl.py::" in collected.stdout, "found by its marker"
    assert "test_cache_kinds.py::" in collected.stdout, "found by its fixture"
