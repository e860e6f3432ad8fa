"""Check torch, CUDA, each device and bitsandbytes, and whether a named model fits.

    python dev/check_torch_cuda.py [MODEL]

`llm-runner check` does the same with the worker's settings. This needs only the library's own packages.
"""

import argparse
import sys
from pathlib import Path
from typing import get_args


def main() -> int:
    sys.path.insert(0, str(Path(__file__).resolve().parents[1]))  # so that a bare checkout will do
    from runner import check_machine
    from runner.options import Quantization

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("model", nargs="?", help="a hub id or a folder")
    parser.add_argument("--quantization", choices=get_args(Quantization), default="none")
    arguments = parser.parse_args()

    findings = check_machine(arguments.model, quantization=arguments.quantization)
    for finding in findings:
        print(f"{'ok  ' if finding.ok else 'FAIL'}  {finding.name}: {finding.detail}")
    return 0 if all(finding.ok for finding in findings) else 1


if __name__ == "__main__":
    sys.exit(main())
