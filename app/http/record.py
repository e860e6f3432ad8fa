"""One request's record, from which its log line and its metrics are made."""

import re
import time
from dataclasses import dataclass, field
from typing import Any

from app.http.errors import HUNG_UP
from runner import Usage

_FIELD_NAME = re.compile(r"\w{1,64}", re.ASCII)  # the rest of a field's path may hold the client's own keys


@dataclass
class RequestRecord:
    """What is known of one request. It holds no text of the client's but the id."""

    id: str
    arrived: float = field(default_factory=time.monotonic)
    status: int = HUNG_UP  # until a reply starts
    refusal: str | None = None
    field_at_fault: str | None = None
    ending: str | None = None  # how a reply ended early: "failed", "cancelled" or "stalled"
    usage: Usage | None = None
    parsed_bytes: int = 0  # an estimate of the memory that its parsed body takes
    image_bytes: int = 0  # its share of MAX_HELD_IMAGE_BYTES, which `parsed_bytes` leaves out
    gate_seconds: float = 0.0  # the wait for admission
    queue_seconds: float | None = None  # then the wait for the engine's first step
    first_token_seconds: float | None = None

    @property
    def outcome(self) -> str:
        if self.refusal:
            return "refused"
        if self.ending:
            return self.ending
        if self.status == HUNG_UP:
            return "cancelled"
        if self.status in (401, 403):
            return "unauthorized"
        if self.status < 400:
            return "ok"
        return "invalid" if self.status < 500 else "failed"

    def fields(self) -> dict[str, Any]:
        fields: dict[str, Any] = {"status": self.status, "outcome": self.outcome}
        if name := _FIELD_NAME.match(self.field_at_fault or ""):
            fields["field"] = name[0]
        if self.usage:
            fields["prompt_tokens"] = self.usage.prompt_tokens
            fields["cached_tokens"] = self.usage.cached_tokens
            fields["completion_tokens"] = self.usage.completion_tokens
        seconds = {
            "gate_ms": self.gate_seconds or None,
            "queue_ms": self.queue_seconds,
            "first_token_ms": self.first_token_seconds,
            "total_ms": time.monotonic() - self.arrived,
        }
        for label, value in seconds.items():
            if value is not None:
                fields[label] = round(value * 1000, 1)
        return fields
