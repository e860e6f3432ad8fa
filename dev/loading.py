"""The time until a model is ready, and the peak of memory on the way, each in a new process.

With --baseline, another checkout loads the same files in the same run, with this Python.
"""

import argparse
import json
import subprocess
import sys
import time
from pathlib import Path
from typing import get_args

from dev.results import print_table, say
from runner import download_model
from runner.checkpoint.storage.files import weight_files
from runner.options import Quantization

_GIB = 2**30
_PROGRAM = """
import json, resource, sys
from runner import LLMPipeline
llm = LLMPipeline(sys.argv[1], quantization=sys.argv[2])
peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss * 1024
print(json.dumps([llm.info.weight_bytes, peak]), flush=True)
"""


def load(checkout: Path, model: Path, quantization: str) -> tuple[float, int, int]:
    """Seconds from the start of Python, the bytes of the weights, and the most bytes that were resident."""
    command = [sys.executable, "-c", _PROGRAM, str(model), quantization]
    start = time.monotonic()
    with subprocess.Popen(command, cwd=checkout, stdout=subprocess.PIPE) as process:
        assert process.stdout is not None
        weights, peak = json.loads(process.stdout.readline())
        return time.monotonic() - start, weights, peak


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM3-3B")
    parser.add_argument("--quantization", nargs="+", default=["none"], choices=get_args(Quantization))
    parser.add_argument("--baseline", type=Path, help="a checkout, which loads with the first quantisation")
    args = parser.parse_args()

    model, here = download_model(args.model, progress=False).resolve(), Path(__file__).parents[1]
    for path in weight_files(model):  # so that every load finds them in the page cache
        with path.open("rb") as file:
            while file.read(2**24):
                pass
    cases = [("baseline", args.baseline, args.quantization[0])] if args.baseline else []
    cases += [("this checkout", here, quantization) for quantization in args.quantization]
    results = []
    for name, checkout, quantization in cases:
        results.append(load(checkout, model, quantization))
        say(f"{name}, {quantization}: {results[-1][0]:.1f} s")
    print_table(
        ("Code", "Quantisation", "Ready after, s", "Weights, GiB", "Peak, GiB", "Peak - weights, GiB"),
        [
            [name, f"`{quantization}`", f"{seconds:.1f} ({seconds / results[0][0]:.2f}×)"]
            + [f"{size / _GIB:.2f}" for size in (weights, peak, peak - weights)]
            for (name, _, quantization), (seconds, weights, peak) in zip(cases, results, strict=True)
        ],
    )


if __name__ == "__main__":
    main()
