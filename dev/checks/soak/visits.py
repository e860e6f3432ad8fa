"""Sends the soak's requests: to their end, checking each reply, or part of the way before hanging up."""

import asyncio
import json
import random
import socket
import struct
from contextlib import suppress
from dataclasses import dataclass
from typing import Any
from urllib.parse import urlsplit

import aiohttp

from app.client.events import EventReader, error_message
from dev.checks.soak.traffic import ADMIN_TOKEN, Ask

HANG_UP_STAGES = ("headers", "body", "sent", "waiting", "first bytes", "streaming", "not reading")


@dataclass
class Visit:
    """One request as its client saw it. `status` is None where the client hung up."""

    id: str
    ask: Ask
    status: int | None = None
    usage: dict[str, int] | None = None
    fault: str = ""


async def see_through(session: aiohttp.ClientSession, url: str, visit: Visit) -> None:
    ask = visit.ask
    try:
        async with session.request(
            ask.method, url + ask.path, data=ask.data, headers=_headers(visit)
        ) as reply:
            visit.status, body = reply.status, await reply.read()
        if reply.status == 503:
            visit.fault = "" if "Retry-After" in reply.headers else "a refusal without Retry-After"
        elif reply.status not in ask.statuses:
            visit.fault = f"HTTP {reply.status}: {error_message(body.decode())}"
        elif ask.choices:
            visit.fault = _check_generation(visit, body, streamed=reply.content_type == "text/event-stream")
    except (aiohttp.ClientError, TimeoutError, ValueError, LookupError) as error:
        visit.fault = f"no proper reply: {error!r}"


def _check_generation(visit: Visit, body: bytes, *, streamed: bool) -> str:
    ask = visit.ask
    texts = EventReader().feed(body) if streamed else [body.decode()]
    if streamed and texts.pop() != "[DONE]":
        return "the stream did not end with [DONE]"
    events: list[Any] = [json.loads(text) for text in texts]
    if "error" in events[-1]:
        return f"failed: {error_message(texts[-1])}"
    if "tokens_used" in events[-1]:
        visit.usage = {"total_tokens": events[-1]["tokens_used"]}
        return ""
    ends = sorted(
        choice["index"] for event in events for choice in event["choices"] if choice["finish_reason"]
    )
    if ends != list(range(ask.choices)):
        return f"of {ask.choices} choices, these ended: {ends}"
    usage = {name: events[-1]["usage"][f"{name}_tokens"] for name in ("prompt", "completion", "total")}
    visit.usage = {f"{name}_tokens": count for name, count in usage.items()}
    fewest, most = ask.completion_tokens
    if not fewest <= usage["completion"] <= most:
        return f"{usage['completion']} completion tokens, not {fewest} to {most}"
    if ask.prompt_tokens not in (None, usage["prompt"]):
        return f"{usage['prompt']} prompt tokens, not {ask.prompt_tokens}"
    return ""


async def hang_up(url: str, visit: Visit, rng: random.Random) -> None:
    """Leave at a random stage, with an orderly close or a reset."""
    ask = visit.ask
    address = urlsplit(url)
    stage = rng.choice(HANG_UP_STAGES)
    headers = {"Host": address.netloc, "Content-Length": len(ask.data), **_headers(visit)}
    lines = [f"{ask.method} {ask.path} HTTP/1.1", *(f"{name}: {value}" for name, value in headers.items())]
    head = "\r\n".join([*lines, "", ""]).encode()
    cut = {"headers": len(head) // 2, "body": len(head) + len(ask.data) // 2}.get(stage)
    reader, writer = await asyncio.open_connection(address.hostname, address.port)
    writer.write((head + ask.data)[:cut])
    with suppress(TimeoutError, ConnectionError):
        if stage == "waiting":
            await asyncio.sleep(rng.uniform(0, 0.02))
        elif stage in ("first bytes", "streaming", "not reading"):
            await asyncio.wait_for(reader.read(2**16), 2)
        if stage == "streaming":
            await asyncio.wait_for(reader.read(2**16), 0.3)
        elif stage == "not reading":
            await asyncio.sleep(0.1)
    if rng.random() < 0.5 and not writer.is_closing():
        reset_on_close = struct.pack("ii", 1, 0)
        writer.get_extra_info("socket").setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, reset_on_close)
    writer.close()


def _headers(visit: Visit) -> dict[str, str]:
    return {
        "Content-Type": visit.ask.content_type,
        "Authorization": f"Bearer {ADMIN_TOKEN}",
        "X-Request-Id": visit.id,
    }
