"""Compare settings, commits or peers on the same workloads, in turns. Ratios are to the first contender.

    python -m dev.bench 68bcea5 this
    python -m dev.bench this QUANTIZATION=int8 QUANTIZATION=int4 --workloads crowd perplexity
    python -m dev.bench this MODEL_ID=random:small-hybrid --workloads solo five
    python -m dev.bench http://127.0.0.1:8001 this

A contender is one argument, made of these words:

    this, or a commit   the code that serves; by default this checkout, as it is on disk
    NAME=VALUE          a setting. They start from the environment's, SPECULATION=off and CAPACITY=512
    name=VALUE          a field of each request; requests take `model=a,b,c` by turns
    a URL               a peer that is already running

It may also be a peer's command, with {port} and {model} in it, or `threads` or `transformers`.
"""

import argparse
import sys
from pathlib import Path

from dev.bench.contenders import Contender
from dev.bench.driver import compare
from dev.bench.workloads import CPU_WORKLOADS, WORKLOADS, Perplexity
from dev.servers import REFERENCE_MODEL


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("contenders", nargs="+", type=Contender.parse)
    parser.add_argument("--model", default=REFERENCE_MODEL, help="or random:NAME, from dev/bench/shapes.py")
    parser.add_argument(
        "--workloads",
        nargs="*",
        choices=WORKLOADS,
        default=list(CPU_WORKLOADS),
        metavar="NAME",
        help=f"of {', '.join(WORKLOADS)}; by default the first six, and with none only the start is measured",
    )
    parser.add_argument("--rounds", type=int, default=3, help="each starts every server anew")
    parser.add_argument("--alone", action="store_true", help="for servers that do not fit side by side")
    parser.add_argument("--text", type=Path, default=Perplexity().text, help="for `perplexity`")
    args = parser.parse_args()
    known = WORKLOADS | {"perplexity": Perplexity(args.text)}
    workloads = {name: known[name] for name in args.workloads}
    figures = compare(args.contenders, args.model, workloads, rounds=args.rounds, alone=args.alone)
    return 1 if figures.failures else 0


if __name__ == "__main__":
    sys.exit(main())
