"""The grammar of a whole reply: perhaps a thought, then calls or an answer."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner.sampling.grammar import GrammarSource
from runner.text.lark import TEXT, Lark, quoted
from runner.text.markup import trailing_spaces
from runner.text.reply.format import ReplyFormat, Thinking
from runner.text.tools.grammar import call_rules

_SPACES = r"/\s{1,4}/?"
_NOT_BLANK = r"/\s*\S(?s:.*)/"


def reply_grammar(
    lark: Lark,
    form: ReplyFormat,
    functions: Sequence[Mapping[str, Any]],
    *,
    must_call: bool,
    answer: GrammarSource | None,
    only_pauses: bool,
) -> GrammarSource:
    """Without `must_call` or a constraint on the `answer`, the model is free until it begins a call.

    If it `only_pauses`, its thought must be empty.
    """
    opening, calls = "", ""  # the markup that opens the calls, and the rule for the rest of them
    alternatives = []
    if functions:
        own = form.calls[0]
        opening, calls = call_rules(
            lark, own, functions, parallel=form.parallel_tool_calls, may_refuse=must_call
        )
        literal = lark.like_json if own.is_bare_json else lark.literal
        alternatives.append(f"{literal(opening)} {calls}")
    if answer is not None:
        alternatives.append(
            f"{_answer_opener(lark, form)} {lark.part(answer.kind, answer.text, answer.field)}"
        )
    elif not must_call:
        alternatives = _free_reply(lark, form, opening, calls)

    start = lark.rule(*alternatives)
    if form.thinking:
        start = f"{_thought(lark, form.thinking, only_pauses)} {start}"
    return lark.source(start, "tools" if answer is None else answer.field)


def _thought(lark: Lark, thinking: Thinking, is_empty: bool) -> str:
    closer = thinking.closer.strip()
    after_closer = trailing_spaces(thinking.closer) + thinking.sequel
    if is_empty:
        thought = lark.literal(trailing_spaces(thinking.opener) + thinking.ending)
    else:
        thought = f"{lark.until(closer)} {lark.literal(after_closer)}"
    if thinking.opened:
        return thought
    whole = f"{_SPACES} {lark.literal(thinking.opener.strip())} {thought}"
    declined = lark.literal(closer + after_closer)
    return lark.rule("", whole, declined)


def _answer_opener(lark: Lark, form: ReplyFormat) -> str:
    return lark.literal(form.answer_openers[0]) if form.answer_openers else ""


def _free_reply(lark: Lark, form: ReplyFormat, opening: str, calls: str) -> list[str]:
    """The alternatives for any answer, or for calls."""
    text = lark.terminal(TEXT)
    wrapped = []
    if form.answer_openers:
        closer = lark.rule("", lark.literal(form.answer_closer))
        wrapped.append(f"{_answer_opener(lark, form)} {text} {closer}")
    if form.answer_openers and form.thinking and form.thinking.sequel:  # calls are a part of their own
        header = form.answer_closer + form.thinking.sequel
        wrapped.append(f"{_answer_opener(lark, form)} {lark.until(header)} {lark.literal(opening)} {calls}")

    if not form.calls[0].bare:
        # If nothing followed a thought, the calls that ended it would be made, and no schema binds those.
        plain = lark.terminal(_NOT_BLANK) if form.thinking else text
        return [*wrapped, plain, f"{lark.until(opening)} {calls}"]
    if wrapped:
        return [*wrapped, f"{lark.literal(opening)} {calls}"]
    trigger, rest = lark.trigger(opening)
    begun = f"{_SPACES} {quoted(trigger)}"
    not_a_call = lark.terminal(f"{TEXT} & ~({begun} {TEXT})")
    return [not_a_call, f"{lark.terminal(begun)} {lark.literal(rest)} {calls}"]
