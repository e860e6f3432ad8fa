"""What each feature of the library costs or saves, as a ratio from one run.

python -m dev.bench.features
python -m dev.bench.features sampling guessing --rounds 9
"""

import argparse
import tempfile
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from itertools import pairwise
from pathlib import Path
from statistics import mean, quantiles

import psutil

from dev.bench.contenders import Running
from dev.bench.timing import fixed_length, fresh_prompt, in_turn, seconds, throughput
from dev.bench.workloads import THROUGHPUT, Load
from dev.results import print_table, say
from dev.servers import REFERENCE_MODEL, worker
from runner import LLMPipeline, Prompt

Rows = Iterator[tuple[str, float, float, str]]  # what, its figure, the figure it is set against, their unit

# Long enough that no reply can finish early, so both sides write the same number of tokens.
_PERSON = {"name": {"type": "string"}, "age": {"type": "integer"}, "member": {"type": "boolean"}}
_SCHEMA = {
    "type": "array",
    "minItems": 20,
    "items": {"type": "object", "properties": _PERSON, "required": [*_PERSON], "additionalProperties": False},
}
_PASSAGE = (
    "The ferry left before dawn, and by the time the fog lifted nobody could see the harbour. A girl counted "
    "gulls while her uncle read the tide tables aloud. In the engine room, two men argued about a valve that "
    "had leaked since March. At noon the island came into view, low and green, with one white tower and a "
    "line of boats drawn up on the sand. The captain slowed, sounded the horn twice, and waited for somebody "
    "to answer from the shore. Nobody did, so he lowered the small boat and rowed in with the post himself."
)


def choices(llm: LLMPipeline, rounds: int) -> Rows:
    def first_tokens(n: int) -> float:
        return seconds(lambda: llm.generate(fresh_prompt(1000), fixed_length(1, n=n, temperature=0.7)))

    eight, one = in_turn(rounds, partial(first_tokens, 8), partial(first_tokens, 1))
    yield "first tokens of n=8, against n=1, 1,000-token prompt", eight, one, "s"


def sampling(llm: LLMPipeline, rounds: int) -> Rows:
    def speed(**settings: object) -> float:
        return throughput(llm, [fresh_prompt(16) for _ in range(16)], fixed_length(64, **settings))

    llm.prepare([1], fixed_length(1, json_schema=_SCHEMA))  # compiled once, as a server would
    top_p, schema = partial(speed, temperature=0.7, top_p=0.9), partial(speed, json_schema=_SCHEMA)
    greedy, sampled, constrained = in_turn(rounds, speed, top_p, schema)
    yield "temperature 0.7 and top-p 0.9, against greedy, 16 streams", sampled, greedy, "tokens/s"
    yield "a JSON schema on each, against greedy, 16 streams", constrained, greedy, "tokens/s"


def contexts(llm: LLMPipeline, rounds: int) -> Rows:
    params = fixed_length(64)

    def by_hand(prompt: list[int]) -> None:
        with llm.context() as context:
            context.eval(prompt)
            for _ in range(63):
                context.eval([context.sample(params)])
            context.sample(params)

    def threaded() -> float:
        with ThreadPoolExecutor(16) as pool:
            return 16 * 64 / seconds(lambda: list(pool.map(by_hand, [fresh_prompt(16) for _ in range(16)])))

    def batched() -> float:
        return throughput(llm, [fresh_prompt(16) for _ in range(16)], params)

    apart, together = in_turn(rounds, threaded, batched)
    yield (
        "16 contexts on 16 threads (`sample`, `eval`), against `generate_batch`",
        apart,
        together,
        "tokens/s",
    )

    before = psutil.Process().memory_info().rss
    with LLMPipeline(llm.info.model_id, speculation="off") as second:
        second.generate(fresh_prompt(8), fixed_length(4))
        added = psutil.Process().memory_info().rss - before
    yield (
        "memory that a second pipeline adds, against the weights",
        added / 1e6,
        llm.info.weight_bytes / 1e6,
        "MB",
    )


def restoring(llm: LLMPipeline, rounds: int) -> Rows:
    with tempfile.TemporaryDirectory() as folder:
        file = Path(folder, "state")

        def read() -> float:
            with llm.context() as context:
                taken = seconds(lambda: context.eval(fresh_prompt(2000)))
                context.save_state(file)
            return taken

        def restore() -> float:
            with llm.context() as context:
                return seconds(lambda: context.load_state(file)) + seconds(lambda: context.logits)

        reading, restored = in_turn(rounds, read, restore)
    yield "reading 2,000 tokens, against restoring them from a file", reading, restored, "s"


def guessing(llm: LLMPipeline, rounds: int) -> Rows:
    def speed(pipeline: LLMPipeline, prompt: Prompt, temperature: float) -> float:
        stream = pipeline.stream(prompt, fixed_length(110, temperature=temperature, seed=1))
        next(stream)
        return 109 / seconds(lambda: list(stream))

    quoting = [{"role": "user", "content": f"Repeat this text exactly:\n\n{_PASSAGE}"}]
    writing = [{"role": "user", "content": "Write a story about a lighthouse keeper."}]
    with LLMPipeline(llm.info.model_id) as guesser:
        for name, prompt, temperature in (
            ("quotes its prompt", quoting, 0),
            ("writes a story", writing, 0.7),
        ):
            on, off = in_turn(rounds, *(partial(speed, each, prompt, temperature) for each in (guesser, llm)))
            yield f"guessing on, against off, one stream that {name}", on, off, "tokens/s"


def gaps(llm: LLMPipeline, rounds: int) -> Rows:
    streams = [llm.stream(fresh_prompt(100), fixed_length(None)) for _ in range(4)]
    quiet = [time.perf_counter() for _ in zip(range(150), streams[-1], strict=False)]
    with ThreadPoolExecutor(1) as pool:
        arriving, busy = pool.submit(llm.generate, fresh_prompt(4000), fixed_length(1)), []
        while not arriving.done():
            next(streams[-1])
            busy.append(time.perf_counter())
    for stream in streams:
        stream.close()
    before, during = ([1000 * (b - a) for a, b in pairwise(times)] for times in (quiet, busy))
    p99 = quantiles(during, n=100)[-1]
    yield (
        "4 streams' p99 gap while 4,000 tokens arrive, against their mean before",
        p99,
        mean(before),  # Tokens come in bursts, so the median gap is nothing.
        "ms",
    )
    yield "the same, against their mean meanwhile", p99, mean(during), "ms"


def http(llm: LLMPipeline, rounds: int) -> Rows:
    load = Load(128, 128, (16, 16), (64, 64), token_ids=range(1000, 9000))
    with worker(llm.info.model_id, SPECULATION="off", CAPACITY=load.clients) as server:

        def served() -> float:
            return load.measure(Running(server.url, {}), "http", time.time_ns())[THROUGHPUT] or 0.0

        def called() -> float:
            return throughput(llm, [fresh_prompt(16) for _ in range(load.clients)], fixed_length(64))

        over_http, in_library = in_turn(rounds, served, called)
    yield "128 streams over HTTP, against `generate_batch`", over_http, in_library, "tokens/s"


FEATURES = {each.__name__: each for each in (choices, sampling, contexts, restoring, guessing, gaps, http)}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("features", nargs="*", help=f"default: all of {', '.join(FEATURES)}")
    parser.add_argument("--model", default=REFERENCE_MODEL)
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    if unknown := set(args.features) - set(FEATURES):
        parser.error(f"no such feature: {', '.join(unknown)}")
    rows = []
    with LLMPipeline(args.model, speculation="off") as llm:
        for name in args.features or FEATURES:
            for what, figure, against, unit in FEATURES[name](llm, args.rounds):
                rows.append([what, f"{figure:.4g} / {against:.4g} {unit}", f"{figure / against:.2f}"])
                say(": ".join(rows[-1]))
    print_table(("Measure", "Figures", "Ratio"), rows)


if __name__ == "__main__":
    main()
