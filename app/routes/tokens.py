"""Text to token ids and back, under vLLM's field names and llama.cpp's."""

import asyncio
import threading
from functools import partial
from typing import Annotated

from fastapi import APIRouter, Depends, Request
from pydantic import AliasChoices, BaseModel, Field

import runner
from app.http.auth import authenticate
from app.http.body import read_body, while_connected
from app.http.errors import ApiError, documented
from app.http.inline_images import is_image
from app.http.openapi import request_body
from app.routes.fields import Items, Messages, example
from app.routes.openai.schemas import Conversation
from app.serving.worker import CurrentWorker, Worker

router = APIRouter(
    tags=["Tokens"], dependencies=[Depends(authenticate)], responses=documented(400, 401, 408, 413, 500, 503)
)


class TokenizeRequest(Conversation):
    """Give `prompt` (also named `content`) or `messages`."""

    model_config = example({"prompt": "Hello"})

    prompt: str | None = Field(None, validation_alias=AliasChoices("prompt", "content"))
    messages: Messages | None = None
    add_special_tokens: bool | None = Field(
        True, validation_alias=AliasChoices("add_special_tokens", "add_special")
    )


class TokenizeResponse(BaseModel):
    tokens: list[int]
    count: int
    max_model_len: int


class DetokenizeRequest(BaseModel):
    model_config = example({"tokens": [72, 105]})

    tokens: Items[Annotated[int, Field(strict=True, ge=0)]]  # checked with no call to Python


class DetokenizeResponse(BaseModel):
    """The same text under both names."""

    prompt: str
    content: str


@router.post("/tokenize", operation_id="tokenize", openapi_extra=request_body(TokenizeRequest))
async def tokenize(request: Request, worker: CurrentWorker) -> TokenizeResponse:
    """The ids that the model would be given for a text or a conversation."""
    body = await read_body(request, worker.settings, "max_tokenize_bytes", images=worker.room_for_images)
    asked = await body.as_json(TokenizeRequest)
    prompt = asked.conversation(asked.messages, worker.settings) if asked.messages else asked.prompt
    has_both = asked.messages is not None and asked.prompt is not None
    if prompt is None or has_both:
        raise ApiError(400, "give either prompt or messages", field="prompt")
    llm = await worker.pipeline()
    add_special_tokens = asked.add_special_tokens is not False and prompt != ""  # no text, no tokens
    tokens = await tokens_of(prompt, llm, worker, request, add_special_tokens=add_special_tokens)
    return TokenizeResponse(tokens=tokens, count=len(tokens), max_model_len=llm.info.max_model_len)


@router.post("/detokenize", operation_id="detokenize", openapi_extra=request_body(DetokenizeRequest))
async def detokenize(request: Request, worker: CurrentWorker) -> DetokenizeResponse:
    """The text of some token ids."""
    body = await read_body(request, worker.settings, "max_tokenize_bytes")
    asked = await body.as_json(DetokenizeRequest, token_ids=True)
    llm = await worker.pipeline()
    loop = asyncio.get_running_loop()
    text = await loop.run_in_executor(worker.tokenize_thread, llm.detokenize, asked.tokens)
    return DetokenizeResponse(prompt=text, content=text)


async def tokens_of(
    prompt: str | runner.Chat,
    llm: "runner.LLMPipeline",
    worker: Worker,
    request: Request,
    *,
    add_special_tokens: bool = True,
) -> list[int]:
    """Images can take seconds to read, so they wait apart from text, and stop when their client leaves."""
    thread = worker.image_tokenize_thread if _has_images(prompt) else worker.tokenize_thread
    ended = threading.Event()
    work = partial(llm.tokenize, prompt, add_special_tokens=add_special_tokens, cancelled=ended)

    async def in_turn() -> list[int]:
        return await asyncio.get_running_loop().run_in_executor(thread, work)

    try:
        return await while_connected(request.receive, in_turn())
    except runner.OverloadedError as error:
        raise worker.refusal("speed", str(error), error.retry_after) from None
    finally:
        ended.set()


def _has_images(prompt: str | runner.Chat) -> bool:
    if isinstance(prompt, str):
        return False
    contents = [message.get("content") for message in prompt.messages]
    return any(is_image(part) for parts in contents if isinstance(parts, list) for part in parts)
