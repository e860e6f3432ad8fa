"""Fit a conversation to what a chat template can take, so that nothing in it is dropped or refused.

Each message is fitted where it stands. A later turn then leaves the earlier ones' tokens as they were, and
finds them in the prefix cache.
"""

from itertools import groupby, takewhile

from runner.text.learning.abilities import Abilities
from runner.text.prompt.past_calls import fit_call_ids, fit_calls, one_call_a_turn
from runner.text.records import Record, with_reasoning
from runner.text.tools.formats import CallFormat


def fit(messages: list[Record], can: Abilities, form: CallFormat) -> list[Record]:
    """`form` is how the model writes a call."""
    if not can.later_system:
        messages = _one_system_message(messages)
    if not can.empty_answer:
        messages = messages[:1] + [message for message in messages[1:] if not _is_empty_answer(message)]
    if can.calls and not can.several_calls:
        messages = one_call_a_turn(messages)
    messages = fit_call_ids(messages, can)
    messages = [fit_calls(message, can, form) for message in messages]
    messages = _unknown_roles_as_user(messages, can)
    if can.results and not can.question_after_result:
        messages = _answer_before_each_question(messages)
    if not can.repeated_roles:
        messages = _join_repeated_roles(messages)
    messages = _place_system_text(messages, can)
    return [_fit_reasoning(message, can) for message in messages]


def _one_system_message(messages: list[Record]) -> list[Record]:
    """Merge the leading system messages. A later one stays in its place, as the user's."""
    leading = list(takewhile(lambda message: message["role"] == "system", messages))
    fitted = [_joined(leading)] if leading else []
    for message in messages[len(leading) :]:
        fitted.append(message | {"role": "user"} if message["role"] == "system" else message)
    return fitted


def _is_empty_answer(message: Record) -> bool:
    """As a reply that was cut short leaves in a history."""
    has_something = message["content"] or "tool_calls" in message or "reasoning_content" in message
    return message["role"] == "assistant" and not has_something


def _unknown_roles_as_user(messages: list[Record], can: Abilities) -> list[Record]:
    """Each run of messages whose roles the template lacks becomes one user message."""

    def is_known(message: Record) -> bool:
        role = message["role"]
        if role == "tool":
            return can.results
        return can.any_role or role in can.roles or role in ("system", "user", "assistant")

    fitted: list[Record] = []
    for known, run in groupby(messages, key=is_known):
        if known:
            fitted += run
        else:
            fitted.append({"role": "user", "content": "\n".join(map(_labelled_text, run))})
    return fitted


def _labelled_text(message: Record) -> str:
    if message["role"] == "tool":
        return f"<tool_response>\n{message['content']}\n</tool_response>"
    return f"{message['role']}: {message['content']}"


def _answer_before_each_question(messages: list[Record]) -> list[Record]:
    """Mistral's templates want the assistant to speak between a tool's use and the user's next message."""
    fitted: list[Record] = []
    is_using_tools = False
    for message in messages:
        if message["role"] == "user" and is_using_tools:
            fitted.append({"role": "assistant", "content": "Noted."})
        fitted.append(message)
        is_using_tools = message["role"] == "tool" or "tool_calls" in message
    return fitted


def _join_repeated_roles(messages: list[Record]) -> list[Record]:
    """Many templates insist that the user and the assistant take turns."""
    turns: list[list[Record]] = []
    open_role = None  # that of a turn to which the next message may be added
    for message in messages:
        if message["role"] == open_role:
            turns[-1].append(message)
        else:
            turns.append([message])
        is_open = message["role"] in ("user", "assistant") and "tool_calls" not in message
        open_role = message["role"] if is_open else None
    return list(map(_joined, turns))


def _place_system_text(messages: list[Record], can: Abilities) -> list[Record]:
    """Where the template would drop the system message, put its text before a user's."""
    system, *rest = messages
    if system["role"] != "system":
        return messages
    questions = [index for index, message in enumerate(rest) if message["role"] == "user"]
    if not can.system:
        questions = [0] if 0 in questions else []
    elif can.system_without_question or messages[-1]["role"] == "user":
        return messages
    if not questions:
        return [system | {"role": "user"}, *rest]
    # A template that needs a question writes the system text into the last one, so it stays there.
    last = questions[-1]
    rest[last] = _joined([system, rest[last]])
    return rest


def _fit_reasoning(message: Record, can: Abilities) -> Record:
    if "reasoning_content" not in message:
        return message
    message = dict(message)
    reasoning = message.pop("reasoning_content")
    if "tool_calls" in message and not can.text_with_reasoning:
        reasoning = f"{reasoning}\n\n{message['content']}".rstrip()
        message["content"] = ""
    return with_reasoning(message, reasoning, in_block=can.reasoning_in_block)


def _joined(messages: list[Record]) -> Record:
    """The last message, with the text of them all."""
    texts = [message["content"] for message in messages if message["content"]]
    return messages[-1] | {"content": "\n\n".join(texts)}
