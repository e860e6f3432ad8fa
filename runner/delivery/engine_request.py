"""Says what a prepared request asks of the engine."""

from collections.abc import Sequence

from runner.batching.messages import EngineRequest, GenerationSettings
from runner.errors import InvalidRequestError
from runner.request import Recipe, Request, salt_bytes
from runner.sampling.state import Draw
from runner.status import ModelInfo


def engine_request(
    info: ModelInfo,
    request: Request,
    recipe: Recipe,
    *,
    context: int | None = None,
    earlier: Sequence[Draw] = (),
    max_unread: int | None = None,
) -> EngineRequest:
    """`earlier` has the draws of a reply that is being resumed. The prompt ends with their tokens."""
    if request._inputs is not None and request._inputs.embeddings and not info.vision:
        raise InvalidRequestError("the request has images, but this model reads only text", "messages")
    limit = info.max_model_len - recipe.start
    if recipe.params.max_tokens is not None:
        limit = min(limit, recipe.params.max_tokens)
    generation = None
    if limit > 0:
        generation = GenerationSettings(
            rules=request._rules,
            seed=recipe.seed,
            first_index=recipe.index,
            start=recipe.start,
            limit=limit,
            earlier=tuple(earlier),
        )
    return EngineRequest(
        prompt=request.prompt_token_ids,
        salt=salt_bytes(request.cache_salt) if request.cache_prompt else None,
        block_hashes=request._block_hashes.get(info.block_size, ()),
        request_inputs=request._inputs,
        context=context,
        prompt_logprobs=None if earlier else recipe.params.prompt_logprobs,
        generation=generation,
        # Or gathering alone could put a reader that keeps up over its limit.
        max_gathered=None if max_unread is None else max_unread // 2 + 1,
    )
