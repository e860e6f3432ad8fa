"""Writes embeddings and rankings as JSON."""

import base64
import uuid
from typing import Any

from pydantic_core import to_json

from app.http.pacing import paced
from app.routes.retrieval.schemas import EmbeddingRequest, RerankRequest
from runner import PoolingOutput, RankedDocument


def embedding_list(asked: EmbeddingRequest, model: str, output: PoolingOutput) -> bytes:
    def item(index: int) -> dict[str, Any]:
        vector = output.values[index]
        if asked.encoding_format == "base64":
            embedding = base64.b64encode(vector.astype("<f4").tobytes()).decode()
        else:
            embedding = vector.tolist()
        return {"object": "embedding", "index": index, "embedding": embedding}

    data = paced(item, range(len(output.values)))
    return to_json({"object": "list", "model": model, "data": data, "usage": _usage(output)})


def ranking(asked: RerankRequest, model: str, output: PoolingOutput) -> bytes:
    def result(ranked: RankedDocument) -> dict[str, Any]:
        document = {"text": asked.documents[ranked.index]}
        return {"index": ranked.index, "document": document, "relevance_score": ranked.score}

    results = paced(result, output.ranking()[: asked.top_n or None])
    reply_id = f"score-{uuid.uuid4().hex}"
    return to_json({"id": reply_id, "model": model, "usage": _usage(output), "results": results})


def _usage(output: PoolingOutput) -> dict[str, int]:
    return {"prompt_tokens": output.usage.prompt_tokens, "total_tokens": output.usage.total_tokens}
