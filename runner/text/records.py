"""Messages as chat templates take them."""

from typing import Any

Record = dict[str, Any]  # a message, a tool or a call

REASONING_KEYS = ("reasoning_content", "reasoning", "thinking")


def with_reasoning(message: Record, reasoning: str, *, in_block: bool = False) -> Record:
    """The message with its reasoning under each name that templates know, or as a part of its content."""
    if not in_block:
        return message | dict.fromkeys(REASONING_KEYS, reasoning)
    parts = [{"type": "thinking", "thinking": reasoning}]
    if message["content"]:
        parts.append({"type": "text", "text": message["content"]})
    return message | {"content": parts}
