"""Translates the Responses API's request to the library's `Chat`."""

from typing import Any

from app.http.errors import ApiError
from app.routes.fields import check_limit
from app.routes.left_out import leave_out
from app.routes.responses.schemas import InputItem, ResponseRequest
from app.routes.responses.tools import TOOL_SEARCH, ToolCatalog, custom_arguments
from app.routes.transcript import Transcript, tool_reference
from app.settings import Settings
from runner import Chat

_STATELESS = "this worker stores nothing, so send the whole conversation as input"


def as_chat(asked: ResponseRequest, settings: Settings) -> tuple[Chat, ToolCatalog]:
    """The chat, and the tools by which its reply's calls are translated back."""
    for name in ("previous_response_id", "conversation"):
        if getattr(asked, name):
            raise ApiError(400, f"{name} is not supported: {_STATELESS}", field=name)
    tools = ToolCatalog()
    tools.add(asked.tools)
    transcript = Transcript()
    if asked.instructions:
        transcript.add_message("system", [asked.instructions])
    for item in asked.input:
        _add_item(item, transcript, tools)
    check_limit("tools", len(tools.functions), settings, "max_tools")
    effort = asked.reasoning.effort if asked.reasoning else None
    chat = asked.chat(
        transcript.finish(),
        effort or settings.reasoning_effort,
        tools=tools.functions,
        tool_choice=tools.choice(asked.tool_choice),
        parallel_tool_calls=asked.parallel_tool_calls,
    )
    return chat, tools


def _add_item(item: InputItem, transcript: Transcript, tools: ToolCatalog) -> None:
    match item.type:
        case "message":
            transcript.add_message(item.role, _parts(item.content))
        case "agent_message":  # from one of Codex's agents to another
            transcript.add_message("user", _parts(item.content))
        case "reasoning":
            transcript.add_reasoning(_reasoning(item))
        case "function_call" | "custom_tool_call" | "tool_search_call":
            _add_call(item, transcript, tools)
        case "function_call_output" | "custom_tool_call_output":
            transcript.add_result(item.call_id, _parts(item.output))
        case "tool_search_output":
            names = tools.add(item.tools, is_late=True)
            transcript.add_result(item.call_id, list(map(tool_reference, names)))
        case "additional_tools":
            _add_tools(item, transcript, tools)
        case "item_reference" | "compaction_trigger":
            raise ApiError(
                400, f"input: the type {item.type!r} is not supported; {_STATELESS}", field="input"
            )
        case _:
            leave_out("item", item.type)


def _parts(content: str | list[Any] | None) -> list[Any]:
    """The library's content parts. It takes this API's as they are, and deals with the unreadable."""
    return [content] if isinstance(content, str) else content or []


def _reasoning(item: InputItem) -> str:
    if isinstance(item.content, str):
        return item.content
    if item.content:
        return "\n".join(str(part.get("text", "")) for part in item.content)
    return "\n".join(part.text for part in item.summary or ())


def _add_call(item: InputItem, transcript: Transcript, tools: ToolCatalog) -> None:
    name = TOOL_SEARCH if item.type == "tool_search_call" else item.name
    arguments = custom_arguments(item.input) if item.type == "custom_tool_call" else item.arguments
    transcript.add_call(item.call_id, tools.name_of(item.namespace, name), arguments)


def _add_tools(item: InputItem, transcript: Transcript, tools: ToolCatalog) -> None:
    names = tools.add(item.tools, is_late=transcript.has_begun)
    if transcript.has_begun and names:
        transcript.add_message("system", list(map(tool_reference, names)))
