"""Chunks as the Responses API's response and its events."""

import time
import uuid
from collections.abc import Sequence
from itertools import count

from app.http import sse
from app.http.errors import ApiError
from app.routes.blocks import Block, BlockFormat
from app.routes.fields import Json
from app.routes.responses.items import ReplyItem, item_for
from app.routes.responses.schemas import ResponseRequest
from app.routes.responses.tools import ToolCatalog
from runner import Usage

_REPEATED_SETTINGS = {
    "instructions",
    "metadata",
    "parallel_tool_calls",
    "temperature",
    "tool_choice",
    "top_p",
}


class ResponsesFormat(BlockFormat):
    def __init__(self, asked: ResponseRequest, tools: ToolCatalog, model: str) -> None:
        super().__init__()
        self._tools = tools
        self._key = uuid.uuid4().hex
        self._sequence_numbers = count()
        self._items: list[ReplyItem] = []  # one for each block
        offered = [tool for tool in asked.tools if tool.type == "namespace" or not tool.is_hosted]
        self._head = asked.model_dump(include=_REPEATED_SETTINGS) | {
            "id": f"resp_{self._key}",
            "object": "response",
            "created_at": int(time.time()),
            "model": model,
            "max_output_tokens": asked.max_tokens,
            "tools": [tool.as_repeated() for tool in offered],
            "previous_response_id": None,
            "store": False,
            "error": None,
            "incomplete_details": None,
        }

    def opening(self, usage: Usage) -> bytes:
        return self._encode([self._progress("response.created"), self._progress("response.in_progress")])

    def ping(self) -> bytes:
        """Codex gives up after five minutes with no event, and a comment is none. A prefill can be longer."""
        if self.blocks:
            return sse.PING
        return sse.PING + self._encode([self._progress("response.in_progress")])

    def failure(self, error: ApiError, unfinished: Sequence[int], usage: Usage) -> bytes:
        cause = {"code": error.code or "server_error", "message": str(error)}
        response = self._reply(usage) | {"status": "failed", "error": cause}
        return self._encode([{"type": "response.failed", "response": response}])

    def _progress(self, event: str) -> Json:
        return {
            "type": event,
            "response": self._head | {"status": "in_progress", "output": [], "usage": None},
        }

    def _reply(self, usage: Usage) -> Json:
        response = self._head | {
            "status": "completed" if self._is_complete else "incomplete",
            "output": [self._item(block).finished(self._status(block)) for block in self.blocks],
            "usage": {
                "input_tokens": usage.prompt_tokens,
                "input_tokens_details": {"cached_tokens": usage.cached_tokens, "cache_write_tokens": 0},
                "output_tokens": usage.completion_tokens,
                "output_tokens_details": {"reasoning_tokens": self.reasoning_tokens},
                "total_tokens": usage.total_tokens,
            },
        }
        if self.last.finish_reason == "length":
            response["incomplete_details"] = {"reason": "max_output_tokens"}
        return response

    def _opened(self, block: Block) -> list[Json]:
        return self._item(block).opening_events()

    def _extended(self, block: Block, piece: str) -> list[Json]:
        return self._item(block).delta_events(piece)

    def _closed(self, block: Block) -> list[Json]:
        return self._item(block).closing_events(self._status(block))

    def _ended(self, usage: Usage) -> list[Json]:
        response = self._reply(usage)
        return [{"type": f"response.{response['status']}", "response": response}]

    def _encode(self, events: list[Json]) -> bytes:
        numbered = [event | {"sequence_number": next(self._sequence_numbers)} for event in events]
        return super()._encode(numbered)

    @property
    def _is_complete(self) -> bool:
        return self.last.finish_reason in ("stop", "tool_calls")

    def _status(self, block: Block) -> str:
        was_cut = block is self.blocks[-1] and not self._is_complete
        return "incomplete" if was_cut else "completed"

    def _item(self, block: Block) -> ReplyItem:
        if block.index == len(self._items):
            self._items.append(item_for(block, self._key, self._tools))
        return self._items[block.index]
