"""One stream on two ranks of one core each, against one such rank, and the memory that each rank takes."""

import argparse
import os
import sys
from functools import partial

import psutil

from dev.results import Check, conclude, say
from dev.timing import fixed_length, fresh_prompt, in_turn, seconds, throughput
from runner import LLMPipeline

_GIB = 2**30


def pin(process: psutil.Process, core: int) -> None:
    """Threads that start later take their parent's core."""
    for thread in process.threads():
        os.sched_setaffinity(thread.id, {core})


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-1.7B-Instruct")
    parser.add_argument("--quantization", default="none")
    parser.add_argument("--tokens", type=int, default=32)
    parser.add_argument("--rounds", type=int, default=3)
    args = parser.parse_args()
    load = partial(LLMPipeline, args.model, threads=1, speculation="off", quantization=args.quantization)

    own, cores = psutil.Process(), sorted(os.sched_getaffinity(0))
    empty = own.memory_info().rss  # with torch imported
    with load(tensor_parallel_size=2) as two:
        if len(two.info.device_map) < 2:
            sys.exit("The model was not split.")
        ranks = [own, *own.children()]
        grown = [rank.memory_info().rss - empty for rank in ranks]
        with load() as one:
            for rank, core in zip(ranks, cores, strict=False):
                pin(rank, core)
            prompt, params = one.tokenize("The three largest rivers of Europe are"), fixed_length(args.tokens)
            agree = one.generate(prompt, params).token_ids == two.generate(prompt, params).token_ids
            writing = in_turn(args.rounds, *(partial(throughput, it, [prompt], params) for it in (one, two)))
            reading = [seconds(partial(it.generate, fresh_prompt(128), fixed_length(1))) for it in (one, two)]
            whole = one.info.weight_bytes

    say(f"Tokens a second: {writing[0]:.2f} on one rank, {writing[1]:.2f} on two; the same ones: {agree}")
    say(f"A prompt of 128 tokens: {reading[0]:.2f} s on one rank, {reading[1]:.2f} s on two")
    say(f"Weights: {whole / _GIB:.2f} GiB whole; {two.info.device_map}")
    gain = writing[1] / writing[0]
    checks = [Check("One stream", f"{gain:.2f} times", "1.4 times", gain >= 1.4)]
    for number, size in enumerate(grown):
        name = f"Memory that rank {number} took to load, of the whole weights"
        checks.append(Check(name, f"{size / whole:.0%}", "at most 60%", size <= 0.6 * whole))
    return conclude(checks)


if __name__ == "__main__":
    sys.exit(main())
