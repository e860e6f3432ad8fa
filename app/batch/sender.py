"""Keeps a worker's gate full of rows, and retries each through refusals and restarts."""

import asyncio
import json
from collections.abc import Callable, Iterable
from contextlib import suppress
from dataclasses import replace

from app.batch.rows import Row, RowOptions
from app.client.errors import CommandError
from app.client.prompt_file import EntryError
from app.client.records import Body
from app.client.session import Answer, Client, UnreachableError

_ATTEMPTS = 3  # at a worker that is up and fails the row
_SECONDS_TO_RETURN = 300
_SECONDS_TO_REFUSE = 0.02  # a request that has not been refused by then most likely has its place
_LONGEST_PAUSE = 30.0
_UNKNOWN_CAPACITY = 16


class Sender:
    def __init__(self, client: Client, options: RowOptions, note: Callable[[str], None]) -> None:
        self._client = client
        self._options = options
        self._note = note
        self._turn = asyncio.Lock()  # a refused row holds it, so that no later row takes its place
        self._row_ended = asyncio.Event()

    async def run(self, rows: Iterable[Row], concurrency: int | None, keep: Callable[[Body], None]) -> None:
        capacity = await self._capacity()
        self._options = replace(
            self._options, task=await self._task(), has_adapters=await self._has_adapters()
        )
        places = asyncio.Semaphore(concurrency or capacity)

        async def run_row(row: Row) -> None:
            keep(await self._result(row))
            self._row_ended.set()
            places.release()

        try:
            async with asyncio.TaskGroup() as group:
                for row in rows:
                    await places.acquire()
                    async with self._turn:
                        group.create_task(run_row(row))
        except ExceptionGroup as failures:
            raise failures.exceptions[0] from None

    async def _capacity(self) -> int:
        with suppress(TimeoutError, ValueError, LookupError, TypeError):
            answer = await self._client.fetch("/capacity")
            return max(1, int(json.loads(answer.text)["capacity"]))
        return _UNKNOWN_CAPACITY

    async def _task(self) -> str:
        """What the model is mainly for, which a worker knows only once it has loaded it."""
        with suppress(UnreachableError, TimeoutError, ValueError, LookupError, TypeError):
            while True:
                status = json.loads((await self._client.fetch("/status")).text)
                if status["status"] != "LOADING":
                    return str(status["engine"]["tasks"][0])
                await asyncio.sleep(1)
        return "generate"

    async def _has_adapters(self) -> bool:
        with suppress(UnreachableError, TimeoutError, ValueError, LookupError, TypeError, AttributeError):
            models = json.loads((await self._client.fetch("/v1/models")).text)["data"]
            return any(model.get("parent") for model in models)
        return False

    async def _result(self, row: Row) -> Body:
        try:
            path, body = row.request(self._client, self._options)
        except EntryError as error:
            return row.failed("invalid_row", f"{row.entry.place}: {error}")
        failures = 0
        while True:
            try:
                answer = await self._admitted(path, body)
            except TimeoutError:
                return row.failed("timeout", f"no reply within --timeout ({self._client.target.timeout:g} s)")
            except UnreachableError as error:
                result = row.failed("connection", str(error))
            else:
                if answer.status == 401:
                    raise CommandError(f"{self._client.target.url} answered 401; pass the right --auth-token")
                result = row.answered(answer)
                if answer.status < 500:
                    return result
            if await self._is_up():
                failures += 1
                if failures == _ATTEMPTS:
                    return result
                await asyncio.sleep(failures)
            else:
                await self._wait_until_up()

    async def _admitted(self, path: str, body: Body) -> Answer:
        answer = await self._client.fetch(path, body)
        while answer.is_refusal:
            answer = await self._retry_in_turn(path, body, answer)
        return answer

    async def _retry_in_turn(self, path: str, body: Body, refusal: Answer) -> Answer:
        """Hold the turn, and ask again and again until an attempt is not refused at once."""
        attempt: asyncio.Task[Answer] | None = None
        try:
            async with self._turn:
                while True:
                    await self._pause(refusal.retry_after)
                    attempt = asyncio.create_task(self._client.fetch(path, body))
                    await asyncio.wait([attempt], timeout=_SECONDS_TO_REFUSE)
                    if not attempt.done() or not attempt.result().is_refusal:
                        break
                    refusal = attempt.result()
                self._row_ended.set()  # there may be room for the next in line too
            return await attempt
        finally:
            if attempt:  # After Ctrl-C it would outlive the session, and asyncio would print its failure.
                attempt.cancel()
                await asyncio.gather(attempt, return_exceptions=True)

    async def _pause(self, seconds: float) -> None:
        """Until the worker said to come back, or a row of ours has given up its place."""
        with suppress(TimeoutError):
            async with asyncio.timeout(min(seconds, _LONGEST_PAUSE)):  # `wait_for` can swallow a Ctrl-C
                await self._row_ended.wait()
        self._row_ended.clear()

    async def _is_up(self) -> bool:
        with suppress(UnreachableError, TimeoutError):
            return (await self._client.fetch("/ready")).status < 500
        return False

    async def _wait_until_up(self) -> None:
        url = self._client.target.url
        async with self._turn:
            for second in range(_SECONDS_TO_RETURN):
                if await self._is_up():
                    return
                if second == 0:
                    self._note(f"{url} is down; waiting up to {_SECONDS_TO_RETURN} s for it")
                await asyncio.sleep(1)
            raise CommandError(f"{url} has not come back. Run the same command again to go on")
