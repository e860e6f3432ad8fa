"""Keeps the worker registered for as long as it runs. No failure here ever stops it from serving."""

import asyncio
import contextlib
import logging
import time
from collections.abc import AsyncIterator, Callable
from typing import Any

import aiohttp

from app.hardware import visible_gpus
from app.network.messages import describe_runner
from app.network.orchestrator import Orchestrator, OrchestratorError
from app.settings import Settings

logger = logging.getLogger(__name__)

_FIRST_INTERVAL = 1.0  # between attempts, until an orchestrator names its own
_STATUS_POLL = 0.05

ReadStatus = Callable[[], dict[str, Any]]


@contextlib.asynccontextmanager
async def registered(settings: Settings, read_status: ReadStatus) -> AsyncIterator[None]:
    """Be a live runner within the block, if the settings name an orchestrator.

    `read_status()` gives the fields of a heartbeat that change.
    """
    if settings.orchestrator_url is None or settings.orchestrator_secret is None:
        yield
        return
    description = describe_runner(settings, await asyncio.to_thread(visible_gpus))
    connector = aiohttp.TCPConnector(ssl=settings.orchestrator_verify_tls)
    async with aiohttp.ClientSession(connector=connector) as http:
        secret = settings.orchestrator_secret.get_secret_value()
        orchestrator = Orchestrator(http, settings.orchestrator_url, secret)
        beating = asyncio.create_task(_keep_beating(orchestrator, description, read_status))
        try:
            yield
        finally:
            beating.cancel()
            await asyncio.wait([beating])
            try:
                await orchestrator.unregister()
            except OrchestratorError as error:
                logger.warning("Could not unregister, so the registration is left to expire: %s", error)


async def _keep_beating(
    orchestrator: Orchestrator, description: dict[str, Any], read_status: ReadStatus
) -> None:
    interval = _FIRST_INTERVAL
    trouble = None  # why the latest heartbeat failed
    while True:
        status = read_status()
        try:
            interval = await orchestrator.heartbeat(description | status)
        except OrchestratorError as error:
            if trouble != str(error):  # one line for an outage, not one for each attempt
                logger.warning("A heartbeat to the orchestrator failed, and will be repeated: %s", error)
            trouble = str(error)
        else:
            if trouble:
                logger.info("Heartbeats reach the orchestrator again")
            trouble = None
        await _wait_for_change(read_status, status, interval)


async def _wait_for_change(read_status: ReadStatus, reported: dict[str, Any], seconds: float) -> None:
    """A change is reported at once: work sent to a full or draining worker would be refused."""
    due = time.monotonic() + seconds
    while True:
        await asyncio.sleep(_STATUS_POLL)
        if time.monotonic() >= due or read_status() != reported:
            return
