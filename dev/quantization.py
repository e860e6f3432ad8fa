"""Each quantisation's size, time to load, perplexity and speed, against the unquantised model's.

    python -m dev.quantization
    python -m dev.quantization --measure perplexity load
    python -m dev.quantization --model HuggingFaceTB/SmolLM2-1.7B-Instruct --measure speed --workloads solo

Speed is that of the reference workloads over HTTP. The default text is the CC0 dedication, itself in the
public domain, where Debian and Ubuntu keep it.
"""

import argparse
import asyncio
import itertools
import math
import sys
import time
from collections.abc import Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean

from dev.bench.timing import fixed_length, in_turn
from dev.compare_peers import WORKLOADS, Contender, measure
from dev.results import Check, conclude, print_table, say
from dev.servers import REFERENCE_MODEL, worker
from runner import LLMPipeline

MODES = ("none", "int8", "int4", "nf4")
MEASURES = ("perplexity", "load", "speed")
LARGER_MODEL = "HuggingFaceTB/SmolLM2-1.7B-Instruct"
SPEED_TARGETS = {
    (REFERENCE_MODEL, "int8", "crowd"): 1.4,
    (REFERENCE_MODEL, "int8", "long"): 1.2,
    (LARGER_MODEL, "int4", "solo"): 2.5,
}
SIZE, LOAD, PERPLEXITY = "Weights, MB", "Load, s", "Perplexity"

Figures = dict[str, dict[str, float]]  # by column, then by mode
_seeds = itertools.count(int(time.time()))  # a repeated prompt would come from the prefix cache


def load_seconds(model: str, mode: str) -> float:
    start = time.perf_counter()
    with LLMPipeline(model, quantization=mode):
        return time.perf_counter() - start


def perplexities(model: str, modes: list[str], text: str) -> Figures:
    figures: Figures = {SIZE: {}, PERPLEXITY: {}}
    for mode in modes:
        with LLMPipeline(model, quantization=mode) as llm:
            tokens = llm.tokenize(text)[: llm.info.max_model_len]
            scored = llm.generate(tokens, fixed_length(0, prompt_logprobs=0)).prompt_logprobs
            figures[SIZE][mode] = llm.info.weight_bytes / 1e6
        figures[PERPLEXITY][mode] = math.exp(-fmean(it.logprob for it in scored if it.logprob is not None))
        say(f"{mode}: perplexity {figures[PERPLEXITY][mode]:.3f}")
    return figures


def load_times(model: str, modes: list[str], rounds: int) -> Figures:
    load_seconds(model, "none")  # takes the imports, the compiler and the first reading of the files
    times = in_turn(rounds, *(partial(load_seconds, model, mode) for mode in modes))
    return {LOAD: dict(zip(modes, times, strict=True))}


def tokens_per_second(model: str, mode: str, url: str, workload: str) -> float:
    contender = Contender(mode, [workload])
    asyncio.run(measure(contender, url, model, next(_seeds)))
    summary = contender.results[workload]
    return (summary and summary.tokens_per_second) or math.nan


def speeds_over_http(model: str, modes: list[str], workloads: list[str], rounds: int) -> Figures:
    settings = {"SPECULATION": "off", "CAPACITY": 64, "SERVED_MODEL_NAME": model}
    figures: Figures = {}
    with ExitStack() as stack:
        urls = {mode: stack.enter_context(worker(model, QUANTIZATION=mode, **settings)).url for mode in modes}
        for name in workloads:
            speeds = in_turn(rounds, *(partial(tokens_per_second, model, *it, name) for it in urls.items()))
            figures[name] = dict(zip(modes, speeds, strict=True))
    return figures


def checks(model: str, figures: Figures) -> Iterator[Check]:
    def ratio(column: str, mode: str, least: float, most: float, base: str = "none") -> Iterator[Check]:
        if {mode, base} <= figures.get(column, {}).keys():
            value = figures[column][mode] / figures[column][base]
            wanted = f"{least:g} or more" if least else f"{most:g} or less"
            yield Check(f"{column}: `{mode}` to `{base}`", f"{value:.3f}", wanted, least <= value <= most)

    for (named, mode, workload), target in SPEED_TARGETS.items():
        yield from ratio(workload, mode, target, math.inf) if named == model else ()
    for workload in WORKLOADS:
        yield from ratio(workload, "nf4", 1, math.inf)
    yield from ratio(PERPLEXITY, "int8", 0, 1.02)
    yield from ratio(PERPLEXITY, "int4", 0, 1, base="nf4")
    for mode in MODES[1:]:
        yield from ratio(LOAD, mode, 0, 2)


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=REFERENCE_MODEL)
    parser.add_argument("--modes", nargs="+", choices=MODES[1:], default=MODES[1:])
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=["solo", "crowd", "long"])
    parser.add_argument("--measure", nargs="+", choices=MEASURES, default=MEASURES)
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/CC0-1.0"))
    parser.add_argument("--rounds", type=int, default=3, help="each time is the median of this many")
    args = parser.parse_args()
    modes, figures = ["none", *args.modes], Figures()
    if "perplexity" in args.measure:
        text = " ".join(args.text.read_text(encoding="utf-8-sig").split())
        figures |= perplexities(args.model, modes, text)
    if "load" in args.measure:
        figures |= load_times(args.model, modes, args.rounds)
    if "speed" in args.measure:
        figures |= speeds_over_http(args.model, modes, args.workloads, args.rounds)
    print_table(
        ("Mode", *(f"`{name}`, tokens/s" if name in WORKLOADS else name for name in figures)),
        [
            [f"`{mode}`", *(f"{it[mode]:.4g} ({it[mode] / it['none']:.3f}×)" for it in figures.values())]
            for mode in modes
        ],
    )
    return conclude(list(checks(args.model, figures)))


if __name__ == "__main__":
    sys.exit(main())
