"""Run the reference workloads against this worker and its peers, one server at a time, and print the ratios.

    python -m dev.compare_peers --workloads solo five crowd --only transformers=crowd
    python -m dev.compare_peers --peers threads vllm=http://127.0.0.1:8001
    python -m dev.compare_peers --peers 'vllm=env OMP_NUM_THREADS=2 vllm serve {model} --port {port}'

The worker runs with SPECULATION=off, because a small model repeats itself on random prompts. It takes its
other settings from the environment.
"""

import argparse
import asyncio
import json
import shlex
import sys
import time
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path

from app.bench.loads import Driver
from app.bench.summary import Summary, summarize
from app.bench.tables import number
from app.bench.workload import Workload
from app.client.session import connect
from app.client.target import Target
from dev.results import print_table, say
from dev.servers import REFERENCE_MODEL, StartError, started, worker

OURS = "llm-runner"


@dataclass(frozen=True)
class Reference:
    clients: int
    requests: int
    prompt_tokens: tuple[int, int]
    max_tokens: tuple[int, int]
    shared_prefix_tokens: int = 0
    temperature: float = 0.0

    def workload(self, extra: Mapping[str, object]) -> Workload:
        return Workload(
            prompt_tokens=self.prompt_tokens,
            max_tokens=self.max_tokens,
            shared_prefix_tokens=self.shared_prefix_tokens,
            parameters={"temperature": self.temperature, "top_p": 0.9 if self.temperature else 1.0, **extra},
        )


WORKLOADS = {
    "solo": Reference(1, 4, (64, 64), (128, 128)),
    "five": Reference(5, 15, (32, 160), (48, 144)),
    "crowd": Reference(32, 64, (32, 160), (48, 144)),
    "sampled": Reference(16, 32, (32, 160), (48, 144), temperature=0.7),
    "shared": Reference(8, 24, (16, 48), (32, 32), shared_prefix_tokens=1000),
    "long": Reference(4, 4, (2000, 2000), (64, 64)),
}


@dataclass
class Contender:
    name: str
    workloads: list[str]
    url: str = ""
    command: list[str] = field(default_factory=list)
    extra: Mapping[str, object] = field(default_factory=lambda: {"ignore_eos": True})  # stops early endings
    seconds_to_start: float | None = None
    results: dict[str, Summary | None] = field(default_factory=dict)  # None: the run does not count


def peer(spec: str, args: argparse.Namespace) -> Contender:
    name, _, place = spec.partition("=")
    if place.startswith(("http://", "https://")):
        return Contender(name, args.workloads, url=place)
    if "{port}" in place:
        return Contender(name, args.workloads, command=shlex.split(place.replace("{model}", args.model)))
    if spec == "threads":
        script = str(Path(__file__).parent / "bench" / "thread_per_request.py")
        few = [name for name in args.workloads if name in ("solo", "five")]  # A crowd would take an hour.
        return Contender(name, few, command=[args.peer_python, script, args.model, "{port}", args.peer_dtype])
    if spec == "transformers":
        options = (
            f"--host 127.0.0.1 --port {{port}} --continuous-batching --dtype {args.peer_dtype} "
            "--cb-num-blocks 1024 --cb-block-size 32 --cb-max-batch-tokens 512"
        )
        command = [args.peer_python, "-m", "transformers.cli.transformers", "serve", args.model]
        # It refuses ignore_eos, so it is given an end token that the model all but never writes.
        extra = {"generation_config": json.dumps({"eos_token_id": 49151})}
        return Contender(name, args.workloads, command=command + options.split(), extra=extra)
    sys.exit(f"a peer is threads, transformers, NAME=URL or NAME=COMMAND with {{port}} in it, not {spec!r}")


@contextmanager
def running(contender: Contender, model: str) -> Iterator[str]:
    if contender.url:
        yield contender.url
        return
    ours = worker(model, SPECULATION="off", CAPACITY=64, SERVED_MODEL_NAME=model)
    with started(contender.command, "/health") if contender.command else ours as server:
        contender.seconds_to_start = server.seconds_to_start
        say(f"{contender.name}: ready in {server.seconds_to_start:.1f} s")
        yield server.url


async def measure(contender: Contender, url: str, model: str, seed: int) -> None:
    async with connect(Target(url, model=model, timeout=600)) as client:
        warm_up = replace(WORKLOADS["solo"], max_tokens=(16, 16)).workload(contender.extra)
        await Driver(client, warm_up.bodies(seed, "warm-up")).steady(1, 1)
        for name in contender.workloads:
            load = WORKLOADS[name]
            driver = Driver(client, load.workload(contender.extra).bodies(seed, name))
            experiment = await driver.steady(load.clients, load.requests)
            [row] = summarize(experiment)
            tokens = sum(record.completion_tokens or 0 for record in experiment.records)
            asked = sum(record.body["max_tokens"] for record in experiment.records)
            counts = tokens == asked and row.completed == load.requests
            contender.results[name] = row if counts else None
            cause = next((record.detail for record in experiment.records if record.detail), "")
            say(
                f"{contender.name} {name}: {number(row.tokens_per_second)} tokens/s, "
                f"first token {number(row.first_token_ms.p50)} ms, gap {_gaps(row)} ms, "
                f"{tokens} of {asked} tokens{'' if counts else f'. DOES NOT COUNT. {cause}'}"
            )


def report(contenders: list[Contender], workloads: list[str]) -> None:
    rows = []
    for name in workloads:
        ours = contenders[0].results.get(name)
        for each in (each for each in contenders if name in each.results):
            if (row := each.results[name]) is None:
                rows.append([f"`{name}`", each.name, "does not count", "", "", ""])
                continue
            ratio = ""
            if row is not ours and ours and ours.tokens_per_second and row.tokens_per_second:
                ratio = f"{ours.tokens_per_second / row.tokens_per_second:.2f}×"
            speed, first = f"{row.tokens_per_second:.1f}", number(row.first_token_ms.p50)
            rows.append([f"`{name}`", each.name, speed, ratio, first, _gaps(row)])
    print_table(
        ("Workload", "Server", "Tokens/s", "Our lead", "First token p50, ms", "Gap p50 / p99, ms"), rows
    )
    print_table(("Server", "Seconds to start"), [(c.name, number(c.seconds_to_start)) for c in contenders])


def _gaps(row: Summary) -> str:
    return f"{number(row.gap_ms.p50)} / {number(row.gap_ms.p99)}"


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("--model", default=REFERENCE_MODEL)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=list(WORKLOADS))
    parser.add_argument(
        "--peers", nargs="*", default=["threads", "transformers"], help="those two, NAME=URL or NAME=COMMAND"
    )
    parser.add_argument("--only", nargs="+", action="extend", default=[], metavar="PEER=WORKLOAD,...")
    parser.add_argument("--peer-python", default=sys.executable, help="runs threads and transformers")
    parser.add_argument("--peer-dtype", default="float32", help="of threads and transformers")
    parser.add_argument(
        "--seed", type=int, default=int(time.time()), help="default: new, so nothing is cached"
    )
    args = parser.parse_args()
    contenders = [Contender(OURS, args.workloads), *(peer(spec, args) for spec in args.peers)]
    by_name = {contender.name: contender for contender in contenders}
    for name, _, chosen in (spec.partition("=") for spec in args.only):
        if name not in by_name or not set(chosen.split(",")) <= set(args.workloads):
            parser.error(
                f"--only {name}={chosen}: name one of {list(by_name)}, then some of {args.workloads}"
            )
        by_name[name].workloads = chosen.split(",")
    contenders = [contender for contender in contenders if contender.workloads]
    try:
        for contender in contenders:
            try:
                with running(contender, args.model) as url:
                    asyncio.run(measure(contender, url, args.model, args.seed))
            except StartError as error:
                say(f"{contender.name}: {error}")
    finally:
        report(contenders, args.workloads)
    return 0 if all(c.results.get(name) for c in contenders for name in c.workloads) else 1


if __name__ == "__main__":
    sys.exit(main())
