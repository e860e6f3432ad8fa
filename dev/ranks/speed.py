"""One stream on two ranks of one core each, against one such rank, and the memory that each rank takes."""

import argparse
import os
import sys
from contextlib import ExitStack
from functools import partial

import psutil

from dev.bench.timing import fixed_length, fresh_prompt, in_turn, seconds, throughput
from dev.results import Check, conclude, print_table, say
from runner import LLMPipeline

_GIB = 2**30


def thread_ids(process: psutil.Process) -> set[int]:
    return {thread.id for thread in process.threads()}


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
    with ExitStack() as stack:
        two = stack.enter_context(load(tensor_parallel_size=2))
        if len(two.info.device_map) < 2:
            sys.exit("The model was not split.")
        ranks = [own, *own.children()]
        grown = [rank.memory_info().rss - empty for rank in ranks]
        one, threads = stack.enter_context(load()), list(map(thread_ids, ranks))
        both = stack.enter_context(load(threads=2))  # what two cores' memory bandwidth allows
        for ids, core in zip(threads, cores, strict=False):
            for thread in ids:
                os.sched_setaffinity(thread, {core})
        kinds = {"One rank": one, "Two ranks": two, "One rank with two threads": both}
        prompt, params = one.tokenize("The three largest rivers of Europe are"), fixed_length(args.tokens)
        agree = one.generate(prompt, params).token_ids == two.generate(prompt, params).token_ids
        writing = in_turn(args.rounds, *(partial(throughput, it, [prompt], params) for it in kinds.values()))
        reading = [seconds(partial(it.generate, fresh_prompt(128), fixed_length(1))) for it in kinds.values()]
        whole = one.info.weight_bytes

    rows = ((name, f"{a:.2f}", f"{b:.2f}") for name, a, b in zip(kinds, writing, reading, strict=True))
    print_table(("", "Tokens a second", "Seconds for a prompt of 128"), rows)
    say(f"\nWeights: {whole / _GIB:.2f} GiB. Two ranks write what one does: {agree}")
    gain = writing[1] / writing[0]
    checks = [Check("One stream", f"{gain:.2f} times", "1.4 times", gain >= 1.4)]
    for number, size in enumerate(grown):
        name = f"Memory that rank {number} took to load, of the whole weights"
        checks.append(Check(name, f"{size / whole:.0%}", "at most 60%", size <= 0.6 * whole))
    return conclude(checks)


if __name__ == "__main__":
    sys.exit(main())
