"""Grammar rules for one function's arguments."""

import json
from collections.abc import Mapping
from dataclasses import dataclass, replace
from typing import Any

from runner.text.lark import Lark, quoted
from runner.text.markup import KEY, NAME, shared_start
from runner.text.tools.formats import CallFormat, Nesting, Pairs
from runner.text.tools.schemas import properties_of, required_of, resolved, types_of, without_null
from runner.text.tools.string_rules import Delimiters, string_rule

_NOTES = {"type", "title", "description", "default", "examples"}  # keywords that constrain nothing more
_ARRAY_KEYWORDS = {"items", "minItems", "maxItems"}
_OBJECT_KEYWORDS = {"properties", "required", "additionalProperties"}
_ANY_KEY = r"/[\w.-]{1,64}/"
_BOOLEAN = '("true" | "false" | "True" | "False")'
_MAX_DEPTH = 3  # of nested elements; a schema may refer to itself, so what is deeper is JSON
_MAX_COUNT = 100  # the largest minItems or maxItems that is spelled as elements


@dataclass(frozen=True)
class ArgumentRules:
    """Where a schema is too rich to spell in the format's own way, a value is JSON: the parser reads both."""

    lark: Lark
    name: str  # the function's
    root: Mapping[str, Any]  # its parameters' schema, into which references point
    exact: bool  # what cannot be enforced is an error, and is not left out

    def rule(self, form: CallFormat) -> str:
        pairs = form.pairs
        if pairs is None:
            return self._json(self.root, fallback={"type": "object"})
        after_value = (pairs.between, pairs.last or form.closer, pairs.last or form.separator or "")
        stoppers = "".join(markup[:1] for markup in after_value)
        return self._pairs(pairs, resolved(self.root, self.root), stoppers)

    def _pairs(self, pairs: Pairs, schema: Mapping[str, Any], stoppers: str = "") -> str:
        """Keys come in the schema's order, each at most once, and the required ones are not passed over."""
        lark, required = self.lark, required_of(schema)
        closer = "" if pairs.quotes else shared_start(pairs.between, pairs.last)  # it ends every value
        between, last = pairs.between.removeprefix(closer), pairs.last.removeprefix(closer)

        later = ""  # the rule for the keys after this one: they are visited from the last to the first
        may_end = True  # all of those may be left out
        if "properties" not in schema and KEY not in pairs.assign + pairs.between:
            pair = lark.rule(f"{_ANY_KEY} {self._value(pairs, {}, '', closer, stoppers)}")
            later = f"{pair} ({lark.literal(between)} {pair})* {lark.literal(last, name=self.name)}"
        for key, value_schema in reversed(list(properties_of(schema).items())):
            sequels = []
            if later:
                sequels.append(f"{lark.literal(between, key=key)} {later}")
            if may_end:
                sequels.append(lark.literal(last, name=self.name, key=key))
            value = self._value(pairs, value_schema, key, closer, stoppers)
            pair = f"{quoted(key)} {value} {lark.rule(*sequels)}"
            later = lark.rule(pair, later) if later and key not in required else lark.rule(pair)
            may_end = may_end and key not in required

        alternatives = []
        if later:
            alternatives.append(f"{lark.literal(pairs.first)} {later}")
        if may_end:
            alternatives.append(lark.literal(pairs.empty, name=self.name))
        return lark.rule(*alternatives)

    def _value(
        self, pairs: Pairs, schema: Any, key: str, closer: str, stoppers: str = "", depth: int = 0
    ) -> str:
        """From the end of a key to the end of its value's `closer`."""
        lark, types = self.lark, types_of(schema, self.root)
        closer = closer.replace(NAME, self.name).replace(KEY, key)
        assign = lark.literal(pairs.assign, key=key)
        if pairs.quotes:
            return f"{assign} {self._literal(pairs, schema)}"
        if not types or "string" in types:
            text = self._string(pairs, schema, Delimiters(closer=closer, stoppers=stoppers), "null" in types)
            return f"{lark.literal(pairs.assign_text, key=key)} {text}"

        value = None
        if types == ["boolean"] and schema.keys() <= _NOTES:
            value = _BOOLEAN
        elif pairs.nesting and depth < _MAX_DEPTH:
            value = self._elements(pairs, pairs.nesting, schema, depth + 1)
        return f"{assign} {value or self._json(schema, fallback={})} {lark.literal(closer)}"

    def _elements(self, pairs: Pairs, nesting: Nesting, schema: Any, depth: int) -> str | None:
        """A list or an object as nested elements, if its schema is simple enough."""
        lark, part = self.lark, without_null(schema, self.root)
        keywords = part.keys() - _NOTES

        def element(key: str, child: Any) -> str:
            value = self._value(pairs, child, key, nesting.closer, depth=depth)
            return lark.rule(f"{lark.literal(nesting.opener)} {quoted(key)} {value}")

        repeat = _repetition(part)
        if part.get("type") == "array" and "items" in keywords and keywords <= _ARRAY_KEYWORDS and repeat:
            elements = element(nesting.item, part["items"]) + repeat
        elif part.get("type") == "object" and "properties" in keywords and keywords <= _OBJECT_KEYWORDS:
            required = required_of(part)
            elements = " ".join(
                element(key, child) + ("" if key in required else "?")
                for key, child in properties_of(part).items()
            )
        else:
            return None
        if "null" in types_of(schema, self.root):
            return lark.rule(elements, '"null"')
        return lark.rule(elements)

    def _literal(self, pairs: Pairs, schema: Any) -> str:
        """JSON, unless the format has quotes of its own and the schema is simple enough to spell so.

        Verbatim quotes are never forced: a grammar could not tell the apostrophe in `'it's'` from the end.
        """
        if pairs.own_quotes is None:
            return self._json(schema, fallback={})
        lark, part, types = self.lark, resolved(schema, self.root), types_of(schema, self.root)
        if "string" in types and set(types) <= {"string", "null"}:
            opener, closer = pairs.own_quotes
            text = f"{lark.literal(opener)} {self._string(pairs, schema, Delimiters(closer=closer), False)}"
            return lark.rule(text, '"null"') if "null" in types else lark.rule(text)

        keywords = part.keys() - _NOTES if part is schema else set()  # a reference may lead back here
        if types == ["array"] and keywords == {"items"}:
            item = self._literal(pairs, part["items"])
            return lark.rule(f'"[" ({item} ("," {item})*)? "]"')
        if types == ["object"] and "properties" in keywords and keywords <= _OBJECT_KEYWORDS:
            return self._pairs(replace(pairs, first="{", between=",", last="}", empty="{}"), part)
        return self._json(schema, fallback={})

    def _string(self, pairs: Pairs, schema: Any, delimiters: Delimiters, may_be_null: bool) -> str:
        part = without_null(schema, self.root)
        return string_rule(self.lark, pairs, part, delimiters, may_be_null=may_be_null, exact=self.exact)

    def _json(self, schema: Any, *, fallback: Mapping[str, Any]) -> str:
        part = schema if isinstance(schema, Mapping) else {}
        refers_outside = part is not self.root and '"$ref"' in json.dumps(part, default=str)
        return self.lark.part(
            "json_schema",
            part,
            "tools",
            root=self.root if refers_outside else None,
            fallback=None if self.exact else fallback,
        )


def _repetition(schema: Mapping[str, Any]) -> str | None:
    """How many items an array may have, as the suffix of a rule. None if its bounds are odd."""
    least, most = schema.get("minItems", 0), schema.get("maxItems")
    if type(least) is not int or not 0 <= least <= _MAX_COUNT:
        return None
    if most is None:
        return f"{{{least},}}"
    if type(most) is not int or not max(least, 1) <= most <= _MAX_COUNT:
        return None
    return f"{{{least},{most}}}"
