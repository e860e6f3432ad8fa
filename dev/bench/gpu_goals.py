"""The second half of dev.gpu_benchmark: a card's workloads on four random models, and the goals."""

import asyncio
import sys
from collections.abc import Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from app.client.session import connect
from app.client.target import Target
from dev.bench.contenders import Contender
from dev.bench.driver import compare
from dev.bench.figures import Figures
from dev.bench.workloads import FIRST_TOKEN, GPU_WORKLOADS, STEP, THROUGHPUT, Load
from dev.results import Check, conclude, say

_SOLO = GPU_WORKLOADS["gpu-solo"]
# Two goals need a load of their own: steps without prompts, and a long prompt without a neighbour.
_LOADS = GPU_WORKLOADS | {
    "64 streams": replace(
        _SOLO, clients=64, requests=64, prompt_tokens=(16, 16), reply_tokens=(512, 512), sampled=True
    ),
    "16,000 tokens": replace(_SOLO, requests=2, prompt_tokens=(16_000, 16_000), reply_tokens=(2, 2)),
}
_MOST_MS = {
    "llama-8b": {(FIRST_TOKEN, "16,000 tokens"): 550.0},
    "llama-8b-awq": {(STEP, "gpu-solo"): 3.2, (STEP, "64 streams"): 7.5},
    "qwen3.5-4b": {(FIRST_TOKEN, "16,000 tokens"): 500.0},
}
_MOST_STEPS_TO_FIRST_TOKEN = 2.5
_TINY_SETTINGS = {"MAX_NUM_SEQS": "8", "MAX_NUM_BATCHED_TOKENS": "64", "MAX_MODEL_LEN": "512"}


def benchmark(folders: dict[str, Path], peer_texts: Sequence[str], *, tiny: bool, simulated: bool) -> bool:
    """Whether every run counted. A goal that is missed is only reported."""
    peers = _peers_by_model(peer_texts, folders)
    ours = Contender("llm-runner", settings=_TINY_SETTINGS if tiny else {"MAX_NUM_SEQS": "256"})
    if simulated:
        ours = replace(ours, card_step_seconds=0)
    loads = {name: _shrunk(load) if tiny else load for name, load in _LOADS.items()}
    checks: list[Check] = []
    failures = 0
    for name, folder in folders.items():
        say(f"\n{folder.name}")
        figures = compare([ours, *peers[name]], str(folder), loads, rounds=1, alone=True)
        checks += _goals(name, figures)
        failures += figures.failures
    say("\nThe goals are for full-size models on an H100." if tiny else "\nThe goals are for an H100.")
    conclude(checks)
    if not peer_texts:
        say("\nThe goal of vLLM's throughput on every workload is unmeasured: no --peer was given.")
    return not failures


def _peers_by_model(texts: Sequence[str], folders: dict[str, Path]) -> dict[str, list[Contender]]:
    """A command serves every model in turn, and a running peer the one that it names."""
    peers: dict[str, list[Contender]] = {name: [] for name in folders}
    for peer in map(Contender.parse, texts):
        served = Path(asyncio.run(_served_model(peer.url))).name if peer.url else None
        names = [name for name, folder in folders.items() if served in (None, folder.name)]
        if not names:
            sys.exit(f"{peer.url} serves {served}, which is none of these models; see --folder")
        for name in names:
            peers[name].append(peer)
    return peers


async def _served_model(url: str) -> str:
    async with connect(Target(url)) as client:
        return client.model


def _shrunk(load: Load) -> Load:
    return replace(
        load,
        clients=min(load.clients, 8),
        requests=min(load.requests, 12),
        prompt_tokens=(1 + load.prompt_tokens[0] // 64, 1 + load.prompt_tokens[1] // 64),
        reply_tokens=(4, 8),
        shared_tokens=load.shared_tokens // 64,
        token_ids=range(512),
    )


def _goals(model: str, figures: Figures) -> Iterator[Check]:
    first_token, step = figures.median(FIRST_TOKEN, "gpu-solo", 0), figures.median(STEP, "gpu-solo", 0)
    steps = first_token / step if first_token and step else None
    yield _at_most(f"{model}: a 128-token prompt's first token, in steps", steps, _MOST_STEPS_TO_FIRST_TOKEN)
    for (figure, load), most in _MOST_MS.get(model, {}).items():
        yield _at_most(f"{model}, `{load}`: {figure}", figures.median(figure, load, 0), most)
    for column, peer in enumerate(figures.labels[1:], start=1):
        for load in GPU_WORKLOADS:
            ratio = max(figures.ratios(THROUGHPUT, load, column), default=None)
            yield _at_most(f"{model}, `{load}`: the throughput of {peer} over ours", ratio, 1)


def _at_most(name: str, value: float | None, most: float) -> Check:
    if value is None:
        return Check(name, "unmeasured", f"{most:g} or less", passed=False)
    return Check(name, f"{value:,.2f}", f"{most:g} or less", value <= most)
