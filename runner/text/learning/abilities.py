"""Work out which conversations a template can take."""

import json
import re
from dataclasses import dataclass

from runner.text.learning.probes import (
    ANSWER,
    ASK,
    CALL_IDS,
    DESCRIPTION,
    FUNCTIONS,
    RESULT,
    THOUGHT,
    Prober,
    calls,
    say,
)
from runner.text.markup import INDEX, NAME, shared_start
from runner.text.records import Record, with_reasoning

EFFORTS = ("none", "minimal", "low", "medium", "high", "xhigh", "max")  # values of `reasoning_effort`
_TEXT_AROUND_IMAGE = [
    {"type": "text", "text": "Qbefore"},
    {"type": "image"},
    {"type": "text", "text": "Qafter"},
]


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """What a template was seen to write out."""

    system: bool
    later_system: bool  # a second system message, and one that is not first, each in its place
    system_without_question: bool  # the system message, when the last message is not the user's
    roles: frozenset[str]  # those that it names
    any_role: bool
    repeated_roles: bool  # two user messages in a row, and two of the assistant's
    empty_answer: bool  # a message of the assistant's with nothing in it
    tools: bool  # together with a way to call them that we can read
    calls: bool
    several_calls: bool  # in one message
    arguments_as_text: bool  # it takes them as JSON text, not as an object
    long_ids: bool
    own_call_id: str | None  # the id that it writes in place of a call's, with slots for its name and index
    text_with_reasoning: bool  # both, beside a call
    results: bool
    question_after_result: bool
    efforts: tuple[str, ...]  # those of EFFORTS that it does not refuse
    image_placeholder: str  # what it writes for an image in a user's message; empty if it takes none
    images_in_results: bool  # it writes the same for one in a tool's result
    reasoning_in_block: bool = False  # it looks for reasoning among the content's parts


def learn_abilities(prober: Prober, *, shows_calls: bool, is_taught: bool, as_text: bool) -> Abilities:
    """`is_taught`: the template tells the model how to call. `as_text`: it takes arguments as JSON text."""
    system = say("system", "Qsystem")
    answer = say("assistant", ANSWER)
    one_call = say("assistant", "", tool_calls=calls({}, as_text=as_text))
    two_calls = say("assistant", "", tool_calls=calls({}, {}, as_text=as_text))
    long_id = say("assistant", "", tool_calls=[one_call["tool_calls"][0] | {"id": "call_with_a_long_id"}])
    called = one_call if shows_calls else answer
    round_trip = [ASK, called, say("tool", RESULT, tool_call_id=CALL_IDS[0])]

    tools = is_taught and prober.shows([ASK], DESCRIPTION)
    results = (tools or shows_calls) and prober.shows(round_trip, RESULT)
    after_one, after_two = prober.text([ASK, called]), prober.text([ASK, two_calls])
    placeholder = _image_placeholder(prober)
    shown_result = say("tool", _TEXT_AROUND_IMAGE, tool_call_id=CALL_IDS[0])
    return Abilities(
        system=prober.shows([system, ASK], "Qsystem"),
        later_system=_keeps_later_system(prober),
        system_without_question=not results or prober.shows([system, *round_trip], "Qsystem"),
        roles=frozenset(re.findall(r"role\S*\s*==\s*['\"](\w+)", prober.source)),
        any_role=prober.shows([ASK, answer, say("qrole", "Qother"), ASK], "Qother"),
        repeated_roles=prober.shows([ASK, ASK, answer, answer, ASK]),
        empty_answer=prober.shows([ASK, say("assistant", ""), ASK]),
        tools=tools,
        calls=shows_calls,
        several_calls=after_two.count(FUNCTIONS[1]) > after_one.count(FUNCTIONS[1]),
        arguments_as_text=as_text,
        long_ids=not shows_calls or prober.shows([ASK, long_id]),
        own_call_id=_own_call_id(prober, round_trip, two_calls),
        text_with_reasoning=prober.shows([ASK, with_reasoning(called | {"content": ANSWER}, THOUGHT)]),
        results=results,
        question_after_result=prober.shows([*round_trip, ASK]),
        efforts=tuple(effort for effort in EFFORTS if prober.text([ASK], {"reasoning_effort": effort})),
        image_placeholder=placeholder,
        images_in_results=prober.shows([ASK, called, shown_result], placeholder, "Qbefore", "Qafter"),
    )


def _keeps_later_system(prober: Prober) -> bool:
    """Some templates refuse or drop a later system message, and some move it to the front."""
    first, second, last = (say("system", word) for word in ("Qsystem", "Qsecond", "Qlast"))
    text = prober.text([first, second, ASK, say("assistant", ANSWER), last, ASK])
    before_answer, _, after_answer = text.partition(ANSWER)
    return "Qsystem" in text and "Qsecond" in before_answer and "Qlast" in after_answer


def _image_placeholder(prober: Prober) -> str:
    """Some templates move an image ahead of the text, so this looks at what one more adds."""
    image, text = {"type": "image"}, {"type": "text", "text": "Qafter"}
    one = prober.text([say("user", [image, text])])
    two = prober.text([say("user", [image, image, text])])
    if str(image) in one or json.dumps(image) in one:  # It knows no parts, and has printed the list.
        return ""
    start = len(shared_start(one, two))
    without_end = two.removesuffix(one[start:])
    return without_end[start:]


def _own_call_id(prober: Prober, round_trip: list[Record], two_calls: Record) -> str | None:
    """Kimi K2's template makes up each call's id, but writes a result's id as it is given."""
    written_calls = prober.after_question(two_calls)
    if CALL_IDS[0] in written_calls or not prober.shows(round_trip, CALL_IDS[0]):
        return None
    second_id = re.search(rf"([\w.:-]*){FUNCTIONS[1]}([.:_-])1\b", written_calls)
    if second_id is None:
        return None
    prefix, separator = second_id.groups()
    return prefix + NAME + separator + INDEX
