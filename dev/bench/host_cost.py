"""The server's processor time for a streamed token, over HTTP, when a simulated card does the arithmetic.

    python -m dev.bench.host_cost 68bcea5 this

The time that simulating takes is left out, and the card's clock stops for it. What remains of a simulated
launch, torch's call into Python, counts as a real launch would. Each commit runs on its own dev/card.
Use a quiet machine: a server that is held up writes fewer tokens at a time, and so spends more on each.
"""

import argparse
import sys
from dataclasses import replace

from dev.bench.contenders import Contender
from dev.bench.driver import compare
from dev.bench.workloads import Load

_STEP_MS = 10.3  # measured on an H100, for Llama-3.1-8B's shape in bfloat16 and 64 streams


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("contenders", nargs="+", type=Contender.parse, help="as for dev.bench")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--streams", type=int, default=64)
    parser.add_argument("--tokens", type=int, default=1000, help="of each stream")
    parser.add_argument("--step-ms", type=float, default=_STEP_MS)
    parser.add_argument("--top-p", action="store_true", help="sample with top-p 0.9, not greedily")
    args = parser.parse_args()
    settings = {
        "MAX_NUM_SEQS": str(args.streams),
        "MAX_NUM_BATCHED_TOKENS": "256",
        "MAX_MODEL_LEN": str(args.tokens + 16),
        "DTYPE": "float32",
        "OMP_NUM_THREADS": "1",  # or the simulation's arithmetic would leave threads spinning
    }
    contenders = []
    for contender in args.contenders:
        own = settings | contender.settings
        contenders.append(replace(contender, settings=own, card_step_seconds=args.step_ms / 1000))
    load = Load(args.streams, args.streams, (4, 4), (args.tokens, args.tokens), sampled=args.top_p)
    figures = compare(
        contenders, "random:tiny-llama-8b", {f"{args.streams} streams": load}, rounds=args.rounds
    )
    return 1 if figures.failures else 0


if __name__ == "__main__":
    sys.exit(main())
