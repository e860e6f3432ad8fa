"""The routes that Anthropic's clients call."""

from fastapi import APIRouter, Depends, Request, Response

from app.http.auth import Authenticated, authenticate
from app.http.body import read_body
from app.http.errors import AnthropicError, documented
from app.http.openapi import request_body, streamed
from app.routes.anthropic.conversation import as_chat
from app.routes.anthropic.formats import MessageFormat
from app.routes.anthropic.schemas import CountTokensRequest, MessageReply, MessagesRequest, TokenCount
from app.routes.fields import chosen_adapter
from app.routes.tokens import tokens_of
from app.serving.responses import GenerationResponse
from app.serving.worker import CurrentWorker

router = APIRouter(
    prefix="/v1/messages",
    tags=["Anthropic"],
    dependencies=[Depends(authenticate)],
    responses=documented(400, 401, 403, 404, 408, 413, 500, 503, shape=AnthropicError),
)


@router.post(
    "",
    operation_id="createMessage",
    response_model=MessageReply,
    openapi_extra=request_body(MessagesRequest),
    responses=streamed(
        "The message, or its events.", 'event: message_stop\ndata: {"type":"message_stop"}\n\n'
    ),
)
async def create_message(request: Request, worker: CurrentWorker, caller: Authenticated) -> Response:
    """Reply to a conversation. If its last message is the assistant's, the reply continues that."""
    body = await read_body(request, worker.settings, images=worker.room_for_images)
    asked = await body.as_json(MessagesRequest)
    adapter = chosen_adapter(worker, asked.model)
    budget = asked.thinking.budget_tokens if asked.thinking else None
    job = asked.job(
        [as_chat(asked, worker.settings)],
        caller,
        adapter,
        max_tokens=asked.max_tokens,
        thinking_token_budget=budget or asked.thinking_token_budget,
    )
    return GenerationResponse(
        worker, job, lambda generation: MessageFormat(adapter or worker.model_name, generation.max_tokens)
    )


@router.post(
    "/count_tokens", operation_id="countMessageTokens", openapi_extra=request_body(CountTokensRequest)
)
async def count_tokens(request: Request, worker: CurrentWorker) -> TokenCount:
    """The length of the prompt that the model would be given."""
    body = await read_body(request, worker.settings, "max_tokenize_bytes", images=worker.room_for_images)
    asked = await body.as_json(CountTokensRequest)
    chosen_adapter(worker, asked.model)  # All have the same tokenizer, but the name must be served.
    chat = as_chat(asked, worker.settings)
    llm = await worker.pipeline("generate")
    tokens = await tokens_of(chat, llm, worker, request)
    return TokenCount(input_tokens=len(tokens))
