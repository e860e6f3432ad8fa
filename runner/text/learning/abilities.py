"""Work out which conversations a template can take."""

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
from runner.text.records import with_reasoning


@dataclass(frozen=True, kw_only=True)
class Abilities:
    """What a template was seen to write out."""

    system: bool
    later_system: bool  # a second system message, and one that is not first
    system_without_question: bool  # the system message, when the last message is not the user's
    roles: frozenset[str]  # those that it names
    any_role: bool
    tools: bool  # together with a way to call them that we can read
    calls: bool
    several_calls: bool  # in one message
    arguments_as_text: bool  # it takes them as JSON text, not as an object
    long_ids: bool
    text_with_reasoning: bool  # both, beside a call
    results: bool
    question_after_result: bool
    reasoning_in_block: bool = False  # it looks for reasoning among the content's parts


def learn_abilities(prober: Prober, *, shows_calls: bool, is_taught: bool, as_text: bool) -> Abilities:
    first, later, answer = say("system", "Qsystem"), say("system", "Qlater"), say("assistant", ANSWER)
    one, two = (calls(*[{}] * count, as_text=as_text) for count in (1, 2))
    called = say("assistant", "", tool_calls=one) if shows_calls else answer
    round_trip = [ASK, called, say("tool", RESULT, tool_call_id=CALL_IDS[0])]
    long_id = say("assistant", "", tool_calls=[one[0] | {"id": "call_with_a_long_id"}])
    tools = is_taught and prober.shows([ASK], DESCRIPTION)
    results = (tools or shows_calls) and prober.shows(round_trip, RESULT)
    return Abilities(
        system=prober.shows([first, ASK], "Qsystem"),
        later_system=prober.shows(
            [first, later, ASK, answer, later | {"content": "Qlast"}, ASK], "Qsystem", "Qlater", "Qlast"
        ),
        system_without_question=not results or prober.shows([first, *round_trip], "Qsystem"),
        roles=frozenset(re.findall(r"role\S*\s*==\s*['\"](\w+)", prober.source)),
        any_role=prober.shows([ASK, answer, say("qrole", "Qother"), ASK], "Qother"),
        tools=tools,
        calls=shows_calls,
        several_calls=prober.text([ASK, say("assistant", "", tool_calls=two)]).count(FUNCTIONS[1])
        > prober.text([ASK, called]).count(FUNCTIONS[1]),
        arguments_as_text=as_text,
        long_ids=not shows_calls or prober.shows([ASK, long_id]),
        text_with_reasoning=prober.shows([ASK, with_reasoning(called | {"content": ANSWER}, THOUGHT)]),
        results=results,
        question_after_result=prober.shows([*round_trip, ASK]),
    )
