"""`POST /v1/responses`, which OpenAI's newer clients and agent frameworks call."""

from functools import partial

from fastapi import APIRouter, Request, Response

from app.http.auth import Authenticated
from app.http.body import read_body
from app.http.errors import ApiError, OpenAIError, documented, stream_errors
from app.http.openapi import request_body, streamed
from app.routes.fields import chosen_adapter
from app.routes.responses.conversation import as_chat
from app.routes.responses.formats import ResponsesFormat
from app.routes.responses.schemas import ResponseReply, ResponseRequest
from app.serving.responses import GenerationResponse
from app.serving.worker import CurrentWorker
from runner import Usage

router = APIRouter(tags=["OpenAI"])


@router.post(
    "/v1/responses",
    operation_id="createResponse",
    response_model=ResponseReply,
    openapi_extra=request_body(ResponseRequest),
    responses=streamed("The response, or its events.", 'event: response.created\ndata: {"response":{…}}\n\n')
    | documented(400, 401, 403, 404, 408, 413, 500, 503, shape=OpenAIError),
)
async def create_response(request: Request, worker: CurrentWorker, caller: Authenticated) -> Response:
    """Reply to a text, or to a conversation given as items. Nothing is stored."""
    body = await read_body(request, worker.settings, images=worker.room_for_images)
    asked = await body.as_json(ResponseRequest)
    adapter = chosen_adapter(worker, asked.model)
    chat, tools = as_chat(asked, worker.settings)
    job = asked.job([chat], caller, adapter, max_tokens=asked.max_tokens)
    wire = ResponsesFormat(asked, tools, adapter or worker.model_name)
    if job.stream and _is_from_codex(request):
        stream_errors(request, partial(_overflow_for_codex, wire))
    return GenerationResponse(worker, job, lambda _: wire)


def _is_from_codex(request: Request) -> bool:
    return any("codex" in request.headers.get(name, "").lower() for name in ("originator", "user-agent"))


async def _overflow_for_codex(wire: ResponsesFormat, error: ApiError) -> bytes | None:
    """Codex compacts its history on this code, but looks for it only in a stream's `response.failed`."""
    if error.code != "context_length_exceeded":
        return None
    return wire.opening(Usage()) + wire.failure(error, [0], Usage())
