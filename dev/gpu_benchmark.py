"""Run the `gpu` tests, then six workloads over HTTP on four models with random weights.

    python -m dev.gpu_benchmark                      on a card of 24 GB or more; writes 47 GB of models
    python -m dev.gpu_benchmark --tiny               a rehearsal, on any machine
    python -m dev.gpu_benchmark --tiny --simulated   the same on a simulated card

A peer must serve the same files, so keep them, and leave half of the card free:

    python -m dev.gpu_benchmark --folder models --only models
    vllm serve models/llama-8b --port 8001 --gpu-memory-utilization 0.45 &
    python -m dev.gpu_benchmark --folder models --peer http://127.0.0.1:8001

A peer's command is run for each model in turn: --peer 'vllm serve {model} --port {port}'.
"""

import argparse
import os
import re
import subprocess
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from importlib.util import find_spec
from pathlib import Path

from dev.results import say

ROOT = Path(__file__).parent.parent
MODELS = ("llama-8b", "llama-8b-awq", "qwen3-30b-a3b-awq", "qwen3.5-4b")
_ON_GPU = re.compile(r"mark\.gpu|def test_\w+\([^)]*\bgpu\b")  # the marker, or the fixture
_DESCRIBE = """
import torch, transformers
card = torch.cuda.get_device_name() if torch.cuda.is_available() else "No card"
print(f"{card}, torch {torch.__version__}, transformers {transformers.__version__}")
"""


def gpu_test_arguments() -> list[str]:
    """Only the files that have such tests, since the others may import packages that are missing."""
    files = sorted(str(path) for path in ROOT.glob("tests/**/test_*.py") if _ON_GPU.search(path.read_text()))
    return ["-q", "-m", "gpu", *files]


def run_gpu_tests() -> bool:
    # Their time goes to compiling kernels, so several run at once.
    workers = ["--numprocesses", "auto", "--maxprocesses", "6"] if find_spec("xdist") else []
    command = [sys.executable, "-m", "pytest", *workers, *gpu_test_arguments()]
    return subprocess.run(command, cwd=ROOT).returncode == 0


def write_model(folder: Path) -> None:
    if not (folder / "config.json").exists():
        subprocess.run([sys.executable, "-m", "dev.bench.shapes", folder.name, folder], cwd=ROOT, check=True)


def main() -> None:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("--tiny", action="store_true", help="small models and workloads; needs no GPU")
    parser.add_argument("--simulated", action="store_true", help="with --tiny, serve from a simulated card")
    parser.add_argument("--only", choices=["tests", "models", "benchmark"], help="`models` only writes them")
    parser.add_argument("--models", nargs="+", choices=MODELS, default=MODELS)
    parser.add_argument("--folder", type=Path, help="keeps the models, for a peer and for later runs")
    parser.add_argument(
        "--peer", action="append", default=[], help="a URL, or a command with {model} and {port}"
    )
    args = parser.parse_args()
    start = time.monotonic()
    os.environ.update(HF_HUB_OFFLINE="1", HF_HUB_DISABLE_PROGRESS_BARS="1")
    machine = subprocess.check_output([sys.executable, "-c", _DESCRIBE], text=True).strip()
    if not args.tiny and (args.simulated or machine.startswith("No card")):
        parser.error("the full size needs a real CUDA device; add --tiny to rehearse")
    say(machine)

    with tempfile.TemporaryDirectory() as scratch:
        parent = (args.folder or Path(scratch)).resolve()
        folders = {name: parent / (f"tiny-{name}" if args.tiny else name) for name in args.models}
        with ThreadPoolExecutor(len(folders)) as writers:  # They work while the tests run.
            writing = writers.map(write_model, [] if args.only == "tests" else folders.values())
            tests_passed = run_gpu_tests() if args.only in (None, "tests") else True
            list(writing)
        all_counted = True
        if args.only in (None, "benchmark"):
            from dev.bench.gpu_goals import benchmark  # The tests alone need no HTTP package.

            all_counted = benchmark(folders, args.peer, tiny=args.tiny, simulated=args.simulated)
    say(f"\nIt took {(time.monotonic() - start) / 60:.1f} minutes.")
    if not tests_passed:
        sys.exit("Some gpu tests failed.")
    if not all_counted:
        sys.exit("Some runs did not count.")


if __name__ == "__main__":
    main()
