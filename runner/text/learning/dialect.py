"""All that is learnt from one chat template."""

import logging
from collections.abc import Collection, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from runner.text.learning import known
from runner.text.learning.abilities import Abilities, learn_abilities
from runner.text.learning.calls import learn_calls
from runner.text.learning.probes import ANSWER, Prober, calls, say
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
    own: CallFormat | None  # the format in which the template writes calls, if it does
    if known.CHANNELS.answer_openers[0] in prober.source:
        replies = known.CHANNELS
        own, as_text = replies.calls[0], False
    else:
        own, as_text = _own_calls(prober, thinking)
        thinking = _reconciled(thinking, shipped.thinking())
        opener, closer = shipped.answer() or _answer_markup(prober, thinking)
        if thinking is None and like:
            thinking = like.replies.thinking
        replies = ReplyFormat(
            thinking=thinking,
            answer_openers=(opener,) if opener else (),
            answer_closer=closer,
            calls=like.replies.calls if like else _call_formats(own, prober.source, shipped, added),
        )

    call_tag = TAG.match(replies.calls[0].opener)
    mentions_calls = call_tag is not None and call_tag[0] in prober.source
    is_taught = own is not None or shipped.has_calls or mentions_calls
    abilities = learn_abilities(prober, shows_calls=own is not None, is_taught=is_taught, as_text=as_text)
    abilities = replace(abilities, reasoning_in_block=carrier == "block")
    return Dialect(source=prober.source, replies=replies, switches=switches, abilities=abilities)


def _own_calls(prober: Prober, thinking: Thinking | None) -> tuple[CallFormat | None, bool]:
    """How the template writes calls, and whether it must be given their arguments as JSON text."""
    for as_text in (False, True):
        form = learn_calls(partial(_written_calls, prober, thinking, as_text))
        if form:
            return form, as_text
    return None, False


def _written_calls(
    prober: Prober, thinking: Thinking | None, as_text: bool, *arguments: Mapping[str, Any]
) -> str:
    """A call with each of `arguments`, without the empty thought that the template may put first."""
    text = prober.reply(say("assistant", "", tool_calls=calls(*arguments, as_text=as_text)))
    if thinking and thinking.closer.strip() in text:
        text = text.partition(thinking.closer.strip())[2]
    return text.lstrip()


def _reconciled(learnt: Thinking | None, declared: Thinking | None) -> Thinking | None:
    """What the tokenizer declares wins, unless the template agrees: that also shows the whitespace."""
    if learnt and declared and learnt.closer.strip() == declared.closer.strip():
        return learnt
    return declared or learnt


def _call_formats(
    own: CallFormat | None, source: str, shipped: ResponseTemplate, added: Collection[str]
) -> tuple[CallFormat, ...]:
    """Every format in which calls are read, with the model's own first."""
    forms = []
    if shipped.has_calls and not (own and shipped.agrees_with(own)):
        declared = shipped.calls()
        if declared:
            forms.append(declared)
        else:
            logger.warning("The calls in the tokenizer's response_template are of a kind that we cannot read")
    if own and own.is_bare_json and not own.opener:
        forms += _llama_variants(own, has_python_tag=known.PYTHON_TAG in (*added, *TAG.findall(source)))
    elif own:
        forms.append(own)
    elif "<|tool_call|>" in source:
        forms.append(known.GRANITE)
    without_ids = [form.without_id() for form in forms]
    return tuple(dict.fromkeys([*forms, *without_ids, HERMES]))


def _llama_variants(own: CallFormat, *, has_python_tag: bool) -> list[CallFormat]:
    """Llama writes several calls, and a tag before them, though its template shows neither."""
    bare = replace(own, separator=own.separator or "; ")
    tagged = replace(bare, opener=known.PYTHON_TAG, bare=False)
    return [bare, tagged] if has_python_tag else [bare]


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
