"""Read the `response_template` that a tokenizer ships, in which its makers describe the model's replies.

Its patterns serve only to parse. We write calls that should fit them, and learn from those that
transformers then reads right, so that the format also streams and drives a grammar.
"""

import json
import logging
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, replace
from functools import partial
from typing import Any

from runner.text.learning.calls import SAMPLES, learn_calls
from runner.text.learning.patterns import VALUE, example_of
from runner.text.learning.probes import FUNCTIONS, calls
from runner.text.markup import KEY, NAME
from runner.text.reply.format import Thinking
from runner.text.tools.formats import CallFormat, Pairs

logger = logging.getLogger(__name__)

Arguments = Mapping[str, Any]

_SAMPLE = SAMPLES[1]  # one string
_PYTHON = Pairs(first="(", assign="=", assign_text="=", between=", ", last=")", empty="()", quotes=('"', '"'))
_BRACES = Pairs(first="{", assign=":", assign_text=":", between=",", last="}", empty="{}")
_RENAMED_KEY = re.compile(r'"(name|arguments)": "{(?:content\.)?(\w+)}"')  # in a field's `transform`


@dataclass(frozen=True)
class _Body:
    """A way to write what stands between the opener and the closer of a call."""

    write: Callable[[str, Arguments], str]  # takes the function's name and its arguments
    is_list: bool = False  # one opener and closer hold a list of all the calls


class ResponseTemplate:
    def __init__(self, tokenizer: Any) -> None:
        self._tokenizer = tokenizer
        self._fields: Mapping[str, Any] = {}
        if getattr(tokenizer, "response_template", None):
            try:
                tokenizer.get_response_parser(prefix="")  # checks it
                self._fields = tokenizer.response_template["fields"]
            except Exception as error:
                logger.warning("The tokenizer's response_template cannot be used: %s", error)

    @property
    def has_calls(self) -> bool:
        return "tool_calls" in self._fields

    def thinking(self) -> Thinking | None:
        for name in ("reasoning_content", "thinking", "reasoning"):
            opener, closer = self._markup_around(name)
            if opener and closer:
                return Thinking(opener=opener, closer=closer)
        return None

    def answer(self) -> tuple[str, str] | None:
        """The markup around an answer, if it has an opener."""
        opener, closer = self._markup_around("content")
        return (opener, closer) if opener else None

    def calls(self) -> CallFormat | None:
        for body in _possible_bodies(self._fields["tool_calls"]):
            write = partial(self._write_calls, body)
            if self._reads_as_sample(write(_SAMPLE)):
                form = learn_calls(write)
                return self._with_padding(form) if form else None
        return None

    def agrees_with(self, form: CallFormat) -> bool:
        return self._reads_as_sample(form.write(calls(_SAMPLE)))

    def _with_padding(self, form: CallFormat) -> CallFormat:
        """`form`, with whether the spaces around an unquoted value are dropped."""
        if form.pairs is None or form.pairs.quotes:
            return form
        spaced = {key: f" {text} " for key, text in _SAMPLE.items()}
        padded = self._reads_as_sample(form.write(calls(spaced)))
        return replace(form, pairs=replace(form.pairs, padded=padded))

    def _reads_as_sample(self, text: str) -> bool:
        try:
            found = self._tokenizer.parse_response(text, prefix="")["tool_calls"]
            call = found[0] if isinstance(found, list) else found
            function = call.get("function", call)
            arguments = {key: str(value) for key, value in function["arguments"].items()}
            return bool(function["name"] == FUNCTIONS[0] and arguments == _SAMPLE)
        except Exception:  # whatever transformers makes of text that does not fit
            return False

    def _write_calls(self, body: _Body, *arguments: Arguments) -> str:
        opener, closer = self._markup_around("tool_calls")
        texts = {name: body.write(name, each) for name, each in zip(FUNCTIONS, arguments, strict=False)}
        if body.is_list:
            return f"{opener}[{', '.join(texts.values())}]{closer}"
        return "".join((opener + text + closer).replace(NAME, name) for name, text in texts.items())

    def _markup_around(self, name: str) -> tuple[str, str]:
        field = self._fields.get(name, {})
        return _markup(field, "open"), _markup(field, "close")


def _markup(field: Mapping[str, Any], side: str) -> str:
    """A side is given as a text, as a list of alternatives, or as a pattern."""
    given = field.get(side) or example_of(field.get(f"{side}_pattern", ""))
    return given if isinstance(given, str) else str(given[0])


def _possible_bodies(field: Mapping[str, Any]) -> list[_Body]:
    kind, options = field.get("content"), field.get("content_args", {})
    if kind == "python-call-list":
        return [_Body(lambda name, arguments: name + _PYTHON.write(arguments), is_list=True)]
    if kind == "xml-inline":
        return [_Body(partial(_write_pairs, example_of(options.get("tag_pattern", ""))))]
    if kind == "kv-lines":
        line = KEY + options.get("kv_sep", ":") + VALUE + options.get("line_sep", "\n")
        return [_Body(partial(_write_pairs, line))]
    if options.get("string_delims"):
        braces = replace(_BRACES, quotes=tuple(options["string_delims"][0]))
        return [_Body(lambda _, arguments: braces.write(arguments))]

    keys = {"name": "name", "arguments": "arguments"}
    keys.update(_RENAMED_KEY.findall(json.dumps(field.get("transform"))))

    def whole_call(name: str, arguments: Arguments) -> str:
        return json.dumps({keys["name"]: name, keys["arguments"]: arguments})

    only_arguments = _Body(lambda _, arguments: json.dumps(arguments))
    return [only_arguments, _Body(whole_call), _Body(whole_call, is_list=True)]


def _write_pairs(pair: str, name: str, arguments: Arguments) -> str:
    return "".join(pair.replace(KEY, key).replace(VALUE, str(value)) for key, value in arguments.items())
