"""Finds the largest concurrency at which every stream keeps a given speed."""

import json
from collections.abc import Awaitable, Callable, Sequence
from dataclasses import dataclass

from app.bench.loads import Driver
from app.bench.summary import summarize
from app.bench.tables import number
from app.bench.workload import Workload
from app.client.errors import CommandError
from app.client.records import Experiment, Outcome, Record
from app.client.session import connect
from app.client.target import Target
from app.client.terminal import console

PROBE_ROUNDS = 2  # requests for each client; the second meets others that are in mid-reply
CONFIRM_ROUNDS = 5


@dataclass(frozen=True)
class LoadTrial:
    """One steady run, judged."""

    clients: int
    shortfall: str = ""  # empty where the goal was kept
    refused: bool = False
    slowest: float | None = None
    first_token_ms: float | None = None  # the longest
    tokens_per_second: float | None = None

    def __str__(self) -> str:
        return (
            f"{self.clients:>4} at once: slowest stream {number(self.slowest)} tokens/s, "
            f"longest first token {number(self.first_token_ms)} ms, "
            f"{number(self.tokens_per_second)} tokens/s in all: {self.shortfall or 'kept'}"
        )


@dataclass(frozen=True)
class Goal:
    tokens_per_second: float
    first_token_ms: float | None = None

    def judge(self, experiment: Experiment) -> LoadTrial:
        records = experiment.records
        speeds = [record.tokens_per_second for record in records if record.tokens_per_second is not None]
        slowest = min(speeds, default=None)
        longest_wait = max((record.first_token_ms or 0.0 for record in records), default=0.0)
        failed = next((record for record in records if record.outcome is not Outcome.COMPLETED), None)
        return LoadTrial(
            clients=int(experiment.value),
            shortfall=self._shortfall(failed, slowest, longest_wait),
            refused=failed is not None and failed.outcome is Outcome.REFUSED,
            slowest=slowest,
            first_token_ms=longest_wait,
            tokens_per_second=summarize(experiment)[0].tokens_per_second,
        )

    def _shortfall(self, failed: Record | None, slowest: float | None, longest_wait: float) -> str:
        if failed:
            return f"{failed.outcome} ({failed.detail})"
        if slowest is None:
            raise CommandError(
                "no speed could be measured: replies must stream two tokens or more, and give usage"
            )
        if slowest < self.tokens_per_second:
            return f"too slow ({number(slowest)} tokens/s is below {self.tokens_per_second:g})"
        if self.first_token_ms is not None and longest_wait > self.first_token_ms:
            return f"too slow to start ({number(longest_wait)} ms is above {self.first_token_ms:g})"
        return ""


async def search(
    attempt: Callable[[int, int], Awaitable[LoadTrial]], most: int
) -> tuple[LoadTrial, LoadTrial | None]:
    """Double, bisect, then confirm. `attempt` takes clients and rounds.

    Returns the confirming trial, and the lowest one that failed, if any did.
    """
    good, ceiling = 0, most  # the most clients that have kept the goal, and the most that still could
    failed: LoadTrial | None = None
    while good < ceiling:
        doubled = min(most, max(1, good * 2))
        clients = (good + failed.clients) // 2 if failed else doubled
        trial = await attempt(clients, PROBE_ROUNDS)
        if trial.shortfall:
            failed = trial
            ceiling = trial.clients - 1
        else:
            good = clients
    while good:
        trial = await attempt(good, CONFIRM_ROUNDS)
        if not trial.shortfall:
            return trial, failed
        failed = trial
        good -= max(1, good // 10)
    assert failed is not None
    raise CommandError(f"even one stream does not keep the goal: {failed.shortfall}")


async def calibrate_server(target: Target, workload: Workload, goal: Goal, most: int, seed: int) -> str:
    """Print each trial as it ends, and return the advice."""
    async with connect(target) as client:
        bodies = workload.bodies(seed)

        async def attempt(clients: int, rounds: int) -> LoadTrial:
            trial = goal.judge(await Driver(client, bodies).steady(clients, clients * rounds))
            stage = "Confirm" if rounds == CONFIRM_ROUNDS else "Try"
            console(stderr=True).print(f"{stage:<7}{trial}", soft_wrap=True)
            return trial

        await Driver(client, bodies).steady(1, 1)  # A first request may wait for the model to load.
        kept, failed = await search(attempt, most)
    return "\n".join(_advice(kept.clients, failed, goal, target, client.model))


def _advice(capacity: int, failed: LoadTrial | None, goal: Goal, target: Target, model: str) -> Sequence[str]:
    speed = f"{goal.tokens_per_second:g}"
    found = f"Capacity {capacity}: every stream kept {speed} tokens a second."
    if failed is None:
        found += " The search stopped at --max-concurrency; the machine may take more."
    elif failed.refused:
        found += (
            " Above that the worker's own gate refused, so the machine may take more:"
            " restart it with a higher CAPACITY and no MIN_TOKENS_PER_SECOND."
        )
    model = model or "<MODEL_ID>"
    external = {"pipeline": "llm", "model_id": model, "warm": True, "url": target.url, "capacity": capacity}
    if target.token:
        external["token"] = "<AUTH_TOKEN>"
    live = {
        "label": "llm-runner",
        "routing": "label",
        "runner_url": target.url,
        "health_url": f"{target.url}/ready",
        "healthy_status_code": 200,
        "app": f"llm/{model}",
        "mode": "single-shot",
        "capacity": capacity,
    }
    return (
        found,
        "\nBehind a load balancer or as a live runner, start the worker with:",
        f"CAPACITY={capacity} MIN_TOKENS_PER_SECOND={speed}",
        "\nrunners.json (add your price_info):",
        json.dumps({"runners": [live]}, indent=2),
        "\nAn aiModels.json orchestrator is punished for a refusal below its capacity, so fix the gate:",
        f"CAPACITY={capacity} OVERLOAD_STATUS=500",
        "\naiModels.json (add your price):",
        json.dumps([external], indent=2),
    )
