"""Run schemathesis against openapi.yaml on a running worker. A short context keeps its replies short:

ADMIN_TOKEN=fuzz SLOT_SAVE_PATH=/tmp/slots llm-runner serve MODEL --max-model-len 96 &
python dev/checks/fuzz.py --token fuzz --examples 1000

Give it no room for adapters, or it would ask the hub for each random `lora_path`.
"""

import argparse
import subprocess
import sys
import tempfile
from pathlib import Path

SCHEMA = Path(__file__).resolve().parents[2] / "openapi.yaml"
CHECKS = "not_a_server_error,status_code_conformance,content_type_conformance,response_schema_conformance"


def fuzz(url: str, *, token: str | None, examples: int, seed: int, phases: str) -> int:
    """Send one request at a time, so that the gate never refuses and any 5xx is a fault."""
    command = [sys.executable, "-m", "schemathesis.cli", "run", str(SCHEMA), "--url", url, "--checks", CHECKS]
    command += ["--phases", phases, "--max-examples", str(examples), "--seed", str(seed), "--workers", "1"]
    command += ["--suppress-health-check", "all", "--request-timeout", "120"]
    if token:
        command += ["--header", f"Authorization: Bearer {token}"]
    with tempfile.TemporaryDirectory() as scratch:  # for the caches that it leaves behind
        return subprocess.run(command, cwd=scratch, check=False).returncode


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--url", default="http://127.0.0.1:8000", help="a worker that nobody else is using")
    parser.add_argument("--token", help="its ADMIN_TOKEN, to reach the slots too")
    parser.add_argument("--examples", type=int, default=1000, help="requests to each route")
    parser.add_argument("--seed", type=int, default=1)
    sys.exit(fuzz(**vars(parser.parse_args()), phases="examples,coverage,fuzzing"))


if __name__ == "__main__":
    main()
