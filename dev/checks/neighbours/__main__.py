"""Run a steady stream beside each costly request, and beside the largest request that each limit allows.

    python -m dev.checks.neighbours                  a tiny model with SmolLM2's tokenizer
    python -m dev.checks.neighbours --model MODEL
    python -m dev.checks.neighbours --only grammar   the cases whose names hold that word
    python -m dev.checks.neighbours --model HuggingFaceTB/SmolVLM-256M-Instruct --only 12-megapixel

A tiny model is the harder test: as on a GPU, its speed is set by the host's work. Each case is compared with
plain requests for as many tokens, and then sent again at ten times the size.
"""

import argparse
import json
import sys
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from app.client.records import Body
from dev.checks.neighbours.cases import (
    CHAT,
    COMPLETIONS,
    CONTEXT,
    COSTLY,
    IMAGES,
    LARGEST,
    Case,
    chat,
    completion,
    large_schema,
)
from dev.checks.neighbours.watch import Seen, send, watch
from dev.results import print_table, say
from dev.servers import REFERENCE_MODEL, Server, save_seeing_model, save_tiny_model, takes_images, worker

TINY_BUDGET_BYTES, REAL_BUDGET_BYTES = 2**30, 2**32
ALLOWANCE_BYTES = 700e6
LEAST_SHARE, MOST_HEALTH_MS, MOST_GROWTH = 0.5, 100, 15
MOST_GAP_SECONDS = 1.0  # while images are read
HEADINGS = (
    "Request",
    "Answer",
    "Stream's speed",
    "Longest gap, s",
    "Slowest /health, ms",
    "Resident MB",
    "At ten times",
    "Met",
)


def ordinary(server: Server, case: Case, costly: Seen) -> Seen:
    """Plain requests that read and write as many tokens as the costly ones did."""
    bodies = []
    for body, answer in zip(case.bodies(1), costly.answers, strict=True):
        prompt, written = answer.count("prompt_tokens"), answer.count("completion_tokens")
        if prompt:
            prompts = len(body["prompt"]) if isinstance(body.get("prompt", [0])[0], list) else 1
            n = body.get("n", 1)
            plain = completion(reply=max(1, written // (prompts * n)), n=n)
            bodies.append(
                plain | {"prompt": [completion(prompt // prompts)["prompt"] for _ in range(prompts)]}
            )
    return watch(server, COMPLETIONS, bodies or [completion(8, 1)])


def measure(server: Server, case: Case, budget: int) -> tuple[list[str], bool]:
    costly = watch(server, case.path, case.bodies(1), case.leave_after)
    share = costly.tokens_per_second / ordinary(server, case, costly).tokens_per_second
    tenfold = watch(server, case.path, case.bodies(10))
    growth, limit = tenfold.seconds / costly.seconds, tenfold.answers[0].limit
    health = max(costly.health_ms, tenfold.health_ms)
    resident = max(costly.resident_bytes, tenfold.resident_bytes)
    gap = max(costly.longest_gap, tenfold.longest_gap)
    first = costly.answers[0]
    is_met = (
        (first.status < 500 or first.limit is not None)
        and share >= LEAST_SHARE
        and (case.model != "seeing" or gap < MOST_GAP_SECONDS)
        and health <= MOST_HEALTH_MS
        and resident <= budget + ALLOWANCE_BYTES
        and (limit is not None or growth <= MOST_GROWTH)
    )
    answer = " ".join(filter(None, [str(first.status or "left"), first.limit]))
    figures = [
        f"{share:.2f}",
        f"{gap:.2f}",
        f"{health:.0f}",
        f"{resident / 1e6:.0f}",
        limit or f"{growth:.1f}× the time",
    ]
    return [case.name, f"{answer} in {costly.seconds:.1f} s", *figures, "yes" if is_met else "**no**"], is_met


def wait_behind(
    server: Server, path: str, first: list[bytes], leave_after: float | None, then: bytes
) -> float:
    """The seconds that `then` takes when it is sent just after the `first`."""
    with ThreadPoolExecutor(len(first)) as clients:
        for data in first:
            clients.submit(send, server, path, data, leave_after)
        time.sleep(0.2)
        began = time.monotonic()
        send(server, path, then)
        return time.monotonic() - began


def report_waits(server: Server) -> None:
    def encoded(bodies: list[Body]) -> list[bytes]:
        return [json.dumps(body).encode() for body in bodies]

    long = encoded([completion(3000, 1) for _ in range(4)])
    (short,) = encoded([completion(2, 1)])
    say(f"A 2-token prompt behind four of 3,000: {wait_behind(server, COMPLETIONS, long, None, short):.3f} s")
    large = encoded([chat(json_schema=large_schema(246_000)) for _ in range(30)])
    (small,) = encoded([chat(1, json_schema=large_schema(200))])
    say(f"A small schema behind 30 that were left: {wait_behind(server, CHAT, large, 0.1, small):.3f} s")


def tiny_model(folder: Path, kind: str) -> str:
    if kind == "seeing":
        return save_seeing_model(folder, context=CONTEXT)
    family = "bloom" if kind == "padded" else "llama"
    return save_tiny_model(folder, family, tokenizer=REFERENCE_MODEL, context=CONTEXT)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", help="default: a tiny random one")
    parser.add_argument("--only", nargs="+", default=[""], metavar="WORD")
    args = parser.parse_args()
    cases = [case for case in (*COSTLY, *LARGEST, *IMAGES) if any(word in case.name for word in args.only)]
    results = []
    for kind in sorted({case.model for case in cases}, reverse=True):
        with tempfile.TemporaryDirectory() as folder:
            model = None if kind == "padded" else args.model
            budget = REAL_BUDGET_BYTES if model else TINY_BUDGET_BYTES
            with worker(
                model or tiny_model(Path(folder), kind),
                CAPACITY=160,
                MAX_NUM_SEQS=160,
                MAX_MODEL_LEN=CONTEXT,
                MAX_MEMORY=f"cpu={budget}",
                SPECULATION="off",
                THREADS="" if model else 1,  # A tiny model's steps are too short to share out.
            ) as server:
                if kind == "seeing" and not takes_images(server):
                    say("The model reads only text, so the cases with images are left out")
                    continue
                send(server, CHAT, json.dumps(chat(regex="a")).encode())  # the first builds the token trie
                for case in (case for case in cases if case.model == kind):
                    results.append(measure(server, case, budget))
                    say(" | ".join(results[-1][0]))
                if kind == "text":
                    report_waits(server)
    print_table(HEADINGS, [row for row, _ in results])
    return 0 if results and all(is_met for _, is_met in results) else 1


if __name__ == "__main__":
    sys.exit(main())
