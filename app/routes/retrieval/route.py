"""The routes of an embedding model and of a reranker."""

from collections.abc import Callable
from functools import partial

from fastapi import APIRouter, Request, Response

from app.http.auth import Authenticated
from app.http.body import read_body, while_connected
from app.http.errors import ApiError, OpenAIError, documented
from app.http.openapi import request_body
from app.http.pacing import apart
from app.routes.fields import cache_salt_for, check_model
from app.routes.retrieval.formats import embedding_list, ranking
from app.routes.retrieval.schemas import EmbeddingList, EmbeddingRequest, RerankRequest, RerankResponse
from app.serving.pooling import run_pooling
from app.serving.worker import CurrentWorker
from app.settings import Settings
from runner import PoolingOutput

router = APIRouter(
    tags=["Embeddings and reranking"],
    responses=documented(400, 401, 404, 408, 413, 500, 503, shape=OpenAIError),
)
_INLINE_INPUTS = 8  # The event loop takes about a millisecond to write so many.


@router.post(
    "/v1/embeddings",
    operation_id="createEmbedding",
    response_model=EmbeddingList,
    openapi_extra=request_body(EmbeddingRequest),
)
async def embeddings(request: Request, worker: CurrentWorker, caller: Authenticated) -> Response:
    """A vector for each text, or for each list of token ids."""
    body = await read_body(request, worker.settings)
    asked = await body.as_json(EmbeddingRequest, token_ids=True)
    check_model(worker, asked.model)
    _check_repeated("instruction", asked.instruction, len(asked.input), worker.settings)
    params, salt = asked.params(), cache_salt_for(asked.cache_salt, caller)
    pooling = run_pooling(
        worker,
        request.state.record,
        "embed",
        lambda llm: llm.prepare_embed(asked.input, params, cache_salt=salt),
    )
    output = await while_connected(request.receive, pooling)
    return await _reply(partial(embedding_list, asked, worker.model_name), output)


async def rerank(request: Request, worker: CurrentWorker, caller: Authenticated) -> Response:
    """The documents in order of their relevance to the query."""
    body = await read_body(request, worker.settings)
    asked = await body.as_json(RerankRequest)
    check_model(worker, asked.model)
    _check_repeated("query", asked.query, len(asked.documents), worker.settings)
    _check_repeated("instruction", asked.instruction, len(asked.documents), worker.settings)
    params, salt = asked.params(), cache_salt_for(asked.cache_salt, caller)
    pooling = run_pooling(
        worker,
        request.state.record,
        "rerank",
        lambda llm: llm.prepare_rerank(asked.query, asked.documents, params, cache_salt=salt),
    )
    output = await while_connected(request.receive, pooling)
    return await _reply(partial(ranking, asked, worker.model_name), output)


for _path, _name in {"/rerank": "rerank", "/v1/rerank": "rerankV1", "/v2/rerank": "rerankV2"}.items():
    router.post(
        _path, operation_id=_name, response_model=RerankResponse, openapi_extra=request_body(RerankRequest)
    )(rerank)


def _check_repeated(field: str, text: str | None, times: int, settings: Settings) -> None:
    """It is joined to every input, so a small body could otherwise ask for gigabytes of tokens."""
    if len(text or "") * times > settings.max_body_bytes:
        limit = f"MAX_BODY_BYTES ({settings.max_body_bytes:,})"
        message = f"{field}, repeated for each of {times:,} inputs, exceeds {limit}; shorten it or send fewer"
        raise ApiError(400, message, field=field)


async def _reply(write: Callable[[PoolingOutput], bytes], output: PoolingOutput) -> Response:
    is_large = len(output.values) > _INLINE_INPUTS
    body = await apart(partial(write, output)) if is_large else write(output)
    return Response(body, media_type="application/json")
