"""All that is learnt from one chat template."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from runner.text.learning import known
from runner.text.learning.abilities import Abilities, learn_abilities
from runner.text.learning.calls import learn_calls
from runner.text.learning.probes import (
    ANSWER,
    Prober,
    calls,
    say,
)
from runner.text.learning.shipped import ResponseTemplate
from runner.text.learning.thinking import learn_switches, learn_thinking
from runner.text.markup import TAG, shared_start
from runner.text.reply.format import ReplyFormat, Thinking
from runner.text.tools.formats import HERMES, CallFormat

logger = logging.getLogger(__name__)


@dataclass(frozen=True, kw_only=True)
class Dialect:
    source: str  # the template
    replies: ReplyFormat  # all that a reply may hold; a request takes the parts that apply to it
    switches: Mapping[str, bool]  # the template's variables for thinking, with the values that turn it on
    abilities: Abilities

    @property
    def has_channels(self) -> bool:
        return self.replies.thinking == known.CHANNELS.thinking

    @property
    def always_thinks(self) -> bool:
        """Whether the template expects thoughts, and offers no way to decline them."""
        thinking = self.replies.thinking
        return thinking is not None and not self.switches and thinking.opener.strip() in self.source


def learn(
    prober: Prober, shipped: ResponseTemplate, added: Collection[str], *, like: Dialect | None = None
) -> Dialect:
    """`like` is what the same model's template for tools has shown, if this is another."""
    switches = learn_switches(prober)
    thinking, carrier = learn_thinking(prober, switches, added)
    as_text, own = False, learn_calls(partial(_written, prober, thinking, False))
    if own is None:
        as_text, own = True, learn_calls(partial(_written, prober, thinking, True))

    if known.CHANNELS.answer_openers[0] in prober.source:
        as_text, replies = False, known.CHANNELS
        own = replies.calls[0]
    else:
        declared = shipped.thinking()
        if declared and not (thinking and thinking.closer.strip() == declared.closer.strip()):
            thinking = declared
        opener, closer = shipped.answer() or _answer_markup(prober, thinking)
        replies = ReplyFormat(
            thinking=thinking or (like.replies.thinking if like else None),
            answer_openers=(opener,) if opener else (),
            answer_closer=closer,
            calls=like.replies.calls if like else _call_formats(own, prober.source, shipped, added),
        )
    tag = TAG.match(replies.calls[0].opener)
    is_taught = own is not None or shipped.has_calls or bool(tag and tag[0] in prober.source)
    abilities = learn_abilities(
        prober, shows_calls=own is not None, is_taught=is_taught, as_text=as_text and bool(own)
    )
    abilities = replace(abilities, reasoning_in_block=carrier == "block")
    return Dialect(source=prober.source, replies=replies, switches=switches, abilities=abilities)


def _written(prober: Prober, thinking: Thinking | None, as_text: bool, *arguments: Mapping[str, Any]) -> str:
    text = prober.reply(say("assistant", "", tool_calls=calls(*arguments, as_text=as_text)))
    if thinking and thinking.closer.strip() in text:
        text = text.partition(thinking.closer.strip())[2]
    return text.lstrip()


def _call_formats(
    own: CallFormat | None, source: str, shipped: ResponseTemplate, added: Collection[str]
) -> tuple[CallFormat, ...]:
    forms = [own] if own else [known.GRANITE] if "<|tool_call|>" in source else []
    if shipped.has_calls and not (own and shipped.agrees_with(own)):
        if declared := shipped.calls():
            forms.insert(0, declared)
        else:
            logger.warning("The calls in the tokenizer's response_template are of a kind that we cannot read")
    if own and own.is_bare_json and not own.opener:
        forms[forms.index(own)] = own = replace(own, separator=own.separator or "; ")
        if known.PYTHON_TAG in (*added, *TAG.findall(source)):
            forms.append(replace(own, opener=known.PYTHON_TAG, bare=False))
    return tuple(dict.fromkeys([*forms, *(form.without_id() for form in forms), HERMES]))


def _answer_markup(prober: Prober, thinking: Thinking | None) -> tuple[str, str]:
    """What the model writes around an answer, beyond what the prompt and the turn's end give it."""
    before, _, after = prober.after_question(say("assistant", ANSWER)).partition(ANSWER)
    opener = before.removeprefix(shared_start(prober.after_question(), before))
    if thinking:
        opener = opener.rpartition(thinking.closer.strip())[2]
    closer = prober.before_end(after)
    if not TAG.fullmatch(opener.strip()):
        return "", ""
    if thinking and thinking.sequel:  # a reply has parts, and each has a mark of its own
        return opener.lstrip(), closer
    is_turn_end = closer == after
    if TAG.fullmatch(closer.strip()) and not is_turn_end:
        return opener.lstrip(), closer
    return "", ""
