"""Work out a call format from the text of a few known calls."""

import json
import re
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

from runner.text.learning.probes import CALL_IDS, FUNCTIONS, KEYS, NUMBERS, TEXTS, gaps_around
from runner.text.learning.values import with_escapes, with_nesting
from runner.text.markup import ARGUMENTS, ID, INDEX, KEY, NAME, shared_end, shared_start
from runner.text.reply.format import ReplyFormat
from runner.text.reply.parser import ReplyParser
from runner.text.tools.formats import CallFormat, Pairs

Writer = Callable[..., str]  # gives the text of a call with each of the arguments that it is given

# A format is learnt from the first two, and must then read the samples.
_TEXT_ARGUMENTS = dict(zip(KEYS, TEXTS, strict=True))
_NUMBER_ARGUMENTS = dict(zip(KEYS, NUMBERS, strict=True))
SAMPLES: tuple[Mapping[str, Any], ...] = ({KEYS[0]: "Two words", KEYS[1]: [1.5]}, {KEYS[0]: "12"})
_SAMPLE_TYPES = {name: {KEYS[0]: ["string"], KEYS[1]: ["array"]} for name in FUNCTIONS}

_SMALL_NUMBER = re.compile(r"(?<![^\W_])[012](?![^\W_])")  # with no letter or digit beside it


def learn_calls(write: Writer) -> CallFormat | None:
    """The format of `write`, if we can read back what it writes."""
    try:
        form = _learn(write)
    except ValueError:  # a part is missing, or they are not in an order that we can read
        return None
    samples = SAMPLES[:1] if form.separator is None else SAMPLES
    expected = list(zip(FUNCTIONS, samples, strict=False))
    return form if _calls_in(write(*samples), form) == expected else None


def _calls_in(text: str, form: CallFormat) -> list[tuple[str, Any]] | None:
    """The name and arguments of each call. None if `text` holds anything else."""
    parsed = ReplyParser(ReplyFormat(calls=(form,), tools=_SAMPLE_TYPES)).feed(text, last=True)
    if parsed.text:
        return None
    try:
        return [(call.name, json.loads(call.arguments)) for call in parsed.tool_calls]
    except ValueError:
        return None


def _learn(write: Writer) -> CallFormat:
    one_call = write(_TEXT_ARGUMENTS)
    two_calls = write(_TEXT_ARGUMENTS, _TEXT_ARGUMENTS)
    has_several = all(name in two_calls for name in FUNCTIONS)
    if any(_json_objects(one_call, _is_arguments)):
        form = _learn_json(one_call, two_calls if has_several else None)
    else:
        form = _learn_pairs(write, has_several)
    return replace(
        form,
        opener=_with_slots(form.opener),
        call=_with_slots(form.call),
        separator=form.separator and _with_slots(form.separator),
        closer=_with_slots(form.closer),
        bare=not re.search(r"[^\s\[{(]", form.opener),
    )


def _learn_json(one_call: str, two_calls: str | None) -> CallFormat:
    opener, call, closer = _split_json(one_call, FUNCTIONS[0])
    separator = None
    if two_calls is not None:
        _, _, after_first = _split_json(two_calls, FUNCTIONS[0])
        separator, _, _ = _split_json(after_first, FUNCTIONS[1])
    return CallFormat(opener=opener, call=call, separator=separator, closer=closer)


def _split_json(text: str, name: str) -> tuple[str, str, str]:
    """The text before the call to `name`, that call with a slot for its arguments, and the text after it."""

    def is_call(value: dict[str, Any]) -> bool:
        return name in value.values() and _TEXT_ARGUMENTS in value.values()

    arguments_start, arguments_end = next(_json_objects(text, _is_arguments), (-1, -1))
    start, end = next(_json_objects(text, is_call), (text.index(name), arguments_end))
    if start >= arguments_start:
        raise ValueError("the arguments come before the name")
    return text[:start], text[start:arguments_start] + ARGUMENTS + text[arguments_end:end], text[end:]


def _is_arguments(value: dict[str, Any]) -> bool:
    return value == _TEXT_ARGUMENTS


def _json_objects(text: str, wanted: Callable[[dict[str, Any]], bool]) -> Iterator[tuple[int, int]]:
    """Where each wanted object starts and ends."""
    for brace in re.finditer("{", text):
        try:
            value, end = json.JSONDecoder().raw_decode(text, brace.start())
        except ValueError:
            continue
        if wanted(value):
            yield brace.start(), end


def _learn_pairs(write: Writer, has_several: bool) -> CallFormat:
    opener, first, assign_text, between_text, _, _ = _gaps_in_call(write, _TEXT_ARGUMENTS)
    _, _, assign, between, _, to_end = _gaps_in_call(write, _NUMBER_ARGUMENTS)
    quotes = None
    if assign_text != assign and assign_text.startswith(assign) and between_text.endswith(between):
        quotes = (assign_text.removeprefix(assign), between_text.removesuffix(between))
        assign_text = assign

    empty = write({}).partition(FUNCTIONS[0])[2]
    if has_several:
        separator, closer = _separator_and_closer(write, to_end)
    else:
        shared = shared_end(to_end, empty)
        separator = None
        closer = shared if len(shared) < min(len(to_end), len(empty)) else ""
    empty = empty.removesuffix(closer)
    # An id, or the arguments' bracket, stands between the name and what differs when there are none.
    lead = shared_start(first, empty) if CALL_IDS[0] in first else ""
    pairs = Pairs(
        first=_with_slots(first.removeprefix(lead)),
        assign=_with_slots(assign),
        assign_text=_with_slots(assign_text),
        between=_with_slots(between),
        last=_with_slots(to_end.removesuffix(closer)),
        empty=_with_slots(empty.removeprefix(lead)),
        quotes=quotes,
    )
    pairs = with_nesting(with_escapes(pairs, write), write)
    call = NAME + lead + ARGUMENTS
    return CallFormat(opener=opener, call=call, separator=separator, closer=closer, pairs=pairs)


def _gaps_in_call(write: Writer, arguments: Mapping[str, Any]) -> list[str]:
    """The markup before a call's name, before each of its keys and values, and after the last."""
    words = [str(word) for pair in arguments.items() for word in pair]
    return gaps_around(write(arguments), FUNCTIONS[0], *words)


def _separator_and_closer(write: Writer, to_end: str) -> tuple[str, str]:
    """`to_end` follows the last call's last value. What also follows an earlier one's is the call's own."""
    two_calls = write(_NUMBER_ARGUMENTS, _NUMBER_ARGUMENTS)
    _, to_next, _ = gaps_around(two_calls, str(NUMBERS[1]), FUNCTIONS[1])
    shared = shared_start(to_end, to_next).rstrip()
    return to_next.removeprefix(shared), to_end.removeprefix(shared)


def _with_slots(markup: str) -> str:
    for slot, words in ((NAME, FUNCTIONS), (ID, CALL_IDS), (KEY, KEYS)):
        markup = re.sub("|".join(words), slot, markup)
    return _SMALL_NUMBER.sub(INDEX, markup)
