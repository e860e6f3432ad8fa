"""Translates Anthropic's request to the library's `Chat`."""

from typing import Any

from app.routes.anthropic.schemas import ContentBlock, CountTokensRequest, InputMessage, Tool, ToolChoice
from app.routes.fields import Json, check_history
from app.routes.left_out import forced_hosted_tool, leave_out
from app.routes.transcript import Transcript, function_choice, function_tool, tool_reference
from app.settings import Settings
from runner import Chat


def as_chat(asked: CountTokensRequest, settings: Settings) -> Chat:
    transcript = Transcript()
    if asked.system:
        transcript.add_message("system", _parts(asked.system))
    for message in _environment_first(asked):
        if message.role == "assistant":
            _add_reply(transcript, message)
        else:
            _add_input(transcript, message)
    messages = transcript.finish()
    check_history(messages, settings)

    # A last message of the assistant's is the start of the reply.
    last = messages[-1] if messages else {}
    is_prefill = last.get("role") == "assistant" and not last["tool_calls"]
    if is_prefill and not last["content"]:
        messages.pop()
        is_prefill = False
    tools = asked.tools or []
    choice = asked.tool_choice or ToolChoice()
    return asked.chat(
        messages,
        _effort(asked, settings),
        tools=_functions(tools),
        tool_choice=_tool_choice(choice, tools),
        parallel_tool_calls=not choice.disable_parallel_tool_use,
        continue_final_message=is_prefill,
    )


def _environment_first(asked: CountTokensRequest) -> list[InputMessage]:
    """Claude Code lists its environment and skills in a system message after its first question.

    That is a fifth of its prompt, and the same in each session. Ahead of the question, it stays cached.
    """
    opening = asked.system[0].get("text") if isinstance(asked.system, list) and asked.system else asked.system
    is_claude_code = isinstance(opening, str) and opening.startswith("x-anthropic-billing-header:")
    if not is_claude_code or [message.role for message in asked.messages[:2]] != ["user", "system"]:
        return asked.messages
    question, environment, *rest = asked.messages
    return [question.model_copy(update={"content": environment.content + question.content}), *rest]


def _add_reply(transcript: Transcript, message: InputMessage) -> None:
    transcript.add_message("assistant", [])  # it has its turn, even if every block is left out
    for block in message.content:
        if block.type == "text":
            transcript.add_message("assistant", [block.text] if block.text else [])
        elif block.type == "thinking":
            transcript.add_reasoning(block.thinking)
        elif block.type == "tool_use":
            transcript.add_call(block.id, block.name, block.input)
        else:  # such as a server tool's call. The model would imitate a note in its own turn.
            leave_out("block", block.type)


def _add_input(transcript: Transcript, message: InputMessage) -> None:
    """Each result becomes a message, ahead of the user's own text."""
    own_blocks = []
    for block in message.content:
        if block.type == "tool_result":
            transcript.add_result(block.tool_use_id, _result_parts(block))
        else:
            own_blocks.append(block.model_dump(exclude_unset=True))
    is_empty_question = message.role == "user" and not message.content  # which still ends a reply's turn
    if own_blocks or is_empty_question:
        transcript.add_message(message.role, _parts(own_blocks))


def _result_parts(block: ContentBlock) -> list[Any]:
    parts = _parts(block.content)
    return ["The tool failed:", *parts] if block.is_error else parts


def _parts(content: Any) -> list[Any]:
    """The library's content parts for some text or blocks. It checks them, and deals with the unreadable."""
    if not isinstance(content, list):
        return [content] if content else []
    return [part for block in content for part in _block_parts(block)]


def _block_parts(block: Any) -> list[Any]:
    match block:
        case {"type": "document", "source": {"type": "text", "data": text}}:
            return [*_headings(block, "title", "context"), text]
        case {"type": "document", "source": {"type": "content", "content": content}}:
            return [*_headings(block, "title", "context"), *_parts(content)]
        case {"type": "search_result", "content": content}:
            return [*_headings(block, "title", "source"), *_parts(content)]
        case {"type": "tool_addition", "tool": {"name": name}}:
            return [tool_reference(name)]
        case {"type": "tool_removal", "tool": {"name": name}}:
            return [f"The tool {name} is no longer available."]
    return [block]


def _headings(block: Json, *keys: str) -> list[str]:
    return [f"{key.capitalize()}: {block[key]}" for key in keys if block.get(key)]


def _functions(tools: list[Tool]) -> list[Json]:
    # Only Anthropic's own search could load the deferred tools, so without it they must all be listed.
    may_defer = not any(tool.type.startswith("tool_search_tool") for tool in tools)
    functions = []
    for tool in tools:
        if tool.is_hosted:
            leave_out("tool", tool.type)
            continue
        options = {"strict": tool.strict, "defer_loading": tool.defer_loading and may_defer}
        functions.append(function_tool(tool.name, tool.description, tool.input_schema, **options))
    return functions


def _tool_choice(choice: ToolChoice, tools: list[Tool]) -> str | Json:
    if choice.type in ("auto", "none"):
        return choice.type
    forced = [tool for tool in tools if choice.type == "any" or tool.name == choice.name]
    if forced and all(tool.is_hosted for tool in forced):
        raise forced_hosted_tool(forced[0].type)
    return "required" if choice.type == "any" else function_choice(choice.name)


def _effort(asked: CountTokensRequest, settings: Settings) -> str:
    if asked.thinking is None:
        return settings.reasoning_effort or "none"
    if asked.thinking.type == "disabled":
        return "none"
    wanted = asked.output_config.effort if asked.output_config else None
    return wanted or "medium"
