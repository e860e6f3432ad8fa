"""Turn a request's reasoning effort into the variables that its chat template reads."""

from collections.abc import Sequence
from typing import Any

from runner.params import Chat
from runner.text.learning.abilities import EFFORTS
from runner.text.prompt.template import ChatTemplate

_USUAL_SWITCHES = {"enable_thinking": True, "thinking": True}  # clients send these to any model
_CHANNEL_EFFORTS = ("low", "medium", "high")  # gpt-oss's template takes any, but it was trained with these


def thinking_options(chat: Chat, template: ChatTemplate) -> tuple[dict[str, Any], bool | None]:
    """The template's variables, and whether the request wants thinking; None if it does not say."""
    given = chat.chat_template_kwargs or {}
    template.check_options(given)
    effort = given.get("reasoning_effort", chat.reasoning_effort)
    switches = {**template.without_tools.switches, **template.with_tools.switches}

    thinks = None if effort is None else effort != "none"
    for name, on in (_USUAL_SWITCHES | switches).items():
        if isinstance(given.get(name), bool):
            thinks = given[name] == on

    options: dict[str, Any] = {}
    if thinks is not None:
        options = {name: on == thinks for name, on in switches.items()}
    is_overruled = thinks and effort == "none"
    if effort is not None and not is_overruled:
        options["reasoning_effort"] = effort
    options.update(given)
    if "reasoning_effort" in options:
        dialect = template.with_tools
        accepted = _CHANNEL_EFFORTS if dialect.has_channels else dialect.abilities.efforts
        options["reasoning_effort"] = _nearest_effort(effort, accepted)
    return options, thinks


def _nearest_effort(effort: Any, accepted: Sequence[str]) -> Any:
    """Of two that are as near, the higher. A request to think never becomes "none"."""
    levels = [level for level in accepted if level != "none"]
    if effort in accepted or effort not in EFFORTS or not levels:
        return effort
    return min(reversed(levels), key=lambda level: abs(EFFORTS.index(level) - EFFORTS.index(effort)))
