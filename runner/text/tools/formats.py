"""How a model writes tool calls, as data. One description drives the parser, the grammar and the prompt."""

import json
import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from functools import cached_property
from typing import Any

from runner.text.markup import ARGUMENTS, ID, INDEX, KEY, NAME, TAG

SPECIAL_CHARACTERS = "<>&\"'\\\n"  # those that a template may escape in a value


@dataclass(frozen=True, kw_only=True)
class Nesting:
    """Objects and lists that are written as elements inside their argument's, as in XML, and not as JSON."""

    opener: str  # before an element's key
    closer: str  # after its value
    item: str  # the key of each element of a list


@dataclass(frozen=True, kw_only=True)
class Pairs:
    """Arguments that are written key by key, as the markup between one part and the next."""

    first: str  # before the first key
    assign: str  # between a key and its value
    assign_text: str  # the same, where the value is a string
    between: str  # between a value and the next key
    last: str  # after the last value
    empty: str  # in place of all that, when there are no arguments
    quotes: tuple[str, str] | None = None  # around a string; None: only the schema tells "2" from 2
    padded: bool = False  # any whitespace around a value is layout
    # Around a string that is written as it is, even if it holds the closing mark: CDATA, or Python's single
    # quotes with no escapes. A string may also come without them.
    verbatim: tuple[str, str] | None = None
    escapes: tuple[tuple[str, str], ...] = ()  # where there are no quotes: a character, and how it is written
    nesting: Nesting | None = None

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "Pairs":
        """Older saved states lack some fields, which keep their defaults."""
        fields = dict(fields)
        for name in ("quotes", "verbatim"):
            if fields.get(name):
                fields[name] = tuple(fields[name])
        if fields.get("nesting"):
            fields["nesting"] = Nesting(**fields["nesting"])
        fields["escapes"] = tuple(map(tuple, fields.get("escapes", ())))
        return cls(**fields)

    @property
    def own_quotes(self) -> tuple[str, str] | None:
        """Quotes other than JSON's and Python's. Nothing is escaped between them."""
        if self.quotes is None or self.quotes[0] in "\"'":
            return None
        return self.quotes

    def escape(self, text: str) -> str:
        return text.translate(str.maketrans(dict(self.escapes)))

    def unescape(self, text: str) -> str:
        if not self.escapes:
            return text
        characters = {written: character for character, written in self.escapes}
        return re.sub("|".join(map(re.escape, characters)), lambda found: characters[found[0]], text)

    def write(self, arguments: Mapping[str, Any]) -> str:
        if not arguments:
            return self.empty
        parts = [self.first]
        for number, (key, value) in enumerate(arguments.items(), 1):
            after = self.between if number < len(arguments) else self.last
            parts.append(self._pair(key, value, after))
        return "".join(parts)

    def _pair(self, key: str, value: Any, after: str) -> str:
        assign = self.assign_text if isinstance(value, str) else self.assign
        return key + assign.replace(KEY, key) + self._value(value) + after.replace(KEY, key)

    def _value(self, value: Any) -> str:
        if self.nesting and isinstance(value, dict | list):
            return self._elements(self.nesting, value)
        if self.quotes or not isinstance(value, str):
            return self._literal(value)
        if self.verbatim and any(character in value for character in SPECIAL_CHARACTERS):
            return value.join(self.verbatim)
        return self.escape(value)

    def _elements(self, nesting: Nesting, value: dict[str, Any] | list[Any]) -> str:
        children = value.items() if isinstance(value, dict) else [(nesting.item, item) for item in value]
        return "".join(nesting.opener + self._pair(key, child, nesting.closer) for key, child in children)

    def _literal(self, value: Any) -> str:
        """JSON, with the format's own quotes if it has any."""
        if self.own_quotes and isinstance(value, str):
            return value.join(self.own_quotes)
        if self.own_quotes and isinstance(value, list):
            return "[" + ",".join(map(self._literal, value)) + "]"
        if self.own_quotes and isinstance(value, dict):
            return "{" + ",".join(f"{key}:{self._literal(item)}" for key, item in value.items()) + "}"
        return json.dumps(value, ensure_ascii=False)


@dataclass(frozen=True, kw_only=True)
class CallFormat:
    """Calls are written as `opener call (separator call)* closer`."""

    opener: str
    call: str  # a JSON object that holds the name and the arguments, or else from the name to the arguments
    separator: str | None = None  # None: a reply ends at its first call
    closer: str = ""
    pairs: Pairs | None = None  # None: the arguments are a JSON object
    bare: bool = False  # the opener could be ordinary text, so it counts only where an answer would begin

    @classmethod
    def from_json(cls, fields: dict[str, Any]) -> "CallFormat":
        if fields["pairs"]:
            fields = fields | {"pairs": Pairs.from_json(fields["pairs"])}
        return cls(**fields)

    @cached_property
    def keys(self) -> tuple[str, str] | None:
        """Where the call is a JSON object, the keys of its name and of its arguments."""
        name = re.search(rf'"([^"]*)"\s*:\s*"?{NAME}', self.call)
        arguments = re.search(rf'"([^"]*)"\s*:\s*"?{ARGUMENTS}', self.call)
        if name and arguments and self.call.startswith("{"):
            return name[1], arguments[1]
        return None

    @property
    def is_bare_json(self) -> bool:
        return self.bare and self.keys is not None

    @property
    def example(self) -> str:
        """One call, with its slots showing."""
        arguments = self.pairs.write({KEY: "«value»"}) if self.pairs else ARGUMENTS
        return (self.opener + self.call.replace(ARGUMENTS, arguments) + self.closer).strip()

    def write(self, calls: Sequence[Mapping[str, Any]]) -> str:
        """The text of calls in OpenAI's shape, whose arguments are objects."""
        separator = self.closer + self.opener if self.separator is None else self.separator
        parts = []
        name = ""  # of the latest call: a separator or a closer may repeat it
        for number, call in enumerate(calls):
            before = separator if number else self.opener
            markup = before.replace(NAME, name) + self.call
            markup = markup.replace(INDEX, str(number)).replace(ID, str(call.get("id", number)))
            name = call["function"]["name"]
            arguments = self._write_arguments(name, call["function"]["arguments"])
            parts.append(arguments.join(part.replace(NAME, name) for part in markup.split(ARGUMENTS)))
        return "".join(parts) + self.closer.replace(NAME, name)

    def _write_arguments(self, name: str, arguments: Any) -> str:
        if not isinstance(arguments, Mapping):  # cut short when the model wrote them
            return str(arguments)
        if self.pairs is None:
            return json.dumps(arguments, ensure_ascii=False)
        last = self.pairs.last.replace(NAME, name)
        empty = self.pairs.empty.replace(NAME, name)
        return replace(self.pairs, last=last, empty=empty).write(arguments)

    def without_id(self) -> "CallFormat":
        """Mistral's models leave out the tag and id that their template writes."""
        return replace(self, call=re.sub(f"(?:{TAG.pattern}){ID}", "", self.call))


JSON_CALL = f'{{"name": "{NAME}", "arguments": {ARGUMENTS}}}'
HERMES = CallFormat(
    opener="<tool_call>\n", call=JSON_CALL, separator="\n</tool_call>\n<tool_call>\n", closer="\n</tool_call>"
)
