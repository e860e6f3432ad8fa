"""The routes that OpenAI's clients call."""

from functools import partial

from fastapi import APIRouter, Depends, Request, Response

from app.http.auth import Authenticated, authenticate
from app.http.body import read_body
from app.http.errors import ApiError, OpenAIError, documented
from app.http.openapi import request_body, streamed
from app.routes.fields import check_limit, chosen_adapter
from app.routes.openai.formats import ChatFormat, TextFormat
from app.routes.openai.schemas import (
    ChatCompletion,
    ChatRequest,
    CompletionRequest,
    ModelCard,
    ModelList,
    OpenAIFields,
    TextCompletion,
)
from app.serving.responses import GenerationResponse
from app.serving.worker import CurrentWorker, Worker

router = APIRouter(
    prefix="/v1",
    tags=["OpenAI"],
    dependencies=[Depends(authenticate)],
    responses=documented(401, shape=OpenAIError),
)
_REPLIES = streamed(
    "The completion, or its chunks.", 'data: {"id":"…","choices":[…]}\n\ndata: [DONE]\n\n'
) | documented(400, 403, 404, 408, 413, 500, 503, shape=OpenAIError)


@router.post(
    "/chat/completions",
    operation_id="createChatCompletion",
    response_model=ChatCompletion,
    openapi_extra=request_body(ChatRequest),
    responses=_REPLIES,
)
async def chat_completion(request: Request, worker: CurrentWorker, caller: Authenticated) -> Response:
    """Reply to a conversation, through the model's chat template."""
    body = await read_body(request, worker.settings, images=worker.room_for_images)
    asked = await body.as_json(ChatRequest)
    adapter = chosen_adapter(worker, asked.model)
    alternatives = asked.top_logprobs or 0
    check_limit("top_logprobs", alternatives, worker.settings, "max_top_logprobs")
    if alternatives and not asked.logprobs:
        raise ApiError(400, "top_logprobs needs logprobs to be true", field="top_logprobs")
    job = asked.job(
        [asked.conversation(asked.messages, worker.settings)],
        caller,
        adapter,
        max_tokens=asked.max_completion_tokens or asked.max_tokens,
        logprobs=alternatives if asked.logprobs else None,
        prompt_logprobs=_prompt_logprobs(asked, worker),
    )
    return GenerationResponse(worker, job, partial(ChatFormat, asked, adapter or worker.model_name))


@router.post(
    "/completions",
    operation_id="createCompletion",
    response_model=TextCompletion,
    openapi_extra=request_body(CompletionRequest),
    responses=_REPLIES,
)
async def text_completion(request: Request, worker: CurrentWorker, caller: Authenticated) -> Response:
    """Continue text or token ids as they are. Each prompt of a list gets `n` choices, in order."""
    body = await read_body(request, worker.settings)
    asked = await body.as_json(CompletionRequest, token_ids=True)
    adapter = chosen_adapter(worker, asked.model)
    check_limit("prompt", len(asked.prompt), worker.settings, "max_prompts")
    check_limit("logprobs", asked.logprobs or 0, worker.settings, "max_top_logprobs")
    prompt_logprobs = _prompt_logprobs(asked, worker)
    if asked.echo and asked.logprobs is not None:  # the echoed prompt has them too
        prompt_logprobs = max(asked.logprobs, prompt_logprobs or 0)
    job = asked.job(
        asked.prompts(), caller, adapter, logprobs=asked.logprobs, prompt_logprobs=prompt_logprobs
    )
    return GenerationResponse(worker, job, partial(TextFormat, asked, adapter or worker.model_name))


@router.get("/models", operation_id="listModels")
async def list_models(worker: CurrentWorker) -> ModelList:
    """The model that this worker serves, under each of its names, and then its adapters."""
    names = dict.fromkeys(worker.settings.listed_model_names or [worker.model_name])
    return ModelList(data=[_card(worker, name) for name in (*names, *worker.adapters)])


@router.get(
    "/models/{model:path}", operation_id="retrieveModel", responses=documented(404, shape=OpenAIError)
)
async def retrieve_model(model: str, worker: CurrentWorker) -> ModelCard:
    """One of those, by its name."""
    base_name = model if model in worker.settings.listed_model_names else worker.model_name
    return _card(worker, chosen_adapter(worker, model) or base_name)


def _card(worker: Worker, name: str) -> ModelCard:
    parent = worker.model_name if name in worker.adapters else None
    card = partial(ModelCard, id=name, created=worker.started_at, parent=parent)
    if worker.llm is None:
        return card(max_model_len=None, tasks=None, input_modalities=None)
    info = worker.llm.info
    modalities = ("text", "image") if info.vision else ("text",)
    return card(max_model_len=info.max_model_len, tasks=info.tasks, input_modalities=modalities)


def _prompt_logprobs(asked: OpenAIFields, worker: Worker) -> int | None:
    check_limit("prompt_logprobs", asked.prompt_logprobs or 0, worker.settings, "max_top_logprobs")
    if asked.stream and asked.prompt_logprobs:
        raise ApiError(400, "prompt_logprobs cannot be streamed; leave out stream", field="prompt_logprobs")
    return None if asked.stream else asked.prompt_logprobs
