"""What a crowd that mixes four LoRA adapters and the base model keeps of the base model's throughput.

    python -m dev.bench.adapters
    python -m dev.bench.adapters --rank 64 --workloads solo five crowd

The adapters are random, and each changes every linear layer. "Unused" has them loaded, but asks for none.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from pathlib import Path

from dev.bench.contenders import ROOT, Contender
from dev.bench.driver import compare
from dev.bench.workloads import WORKLOADS
from dev.servers import REFERENCE_MODEL

_NAMES = ("first", "second", "third", "fourth")
_BASE_MODEL = ""  # as a request's `model`
_SAVE_ADAPTERS = """
import pathlib, sys, tests.adapters
model, rank, *folders = sys.argv[1:]
for seed, folder in enumerate(folders):
    tests.adapters.save_lora(pathlib.Path(folder), model, int(rank), seed=seed)
"""


def save_adapters(scratch: Path, model: str, rank: int) -> dict[str, str]:
    """Their folders by name. A child writes them, so that this process holds no torch."""
    folders = {name: str(scratch / name) for name in _NAMES}
    command = [sys.executable, "-c", _SAVE_ADAPTERS, model, str(rank), *folders.values()]
    subprocess.run(command, cwd=ROOT, check=True)
    return folders


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=REFERENCE_MODEL)
    parser.add_argument("--rank", type=int, default=16)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["crowd"], metavar="NAME")
    parser.add_argument("--rounds", type=int, default=3, help="each starts every server anew")
    parser.add_argument("--alone", action="store_true", help="for servers that do not fit side by side")
    args = parser.parse_args()
    workloads = {name: WORKLOADS[name] for name in args.workloads}
    with tempfile.TemporaryDirectory() as scratch:
        settings = {"LORA_MODULES": json.dumps(save_adapters(Path(scratch), args.model, args.rank))}
        contenders = [
            Contender("No adapters"),
            Contender("Unused", settings=settings),
            Contender("Mixed", settings=settings, fields={"model": ",".join([*_NAMES, _BASE_MODEL])}),
        ]
        figures = compare(contenders, args.model, workloads, rounds=args.rounds, alone=args.alone)
    return 1 if figures.failures else 0


if __name__ == "__main__":
    sys.exit(main())
