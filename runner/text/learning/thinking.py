"""Work out how a template marks reasoning, and which of its variables turn thinking on and off."""

import re
from collections.abc import Collection, Mapping
from typing import Any, Literal

from runner.text.learning.probes import ANSWER, ASK, FUNCTIONS, THOUGHT, Prober, calls, say
from runner.text.markup import TAG, shared_start
from runner.text.records import with_reasoning
from runner.text.reply.format import THINK, Thinking

_VARIABLE = re.compile(r"\b\w*(?:think|reason)\w*\b")
_NEGATIVE = re.compile(r"(?:^|_)(?:no|not|disable|skip|hide)_?(?:think|reason)")
_NAMED_TAG = re.compile(r"([<\[◁])/?([\w:]*(?:think|thought|reason)\w*[>\]▷])", re.IGNORECASE)


def learn_switches(prober: Prober) -> dict[str, bool]:
    """The variables that change whether the model thinks, each with the value that turns it on."""
    code = " ".join(re.findall(r"{[%{].*?[%}]}", prober.source, re.DOTALL))
    names = sorted(name for name in set(_VARIABLE.findall(code)) if not re.search("effort|budget", name))

    def matters(name: str, prober: Prober) -> bool:
        on, off = (prober.text([ASK], {name: value}) for value in (True, False))
        return bool(on and off and on != off)

    either = (prober, prober.without_tools())
    return {name: not _NEGATIVE.search(name) for name in names if any(matters(name, each) for each in either)}


def learn_thinking(
    prober: Prober, switches: Mapping[str, bool], added: Collection[str]
) -> tuple[Thinking | None, Literal["field", "block"]]:
    """The markup of a thought, and where in a past message the template looks for one."""
    carrier: Literal["field", "block"]
    for carrier in ("field", "block"):
        if thinking := _rendered(prober, switches, in_block=carrier == "block"):
            return thinking, carrier
    return _named(prober, switches, added) or _stripped(prober) or _switched(prober, switches), "field"


def _rendered(prober: Prober, on: Mapping[str, Any], *, in_block: bool) -> Thinking | None:
    """From a past turn that has reasoning. Some templates keep only the reasoning that led to a call."""
    turns = ((say("assistant", ANSWER), ANSWER), (say("assistant", "", tool_calls=calls({})), FUNCTIONS[0]))
    for message, sequel in turns:
        text = prober.after_question(with_reasoning(message, THOUGHT, in_block=in_block), options=on)
        before, _, after = text.partition(THOUGHT)
        gap, found, _ = after.partition(sequel)
        if (
            found and gap.strip() and not re.search("['\"]type['\"]", text)
        ):  # or it printed the parts as they are
            prompt = shared_start(prober.after_question(options=on), before)
            opener = before.removeprefix(prompt).lstrip() or _last_marker(before)
            first = re.match(rf"\s*(?:{TAG.pattern})\s*", gap)
            whole = gap if sequel == ANSWER else re.split(r"(?<=\S)\s", gap)[0]
            return Thinking(opener=opener, closer=first[0] if first else whole) if opener.strip() else None
    return None


def _named(prober: Prober, on: Mapping[str, Any], added: Collection[str]) -> Thinking | None:
    """From a pair of tags that the template or the vocabulary mentions."""
    mentioned = "\n".join([prober.source, *added])
    for bracket, rest in _NAMED_TAG.findall(mentioned):
        opener, closer = bracket + rest, f"{bracket}/{rest}"
        if opener == THINK.opener.strip():
            is_tight = prober.after_question(options=on).endswith(opener)
            return Thinking(opener=opener, closer=closer) if is_tight else THINK
        if opener in mentioned and closer in mentioned:
            return Thinking(opener=opener, closer=closer)
    return None


def _stripped(prober: Prober) -> Thinking | None:
    """From a closing tag before which the template drops a past message's text."""
    for closer in dict.fromkeys(tag for tag in TAG.findall(prober.source) if tag[1] == "/"):
        text = prober.text([ASK, say("assistant", THOUGHT + closer + ANSWER), ASK])
        if ANSWER in text and THOUGHT not in text:
            return Thinking(opener=closer.replace("/", "", 1), closer=closer)
    return None


def _switched(prober: Prober, on: Mapping[str, Any]) -> Thinking | None:
    """From the empty thought that the template writes when thinking is off."""
    thinks, declines = (
        prober.after_question(options=on),
        prober.after_question(options={n: not v for n, v in on.items()}),
    )
    if not declines.startswith(thinks) or not (added := declines.removeprefix(thinks)).strip():
        return None
    closer = _last_marker(added)
    opener = added.removesuffix(closer).lstrip() or _last_marker(thinks)
    return Thinking(opener=opener, closer=closer)


def _last_marker(text: str) -> str:
    """The tag that `text` ends with, or else its last line, with the whitespace after it."""
    inner = text.rstrip()
    pieces = re.split(f"({TAG.pattern}|\n)", inner)
    return next(filter(None, reversed(pieces)), "").lstrip() + text[len(inner) :]
