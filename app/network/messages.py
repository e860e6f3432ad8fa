"""What a live runner tells its orchestrator, and what it is told."""

import re
from typing import Annotated, Any

from pydantic import BaseModel, BeforeValidator, Field, SecretStr

from app.hardware import Gpu
from app.serving.worker import Worker
from app.settings import Settings

_UNIT_SECONDS = {"ns": 1e-9, "us": 1e-6, "µs": 1e-6, "ms": 1e-3, "s": 1, "m": 60, "h": 3600}
_DURATION_PART = re.compile(rf"(\d*\.?\d+)({'|'.join(_UNIT_SECONDS)})")


def go_seconds(duration: object) -> float:
    """The seconds in a duration as Go prints it, such as `5s` or `1m0.5s`."""
    if not isinstance(duration, str) or not duration or _DURATION_PART.sub("", duration):
        raise ValueError("not a Go duration")
    return sum(float(number) * _UNIT_SECONDS[unit] for number, unit in _DURATION_PART.findall(duration))


class HeartbeatReply(BaseModel):
    runner_id: str = Field(min_length=1)
    heartbeat_interval: Annotated[float, BeforeValidator(go_seconds)]
    heartbeat_secret: SecretStr | None = None  # only in the reply to a registration
    session_ids: list[str] | None = None


def describe_runner(settings: Settings, gpus: list[Gpu]) -> dict[str, Any]:
    """The part of a heartbeat that never changes."""
    description: dict[str, Any] = {
        "runner_url": settings.runner_url,
        "version": settings.version,
        "mode": "single-shot",  # each request is then a session
        "app": f"llm/{settings.model_name}",
        "price_info": {"price": settings.runner_price, "currency": "usd", "unit": settings.runner_price_unit},
    }
    if settings.runner_label:
        description["label"] = settings.runner_label
    if gpus:  # The protocol has room for one card: name the first, with the memory of all.
        vram_mb = sum(gpu.memory_total for gpu in gpus) // 2**20
        description["gpu"] = {"id": gpus[0].id, "name": gpus[0].name, "vram_mb": vram_mb}
    return description


def availability(worker: Worker) -> dict[str, Any]:
    """The part that changes. The orchestrator counts a request of several places as one session."""
    # An orchestrator takes payment only for a ready runner's sessions, so a drain is ready with no room.
    is_draining_sessions = worker.phase == "draining" and worker.sessions > 0
    if not worker.ready and not is_draining_sessions:
        return {"status": worker.phase, "capacity": worker.gate.capacity}
    capacity = min(worker.sessions + worker.free, worker.gate.capacity)
    status = "ready" if capacity else "busy"  # the orchestrator reads a capacity of 0 as 1
    return {"status": status, "capacity": capacity}
