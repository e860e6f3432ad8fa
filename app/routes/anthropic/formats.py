"""Chunks as Anthropic's message and its events."""

import uuid
from collections.abc import Sequence

from app.http.errors import ApiError
from app.routes.blocks import Block, BlockFormat, arguments_object
from app.routes.fields import Json
from runner import Usage

_REASONS = {"stop": "end_turn", "length": "max_tokens", "tool_calls": "tool_use", None: None}
# For each kind of block: the type of its deltas, and the key of their text.
_DELTAS = {
    "reasoning": ("thinking_delta", "thinking"),
    "text": ("text_delta", "text"),
    "call": ("input_json_delta", "partial_json"),
}


class MessageFormat(BlockFormat):
    def __init__(self, model: str, max_tokens: int | None) -> None:
        super().__init__()
        self._max_tokens = max_tokens
        self._id = f"msg_{uuid.uuid4().hex}"  # also a thought's signature: clients drop one that has none
        self._head = {"id": self._id, "type": "message", "role": "assistant", "model": model}

    def opening(self, usage: Usage) -> bytes:
        """The cached share of the prompt is not known yet. `message_delta` has the whole usage again."""
        return self._encode([{"type": "message_start", "message": self._reply(usage)}])

    def ping(self) -> bytes:
        return self._encode([{"type": "ping"}])

    def failure(self, error: ApiError, unfinished: Sequence[int], usage: Usage) -> bytes:
        return self._encode([error.anthropic_body()])

    def _reply(self, usage: Usage) -> Json:
        content = [self._content(block, block.text, self._id) for block in self.blocks]
        return self._head | {"content": content, **self._stop(), "usage": _usage(usage)}

    def _opened(self, block: Block) -> list[Json]:
        content = self._content(block, "", "")
        return [{"type": "content_block_start", "index": block.index, "content_block": content}]

    def _extended(self, block: Block, piece: str) -> list[Json]:
        delta_type, key = _DELTAS[block.kind]
        return [_delta(block, {"type": delta_type, key: piece})]

    def _closed(self, block: Block) -> list[Json]:
        signature = _delta(block, {"type": "signature_delta", "signature": self._id})
        stop = {"type": "content_block_stop", "index": block.index}
        return [signature, stop] if block.kind == "reasoning" else [stop]

    def _ended(self, usage: Usage) -> list[Json]:
        return [
            {"type": "message_delta", "delta": self._stop(), "usage": _usage(usage)},
            {"type": "message_stop"},
        ]

    def _stop(self) -> Json:
        reason = _REASONS[self.last.finish_reason]
        if reason == "end_turn" and self.last.stop_sequence is not None:
            return {"stop_reason": "stop_sequence", "stop_sequence": self.last.stop_sequence}
        had_tokens_left = self._max_tokens is None or self.last.usage.completion_tokens < self._max_tokens
        if reason == "max_tokens" and had_tokens_left:
            reason = "model_context_window_exceeded"
        return {"stop_reason": reason, "stop_sequence": None}

    def _content(self, block: Block, text: str, signature: str) -> Json:
        if block.kind == "text":
            return {"type": "text", "text": text}
        if block.kind == "reasoning":
            return {"type": "thinking", "thinking": text, "signature": signature}
        arguments = arguments_object(text)
        return {"type": "tool_use", "id": block.call.id, "name": block.call.name, "input": arguments}


def _delta(block: Block, delta: Json) -> Json:
    return {"type": "content_block_delta", "index": block.index, "delta": delta}


def _usage(usage: Usage) -> Json:
    return {
        "input_tokens": usage.prompt_tokens - usage.cached_tokens,
        "cache_read_input_tokens": usage.cached_tokens,
        "cache_creation_input_tokens": 0,
        "output_tokens": usage.completion_tokens,
    }
