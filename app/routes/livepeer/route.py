"""`POST /llm`, shaped by what Livepeer's orchestrator and gateway do with each reply."""

from functools import partial

from fastapi import APIRouter, Request, Response

from app.http.auth import Authenticated
from app.http.body import Body, read_body
from app.http.errors import ApiError, documented, stream_errors
from app.http.openapi import request_body, streamed
from app.routes.fields import not_served
from app.routes.livepeer.formats import FormFormat, JsonFormat
from app.routes.livepeer.schemas import LLMForm, LLMFormResponse, LLMRequest, LLMResponse, StreamFlag
from app.serving.responses import GenerationResponse, WireFormat
from app.serving.worker import CurrentWorker, Worker
from runner import Chunk, Usage

router = APIRouter(tags=["Livepeer"])


@router.post(
    "/llm",
    operation_id="genLLM",
    summary="Generate a reply",
    response_model=LLMResponse | LLMFormResponse,
    openapi_extra=request_body(LLMRequest, form=LLMForm),
    responses=streamed(
        "The reply, or its events.", 'data: {"chunk":"Hi"}\n\ndata: {"tokens_used":9}\n\ndata: [DONE]\n\n'
    )
    | documented(400, 401, 403, 408, 413, 500, 503),
)
async def llm(request: Request, worker: CurrentWorker, caller: Authenticated) -> Response:
    """The content type chooses between JSON and the form that was first released."""
    body = await read_body(request, worker.settings, images=worker.room_for_images)
    wire = FormFormat() if body.is_form else JsonFormat(worker.model_name)
    if worker.settings.serves_gateway:
        stream_errors(request, partial(_mistake_as_stream, body, wire))
    asked = await body.as_form(LLMForm) if body.is_form else await body.as_json(LLMRequest)
    adapter = _chosen_adapter(worker, asked)
    if adapter and not body.is_form:
        wire = JsonFormat(adapter)
    budget = asked.thinking_token_budget
    effort = worker.settings.reasoning_effort
    # A gateway drops reasoning, so a reply that only thinks would be paid for and empty.
    if worker.settings.serves_gateway and not (effort or budget):
        effort = "none"
    if budget is None:
        budget = (asked.max_tokens or 0) // 2
    job = asked.job([asked.chat(asked.messages, effort)], caller, adapter, thinking_token_budget=budget)
    if job.choices > 1 and (job.stream or body.is_form):
        message = "n: a stream or a form on /llm has one choice; use /v1/chat/completions for more"
        raise ApiError(400, message, field="n")
    return GenerationResponse(worker, job, lambda _: wire)


def _chosen_adapter(worker: Worker, asked: LLMForm | LLMRequest) -> str | None:
    field, name = ("model_id", asked.model_id) if isinstance(asked, LLMForm) else ("model", asked.model)
    adapter = worker.adapter_named(name)
    if adapter is None and not worker.serves(name):
        raise ApiError(400, f"{field}: {not_served(worker, name)}", field=field)
    return adapter


async def _mistake_as_stream(body: Body, wire: WireFormat, error: ApiError) -> bytes | None:
    """A gateway suspends the orchestrator for any status but 200, even when its own client is at fault."""
    if error.status not in (400, 403):
        return None
    try:
        asked = await body.as_form(StreamFlag) if body.is_form else await body.as_json(StreamFlag)
    except ApiError:
        return None
    if not asked.stream:
        return None
    # The relay passes on no `error` field, so the reason is also the reply's text.
    return wire.events(Chunk(text=f"Invalid request: {error}")) + wire.failure(error, [0], Usage())
