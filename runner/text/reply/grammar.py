"""The grammar of a whole reply: perhaps a thought, then calls or an answer."""

from collections.abc import Mapping, Sequence
from typing import Any

from runner.sampling.grammar import GrammarSource
from runner.text.lark import TEXT, Lark, quoted
from runner.text.reply.format import ReplyFormat
from runner.text.tools.grammar import call_rules

_SPACES = r"/\s{1,4}/?"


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
    ways, opening, calls = [], "", ""
    if functions:
        parallel = form.parallel_tool_calls
        opening, calls = call_rules(lark, form.calls[0], functions, parallel=parallel, may_refuse=must_call)
        ways.append(f"{(lark.like_json if form.calls[0].is_bare_json else lark.literal)(opening)} {calls}")
    opener = lark.literal(form.answer_openers[0]) if form.answer_openers else ""
    if answer is not None:
        ways.append(f"{opener} {lark.part(answer.kind, answer.text, answer.field)}")
    elif not must_call:
        ways = _free(lark, form, opening, calls, opener)

    start = lark.rule(*ways)
    if thinking := form.thinking:
        empty = thinking.opener[len(thinking.opener.rstrip()) :] + thinking.ending
        thought = lark.literal(empty) if only_pauses else lark.until(thinking.ending)
        if not thinking.opened:
            thought = lark.rule("", f"{_SPACES} {lark.literal(thinking.opener.strip())} {thought}")
        start = f"{thought} {start}"
    return lark.source(start, "tools" if answer is None else answer.field)


def _free(lark: Lark, form: ReplyFormat, opening: str, calls: str, opener: str) -> list[str]:
    text = lark.terminal(TEXT)
    wrapped = [f"{opener} {text} {lark.rule('', lark.literal(form.answer_closer))}"] if opener else []
    if not form.calls[0].bare:
        return [*wrapped, text, f"{lark.until(opening)} {calls}"]
    if wrapped:
        return [*wrapped, f"{lark.literal(opening)} {calls}"]
    trigger, rest = lark.trigger(opening)
    begun = f"{_SPACES} {quoted(trigger)}"
    return [
        lark.terminal(f"{TEXT} & ~({begun} {TEXT})"),
        f"{lark.terminal(begun)} {lark.literal(rest)} {calls}",
    ]
