"""Chunks as the replies of `/llm`. No stream has an opening or pings: an orchestrator logs them as errors."""

import time
import uuid
from collections.abc import Sequence
from typing import Any

from app.http import sse
from app.http.errors import ApiError
from app.serving.responses import token_counts
from runner import Chunk, Reply, Usage


class JsonFormat:
    """Every event has one choice, with a role and content, and the usage: the gateway checks for none."""

    def __init__(self, model: str) -> None:
        self._head = {"id": f"chatcmpl-{uuid.uuid4().hex}", "model": model, "created": int(time.time())}

    def whole(self, chunks: Sequence[Chunk]) -> dict[str, Any]:
        reply = Reply.from_chunks(chunks)
        choices = [
            {
                "index": each.index,
                "message": _message(each.text, each.reasoning),
                "finish_reason": each.finish_reason,
            }
            for each in reply.choices
        ]
        return self._head | {"choices": choices, "usage": token_counts(reply.usage)}

    def opening(self, usage: Usage) -> bytes:
        return b""

    def ping(self) -> bytes:
        return b""

    def events(self, chunk: Chunk) -> bytes:
        data = b""
        if chunk.text or chunk.reasoning:
            data = self._event(_message(chunk.text, chunk.reasoning), None, chunk.usage)
        if chunk.finish_reason:  # the relay stops at this event and drops its text, so it carries none
            data += self._event(_message(), chunk.finish_reason, chunk.usage)
        return data

    def ending(self, usage: Usage) -> bytes:
        return sse.DONE

    def failure(self, error: ApiError, unfinished: Sequence[int], usage: Usage) -> bytes:
        return self._event(_message(), "error", usage, error={"message": str(error)}) + sse.DONE

    def _event(self, delta: dict[str, str], finish_reason: str | None, usage: Usage, **extra: Any) -> bytes:
        choice = {"index": 0, "delta": delta, "finish_reason": finish_reason}
        return sse.event({**self._head, "choices": [choice], "usage": token_counts(usage), **extra})


class FormFormat:
    def whole(self, chunks: Sequence[Chunk]) -> dict[str, Any]:
        reply = Reply.from_chunks(chunks)
        return {"response": reply.text, "tokens_used": reply.usage.total_tokens}

    def opening(self, usage: Usage) -> bytes:
        return b""

    def ping(self) -> bytes:
        return b""

    def events(self, chunk: Chunk) -> bytes:
        return sse.event({"chunk": chunk.text}) if chunk.text else b""

    def ending(self, usage: Usage) -> bytes:
        return sse.event({"tokens_used": usage.total_tokens}) + sse.DONE

    def failure(self, error: ApiError, unfinished: Sequence[int], usage: Usage) -> bytes:
        return sse.event({"error": str(error), "finish_reason": "error"}) + sse.DONE


def _message(text: str = "", reasoning: str = "") -> dict[str, str]:
    message = {"role": "assistant", "content": text}
    return message | {"reasoning_content": reasoning} if reasoning else message
