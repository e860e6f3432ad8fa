"""What a request only offers or carries along is left out, not refused.

Agents resend their tools and their history with every turn, so one 400 would end a conversation for good.
"""

import logging

from app.http.errors import ApiError

logger = logging.getLogger(__name__)

_MAX_LOGGED_TYPES = 64  # a client can make up any number
_logged: set[str] = set()


def leave_out(noun: str, kind: object) -> None:
    """Log, once for each type, that a tool, a block or an item does not reach the model."""
    subject = f"{noun} of type {kind!r:.60}"
    if subject not in _logged and len(_logged) < _MAX_LOGGED_TYPES:
        _logged.add(subject)
        logger.info("Leaving out each %s, which this worker does not support", subject)


def forced_hosted_tool(kind: object) -> ApiError:
    reason = f"it forces a tool of type {kind!r:.60}, but this worker runs no tools of its own"
    return ApiError(400, f"tool_choice: {reason}; offer a function in its place", field="tool_choice")
