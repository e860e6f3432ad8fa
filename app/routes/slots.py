"""Slots, as llama.cpp's server has them: list them, and save, restore or erase one."""

import asyncio
import time
from collections.abc import AsyncIterator
from contextlib import AsyncExitStack, asynccontextmanager
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Query, Request
from pydantic import BaseModel, Field

from app.http.auth import Authenticated
from app.http.body import read_body, while_connected
from app.http.errors import ApiError, documented
from app.http.openapi import request_body
from app.routes.fields import example
from app.serving.gate import Place
from app.serving.slot_files import SlotFolder
from app.serving.worker import CurrentWorker, Worker

router = APIRouter(tags=["Slots"], responses=documented(400, 401, 503))

# Nothing here holds a client's text, token ids or seed.
_SHOWN_PARAMS = (
    *("max_tokens", "min_tokens", "n", "ignore_eos", "temperature", "top_k", "top_p", "min_p", "typical_p"),
    *("mirostat", "mirostat_tau", "mirostat_eta"),
    *("presence_penalty", "frequency_penalty", "repetition_penalty", "repeat_last_n"),
)


class NextToken(BaseModel):
    has_next_token: bool
    n_remain: int = Field(default=-1, description="-1: no limit.")
    n_decoded: int = 0


class SlotState(BaseModel):
    id: int
    id_task: int = Field(description="The serial number of the slot's sequence; -1 when it has none.")
    n_ctx: int = Field(description="0 while the model loads.")
    is_processing: bool
    params: dict[str, Any]
    next_token: NextToken


class SlotFile(BaseModel):
    model_config = example({"filename": "alice.state"})

    filename: str


class SlotSaved(BaseModel):
    id_slot: int
    filename: str
    n_saved: int
    n_written: int
    timings: dict[str, float]


class SlotRestored(BaseModel):
    id_slot: int
    filename: str
    n_restored: int
    n_read: int
    timings: dict[str, float]


class SlotErased(BaseModel):
    id_slot: int
    n_erased: int


@router.get("/slots", operation_id="listSlots")
async def list_slots(
    worker: CurrentWorker,
    caller: Authenticated,
    fail_on_no_slot: Annotated[bool, Query(description="Answer 503 if none is free.")] = False,
) -> list[SlotState]:
    """Every slot. A live runner's clients see only which ones are busy."""
    if fail_on_no_slot and not worker.gate.free:
        raise ApiError(503, "no slot is free", headers={"Retry-After": "1"})
    return [_state(worker, place, in_detail=not caller.is_stranger) for place in worker.gate.places]


@router.post(
    "/slots/{id_slot}",
    operation_id="actOnSlot",
    openapi_extra=request_body(SlotFile, required=False),
    responses=documented(403, 408, 413, 500, 507),
)
async def act_on_slot(
    id_slot: int,
    action: Literal["save", "restore", "erase"],
    request: Request,
    worker: CurrentWorker,
    caller: Authenticated,
) -> SlotSaved | SlotRestored | SlotErased:
    """Needs ADMIN_TOKEN. The slot counts as busy meanwhile. Erasing takes no body."""
    caller.require_admin(f"the slot action {action!r}")
    if action == "erase":
        return await _erase(request, worker, id_slot)
    folder: SlotFolder | None = request.app.state.slot_folder
    if folder is None:
        raise ApiError(
            400, "saving and restoring are off; start the worker with SLOT_SAVE_PATH set to a folder"
        )
    body = await read_body(request, worker.settings)
    name = (await body.as_json(SlotFile)).filename
    async with _holding(request, worker, id_slot) as place:
        started = time.monotonic()
        work = folder.save if action == "save" else folder.restore
        loop = asyncio.get_running_loop()
        tokens, size = await loop.run_in_executor(worker.disk_thread, work, worker.slots[id_slot], name)
        timings = {f"{action}_ms": round((time.monotonic() - started) * 1000, 3)}
        if action == "save":
            return SlotSaved(id_slot=id_slot, filename=name, n_saved=tokens, n_written=size, timings=timings)
        worker.gate.mark_filled(place)
        return SlotRestored(id_slot=id_slot, filename=name, n_restored=tokens, n_read=size, timings=timings)


@asynccontextmanager
async def _holding(request: Request, worker: Worker, id_slot: int) -> AsyncIterator[Place]:
    """The slot's place, once the model has loaded. A client that leaves ends the wait, but not the action."""
    async with AsyncExitStack() as held:
        admission = held.enter_async_context(worker.admit(request.state.record, 1, id_slot))
        permit = await while_connected(request.receive, admission)
        await worker.pipeline("generate")
        yield permit.places[0]


async def _erase(request: Request, worker: Worker, id_slot: int) -> SlotErased:
    async with _holding(request, worker, id_slot) as place:
        tokens = await asyncio.to_thread(worker.slots[id_slot].erase)
        worker.gate.mark_empty(place)
        return SlotErased(id_slot=id_slot, n_erased=tokens)


def _state(worker: Worker, place: Place, *, in_detail: bool) -> SlotState:
    params = {}
    next_token = NextToken(has_next_token=place.busy)
    slot = worker.slots[place.id] if in_detail and worker.slots else None
    sampling = slot.params if slot else None
    if slot and sampling:
        params = {name: getattr(sampling, name) for name in _SHOWN_PARAMS}
        next_token = NextToken(has_next_token=place.busy, n_remain=slot.n_remain, n_decoded=slot.n_decoded)
    return SlotState(
        id=place.id,
        id_task=place.task,
        n_ctx=worker.llm.info.max_model_len if worker.llm else 0,
        is_processing=place.busy,
        params=params,
        next_token=next_token,
    )
