"""Checks and tokenises a request to embed or rerank, on the caller's thread."""

from collections.abc import Iterable, Mapping, Sequence
from numbers import Integral
from typing import Any

from runner.checkpoint.pooling.pooler import Pooler
from runner.engine.cache.hashes import hash_blocks
from runner.engine.sequence import Sequence as EngineSequence
from runner.errors import InvalidRequestError
from runner.model.interface import ServedModel
from runner.params import PoolingInput, PoolingParams
from runner.request import PoolingRequest, salt_bytes
from runner.text.inputs.encoder import InputEncoder
from runner.text.inputs.special_tokens import TokenizedInput


class PoolingPreparer:
    """Everything that can be wrong with a request is found here, before it takes any of the engine's time."""

    def __init__(self, model: ServedModel, pooler: Pooler, chat_template: str | None) -> None:
        self._info = model.info
        self._pooler = pooler
        self._encoder = InputEncoder(
            model.tokenizer,
            pooler.text,
            pairs=pooler.task == "rerank",
            vocab_size=model.info.vocab_size,
            template=chat_template,
        )

    def embed(
        self, inputs: PoolingInput | Iterable[PoolingInput], params: PoolingParams, cache_salt: str | None
    ) -> PoolingRequest:
        listed = _listed(inputs, "input")
        if isinstance(listed[0], Integral):
            listed = [listed]
        encoded = self._encoder.texts(listed, params)
        skips_prompt = isinstance(listed[0], str) and not self._pooler.includes_prompt
        unpooled_tokens = self._encoder.prompt_length(params) if skips_prompt else 0
        return self._request(encoded, params, cache_salt, unpooled_tokens)

    def rerank(
        self, query: str, documents: Iterable[str], params: PoolingParams, cache_salt: str | None
    ) -> PoolingRequest:
        encoded = self._encoder.pairs(query, _listed(documents, "documents"), params)
        for token_ids, _ in encoded:
            while len(token_ids) > 1 and token_ids[-1] == self._pooler.skipped_last_token:
                token_ids.pop()
        return self._request(encoded, params, cache_salt)

    def _request(
        self,
        inputs: list[TokenizedInput],
        params: PoolingParams,
        cache_salt: str | None,
        unpooled_tokens: int = 0,
    ) -> PoolingRequest:
        most = self._pooler.dimensions
        if params.dimensions is not None and params.dimensions > most:
            message = f"dimensions ({params.dimensions!s:.40}) exceeds this model's {most:,}"
            raise InvalidRequestError(message, "dimensions")
        hashes = (
            [self._block_hashes(each.token_ids, cache_salt) for each in inputs] if self._info.paged else []
        )
        return PoolingRequest(
            params=params,
            prompt_tokens=sum(len(each.token_ids) for each in inputs),
            cache_salt=cache_salt,
            _inputs=inputs,
            _unpooled_tokens=unpooled_tokens,
            _block_hashes=hashes,
        )

    def _block_hashes(self, token_ids: list[int], cache_salt: str | None) -> Sequence[bytes]:
        sequence = EngineSequence(token_ids, salt_bytes(cache_salt))
        hash_blocks(sequence, len(token_ids), self._info.block_size)
        return sequence.block_hashes


def _listed(given: Any, field: str) -> list[Any]:
    if isinstance(given, str):
        return [given]
    if isinstance(given, bytes | Mapping) or not isinstance(given, Iterable):
        raise InvalidRequestError(f"{field} must be a text or a list", field)
    listed = list(given)
    if not listed:
        raise InvalidRequestError(f"{field} is empty; give at least one text", field)
    return listed
