"""The three ways to launch requests: a steady level, Poisson arrivals and a ramp."""

import asyncio
import itertools
import math
import random
from collections.abc import AsyncIterator, Callable, Iterator
from contextlib import asynccontextmanager
from dataclasses import dataclass, field

from app.client.errors import CommandError
from app.client.records import SECOND, Body, Experiment, Mode, Outcome, Record
from app.client.session import Client, OnResponse

PAUSE_AFTER_REFUSAL = 1.0  # seconds; without it one refused client would use up a level's requests at once


@dataclass
class Driver:
    """Runs experiments. They gather in `experiments` as they go, so cancelling loses no measurement."""

    client: Client
    bodies: Iterator[Body]
    experiments: list[Experiment] = field(default_factory=list)
    on_end: Callable[[Record], None] = lambda record: None

    async def steady(self, clients: int, count: int | None = None, seconds: float = math.inf) -> Experiment:
        """Keep `clients` requests in flight until `count` have been sent or `seconds` have passed."""

        def has_more_to_send() -> bool:
            in_time = self.client.now() - experiment.boundaries[0] < seconds * SECOND
            return in_time and len(experiment.records) != count

        async def keep_sending() -> None:
            while has_more_to_send():
                record = await self.launch(experiment)
                if record.outcome is Outcome.REFUSED and has_more_to_send():
                    await asyncio.sleep(PAUSE_AFTER_REFUSAL)

        async with self._experiment(Mode.STEADY, clients) as (experiment, tasks):
            for _ in range(clients):
                tasks.create_task(keep_sending())
        return experiment

    async def poisson(
        self, rate: float, rng: random.Random, count: int | None = None, seconds: float = math.inf
    ) -> Experiment:
        """Send at random moments, `rate` a second on average, however slowly the server answers."""
        loop = asyncio.get_running_loop()
        start = loop.time()
        # Moments count from the start, so that a late launch does not delay the ones after it.
        moments = itertools.accumulate((rng.expovariate(rate) for _ in itertools.count()), initial=0.0)
        async with self._experiment(Mode.POISSON, rate) as (experiment, tasks):
            for moment in itertools.islice(moments, count):
                if moment >= seconds:
                    break
                await asyncio.sleep(start + moment - loop.time())
                tasks.create_task(self.launch(experiment))
        return experiment

    async def ramp(self, totals: range, period: int) -> Experiment:
        """Launch up to each total in turn, once all of the latest group have had `period` responses."""
        async with self._experiment(Mode.RAMP, totals[-1]) as (experiment, tasks):
            for total in totals:
                launched = len(experiment.records)
                if launched:
                    experiment.boundaries.append(self.client.now())
                group = [asyncio.Event() for _ in range(total - launched)]
                for reached in group:
                    tasks.create_task(self._launch_for_period(experiment, period, reached))
                for reached in group:
                    await reached.wait()
        return experiment

    async def _launch_for_period(self, experiment: Experiment, period: int, reached: asyncio.Event) -> None:
        number = len(experiment.records) + 1
        responses = itertools.count(1)

        def count_response(_: object) -> None:
            if next(responses) == period:
                reached.set()

        record = await self.launch(experiment, count_response)
        if not reached.is_set():
            cause = record.detail or "add --request-parameter ignore_eos:true:bool or lower --request-period"
            raise CommandError(
                f"request {number} ended after {len(record.responses)} responses, "
                f"before its period of {period}: {cause}"
            )

    async def launch(self, experiment: Experiment, on_response: OnResponse | None = None) -> Record:
        record = self.client.begin(next(self.bodies))
        experiment.records.append(record)
        self.on_end(await self.client.send(record, on_response))
        return record

    @asynccontextmanager
    async def _experiment(
        self, mode: Mode, value: float
    ) -> AsyncIterator[tuple[Experiment, asyncio.TaskGroup]]:
        experiment = Experiment(mode, value, boundaries=[self.client.now()])
        self.experiments.append(experiment)
        try:
            async with asyncio.TaskGroup() as tasks:
                yield experiment, tasks
        except* CommandError as failures:
            raise failures.exceptions[0] from None
        finally:
            experiment.boundaries.append(self.client.now())
