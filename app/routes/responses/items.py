"""Each kind of item in a response's output, with the events that stream it."""

from abc import ABC, abstractmethod

from app.routes.blocks import Block, arguments_object
from app.routes.fields import Json
from app.routes.responses.tools import TOOL_SEARCH, ToolCatalog, ToolIdentity, custom_input


class ReplyItem(ABC):
    id_prefix: str

    def __init__(self, block: Block, response_key: str) -> None:
        self._block = block
        self._id = f"{self.id_prefix}_{response_key}{block.index}"

    def finished(self, status: str) -> Json:
        return {"id": self._id, "status": status, **self._fields(self._block.text)}

    def opening_events(self) -> list[Json]:
        item = {"id": self._id, "status": "in_progress", **self._fields("")}
        return [{"type": "response.output_item.added", "output_index": self._block.index, "item": item}]

    def delta_events(self, piece: str) -> list[Json]:
        return []

    def closing_events(self, status: str) -> list[Json]:
        item = self.finished(status)
        return [{"type": "response.output_item.done", "output_index": self._block.index, "item": item}]

    def _event(self, name: str, /, **fields: object) -> Json:
        return {"type": f"response.{name}", "item_id": self._id, "output_index": self._block.index, **fields}

    @abstractmethod
    def _fields(self, text: str) -> Json:
        """The item's own fields, once the model has written `text` of it."""


class _TextItem(ReplyItem):
    """An item whose content is one part of text."""

    part_type: str

    def opening_events(self) -> list[Json]:
        added = self._event("content_part.added", content_index=0, part=self._part(""))
        return [*super().opening_events(), added]

    def delta_events(self, piece: str) -> list[Json]:
        return [self._text_event("delta", delta=piece)]

    def closing_events(self, status: str) -> list[Json]:
        text = self._block.text
        done = self._event("content_part.done", content_index=0, part=self._part(text))
        return [self._text_event("done", text=text), done, *super().closing_events(status)]

    def _content(self, text: str) -> list[Json]:
        return [self._part(text)] if text else []

    def _part(self, text: str) -> Json:
        return {"type": self.part_type, "text": text}

    def _text_event(self, step: str, **fields: object) -> Json:
        return self._event(f"{self.part_type}.{step}", content_index=0, **fields)


class _Reasoning(_TextItem):
    id_prefix = "rs"
    part_type = "reasoning_text"

    def _fields(self, text: str) -> Json:
        return {"type": "reasoning", "summary": [], "content": self._content(text)}


class _Message(_TextItem):
    id_prefix = "msg"
    part_type = "output_text"

    def _fields(self, text: str) -> Json:
        return {"type": "message", "role": "assistant", "content": self._content(text)}

    def _part(self, text: str) -> Json:
        return super()._part(text) | {"annotations": [], "logprobs": []}

    def _text_event(self, step: str, **fields: object) -> Json:
        return super()._text_event(step, logprobs=[], **fields)


class _CallItem(ReplyItem):
    def __init__(self, block: Block, response_key: str, tool: ToolIdentity) -> None:
        super().__init__(block, response_key)
        self._call = {"call_id": block.call.id, "name": tool.name}
        if tool.namespace:
            self._call["namespace"] = tool.namespace


class _FunctionCall(_CallItem):
    id_prefix = "fc"

    def delta_events(self, piece: str) -> list[Json]:
        return [self._event("function_call_arguments.delta", delta=piece)]

    def closing_events(self, status: str) -> list[Json]:
        done = self._event(
            "function_call_arguments.done", name=self._call["name"], arguments=self._block.text
        )
        return [done, *super().closing_events(status)]

    def _fields(self, text: str) -> Json:
        return {"type": "function_call", **self._call, "arguments": text}


class _CustomCall(_CallItem):
    """The model writes its input inside JSON, so that is sent in one piece, at the end."""

    id_prefix = "ctc"

    def closing_events(self, status: str) -> list[Json]:
        text = custom_input(self._block.text)
        delta = self._event("custom_tool_call_input.delta", delta=text)
        done = self._event("custom_tool_call_input.done", input=text)
        return [delta, done, *super().closing_events(status)]

    def _fields(self, text: str) -> Json:
        return {"type": "custom_tool_call", **self._call, "input": custom_input(text)}


class _ToolSearchCall(_CallItem):
    id_prefix = "tsc"

    def _fields(self, text: str) -> Json:
        call = {"call_id": self._call["call_id"], "arguments": arguments_object(text)}
        return {"type": "tool_search_call", "execution": "client", **call}


_CALL_ITEMS: dict[str, type[_CallItem]] = {
    "function": _FunctionCall,
    "custom": _CustomCall,
    TOOL_SEARCH: _ToolSearchCall,
}


def item_for(block: Block, response_key: str, tools: ToolCatalog) -> ReplyItem:
    if block.kind == "reasoning":
        return _Reasoning(block, response_key)
    if block.kind == "text":
        return _Message(block, response_key)
    tool = tools.identity_of(block.call.name)
    return _CALL_ITEMS[tool.type](block, response_key, tool)
