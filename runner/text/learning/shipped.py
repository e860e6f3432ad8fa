"""Read the `response_template` that a tokenizer ships, in which its makers describe the model's replies.

Its patterns serve only to parse. We write calls that should fit them, and learn from those that
transformers then reads right, so that the format also streams and drives a grammar.
"""

import json
import logging
import re
from collections.abc import Iterator, Mapping
from dataclasses import replace
from functools import partial
from typing import Any

from runner.text.learning.calls import SAMPLES, learn_calls
from runner.text.learning.probes import FUNCTIONS, calls
from runner.text.markup import KEY, NAME
from runner.text.reply.format import Thinking
from runner.text.tools.formats import CallFormat, Pairs

logger = logging.getLogger(__name__)

_VALUE = "«value»"
_GROUPS = {"key": KEY, "value": _VALUE}
_PYTHON = Pairs(first="(", assign="=", assign_text="=", between=", ", last=")", empty="()", quotes=('"', '"'))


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
            if all(ends := self._ends(name)):
                return Thinking(opener=ends[0], closer=ends[1])
        return None

    def answer(self) -> tuple[str, str] | None:
        """The markup around an answer, if it has an opener."""
        return ends if (ends := self._ends("content"))[0] else None

    def calls(self) -> CallFormat | None:
        writers = (partial(self._write, *body) for body in self._bodies())
        form = next((learn_calls(write) for write in writers if self._reads(write(SAMPLES[1]))), None)
        if form and form.pairs and not form.pairs.quotes:
            padded = self._reads(form.write(calls({key: f" {text} " for key, text in SAMPLES[1].items()})))
            return replace(form, pairs=replace(form.pairs, padded=padded))
        return form

    def agrees_with(self, form: CallFormat) -> bool:
        return self._reads(form.write(calls(SAMPLES[1])))

    def _reads(self, text: str) -> bool:
        try:
            found = self._tokenizer.parse_response(text, prefix="")["tool_calls"]
            call = found[0] if isinstance(found, list) else found
            function = call.get("function", call)
            arguments = {key: str(value) for key, value in function["arguments"].items()}
            return bool(function["name"] == FUNCTIONS[0] and arguments == SAMPLES[1])
        except Exception:  # whatever transformers makes of text that does not fit
            return False

    def _bodies(self) -> Iterator[tuple[Any, bool]]:
        """Ways to write what stands between the opener and the closer, and whether that is a list."""
        field = self._fields["tool_calls"]
        kind, options = field.get("content"), field.get("content_args", {})
        if kind == "python-call-list":
            yield (lambda name, arguments: name + _PYTHON.write(arguments)), True
        elif kind in ("xml-inline", "kv-lines"):
            line = KEY + options.get("kv_sep", ":") + _VALUE + options.get("line_sep", "\n")
            pair = _example(options.get("tag_pattern", "")) if kind == "xml-inline" else line
            yield partial(_write_pairs, pair), False
        elif quotes := options.get("string_delims"):
            braces = Pairs(first="{", assign=":", assign_text=":", between=",", last="}", empty="{}")
            yield (lambda _, arguments: replace(braces, quotes=tuple(quotes[0])).write(arguments)), False
        else:
            yield (lambda _, arguments: json.dumps(arguments)), False
            named = re.findall(
                r'"(name|arguments)": "{(?:content\.)?(\w+)}"', json.dumps(field.get("transform"))
            )
            keys = {"name": "name", "arguments": "arguments"} | dict(named)
            for is_list in (False, True):
                yield (
                    (lambda n, arguments: json.dumps({keys["name"]: n, keys["arguments"]: arguments})),
                    is_list,
                )

    def _write(self, body: Any, is_list: bool, *arguments: Mapping[str, Any]) -> str:
        opener, closer = self._ends("tool_calls")
        bodies = {name: body(name, each) for name, each in zip(FUNCTIONS, arguments, strict=False)}
        if is_list:
            return f"{opener}[{', '.join(bodies.values())}]{closer}"
        return "".join((opener + text + closer).replace(NAME, name) for name, text in bodies.items())

    def _ends(self, name: str) -> tuple[str, str]:
        field, ends = self._fields.get(name, {}), []
        for side in ("open", "close"):
            literal = field.get(side) or _example(field.get(f"{side}_pattern", ""))
            ends.append(literal if isinstance(literal, str) else literal[0])
        return ends[0], ends[1]


def _write_pairs(pair: str, name: str, arguments: Mapping[str, Any]) -> str:
    return "".join(pair.replace(KEY, key).replace(_VALUE, str(value)) for key, value in arguments.items())


def _example(pattern: str) -> str:
    """A text that a simple regular expression matches, with slots for its named groups."""
    group = r"(?:\\.|\[(?:\\.|[^\]])*\]|[^()\\\[])*"
    pattern = re.sub(rf"\(\?P<(\w+)>{group}\)", lambda found: _GROUPS.get(found[1], NAME), pattern)
    pattern = re.sub(
        rf"\(\?:{group}\)[?*]|\(\?P=key\)", lambda found: KEY * found[0].endswith("key)"), pattern
    )
    pattern = re.sub(rf"\(\?:({group})\)", lambda found: re.split(r"(?<!\\)\|", found[1])[0], pattern)
    pattern = re.sub(r"(?:\\.|\[[^\]]*\]|[^\\])[*?]\??|^\^|(?<!\\)\$$", "", pattern)
    return re.sub(r"\\s\+?|\\(.)", lambda found: {"n": "\n", None: " "}.get(found[1], found[1]), pattern)
