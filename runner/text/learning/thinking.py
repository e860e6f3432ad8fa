"""Work out how a template marks reasoning, and which of its variables turn thinking on and off."""

import re
from collections.abc import Collection, Mapping
from typing import Literal

from runner.text.learning.probes import ANSWER, ASK, FUNCTIONS, THOUGHT, Prober, calls, say
from runner.text.markup import TAG, shared_start, trailing_spaces
from runner.text.records import with_reasoning
from runner.text.reply.format import THINK, Thinking

Switches = Mapping[str, bool]  # a template's variables for thinking, each with the value that turns it on

_JINJA_CODE = re.compile(r"{[%{].*?[%}]}", re.DOTALL)
_VARIABLE = re.compile(r"\b\w*(?:think|reason)\w*\b")
_NEGATIVE = re.compile(r"(?:^|_)(?:no|not|disable|skip|hide)_?(?:think|reason)")
_NAMED_TAG = re.compile(r"([<\[◁])/?([\w:]*(?:think|thought|reason)\w*[>\]▷])", re.IGNORECASE)
_LEADING_TAG = re.compile(rf"\s*(?:{TAG.pattern})\s*")
_PRINTED_PARTS = re.compile("['\"]type['\"]")  # a template that knows no parts prints their list


def learn_switches(prober: Prober) -> dict[str, bool]:
    """The variables that change whether the model thinks, each with the value that turns it on."""
    code = " ".join(_JINJA_CODE.findall(prober.source))
    switches = {}
    for name in sorted(set(_VARIABLE.findall(code))):
        if "effort" in name or "budget" in name:
            continue
        if _changes_prompt(prober, name) or _changes_prompt(prober.without_tools(), name):
            switches[name] = not _NEGATIVE.search(name)
    return switches


def _changes_prompt(prober: Prober, variable: str) -> bool:
    on = prober.text([ASK], {variable: True})
    off = prober.text([ASK], {variable: False})
    return bool(on and off and on != off)


def learn_thinking(
    prober: Prober, switches: Switches, added: Collection[str]
) -> tuple[Thinking | None, Literal["field", "block"]]:
    """The markup of a thought, and where in a past message the template looks for one."""
    carrier: Literal["field", "block"]
    for carrier in ("field", "block"):
        thinking = _from_past_turn(prober, switches, in_block=carrier == "block")
        if thinking:
            return thinking, carrier
    thinking = (
        _from_named_tags(prober, switches, added)
        or _from_stripped_text(prober)
        or _from_empty_thought(prober, switches)
    )
    return thinking, "field"


def _from_past_turn(prober: Prober, switches: Switches, *, in_block: bool) -> Thinking | None:
    """Render a turn that has reasoning. Some templates keep only the reasoning that led to a call."""
    turns = {ANSWER: say("assistant", ANSWER), FUNCTIONS[0]: say("assistant", "", tool_calls=calls({}))}
    for next_word, message in turns.items():
        text = prober.after_question(with_reasoning(message, THOUGHT, in_block=in_block), options=switches)
        before, _, after = text.partition(THOUGHT)
        gap, found, _ = after.partition(next_word)
        if not (found and gap.strip()) or _PRINTED_PARTS.search(text):
            continue
        prompt = prober.after_question(options=switches)
        turn_start = shared_start(prompt, before)
        # Where a past turn has only a closing mark, it is the prompt that opens a thought.
        opener = (
            before.removeprefix(turn_start).lstrip()
            or prompt.removeprefix(turn_start).lstrip()
            or _last_marker(before)
        )
        if not opener.strip():
            return None
        header = turn_start.removeprefix(prober.question_end(switches))
        closer, sequel = _closer_and_header(gap, header.lstrip(), leads_to_call=next_word != ANSWER)
        return Thinking(opener=opener, closer=closer, sequel=sequel)
    return None


def _closer_and_header(gap: str, header: str, *, leads_to_call: bool) -> tuple[str, str]:
    """What closes a thought in the `gap` after it, and the turn's `header` if the next part repeats that."""
    if header.strip() and header in gap:
        closer = gap.partition(header)[0]
        if closer.strip():
            return closer, header
    tag = _LEADING_TAG.match(gap)
    if tag:
        return tag[0], ""
    if leads_to_call:  # the rest is the call's own markup
        return re.split(r"(?<=\S)\s", gap)[0], ""
    return gap, ""


def _from_named_tags(prober: Prober, switches: Switches, added: Collection[str]) -> Thinking | None:
    """Find a pair of tags that the template or the vocabulary mentions."""
    mentioned = "\n".join([prober.source, *added])
    for bracket, rest in _NAMED_TAG.findall(mentioned):
        opener, closer = bracket + rest, f"{bracket}/{rest}"
        if opener == THINK.opener.strip():
            has_no_newline = prober.after_question(options=switches).endswith(opener)
            return Thinking(opener=opener, closer=closer) if has_no_newline else THINK
        if opener in mentioned and closer in mentioned:
            return Thinking(opener=opener, closer=closer)
    return None


def _from_stripped_text(prober: Prober) -> Thinking | None:
    """Find a closing tag before which the template drops a past message's text."""
    closing_tags = [tag for tag in TAG.findall(prober.source) if tag[1] == "/"]
    for closer in dict.fromkeys(closing_tags):
        text = prober.text([ASK, say("assistant", THOUGHT + closer + ANSWER), ASK])
        if ANSWER in text and THOUGHT not in text:
            return Thinking(opener=closer.replace("/", "", 1), closer=closer)
    return None


def _from_empty_thought(prober: Prober, switches: Switches) -> Thinking | None:
    """Read the empty thought that the template writes when thinking is off."""
    thinks = prober.after_question(options=switches)
    declines = prober.after_question(options={name: not on for name, on in switches.items()})
    empty_thought = declines.removeprefix(thinks)
    if not declines.startswith(thinks) or not empty_thought.strip():
        return None
    closer = _last_marker(empty_thought)
    opener = empty_thought.removesuffix(closer).lstrip() or _last_marker(thinks)
    return Thinking(opener=opener, closer=closer)


def _last_marker(text: str) -> str:
    """The tag that `text` ends with, or else its last line, with the whitespace after it."""
    pieces = [piece for piece in re.split(f"({TAG.pattern}|\n)", text.rstrip()) if piece]
    last = pieces[-1].lstrip() if pieces else ""
    return last + trailing_spaces(text)
