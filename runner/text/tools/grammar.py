"""The grammar that makes a model write calls, in its own format, whose arguments fit their schemas."""

import re
from collections.abc import Mapping, Sequence
from typing import Any

from runner.text.lark import Lark
from runner.text.markup import ARGUMENTS, NAME, trailing_spaces
from runner.text.tools.argument_rules import ArgumentRules
from runner.text.tools.formats import CallFormat


def call_rules(
    lark: Lark, form: CallFormat, functions: Sequence[Mapping[str, Any]], *, parallel: bool, may_refuse: bool
) -> tuple[str, str]:
    """The markup that opens every section of calls, and the rule for all that follows it.

    What cannot be enforced is left out, unless the function is strict and we `may_refuse`.
    """
    lead = re.split(f"{NAME}|{ARGUMENTS}", form.call)[0]  # what every call begins with
    if form.is_bare_json:
        lead = lead.removesuffix('"')  # a schema lexes the name together with its quotes
    literal = lark.like_json if form.is_bare_json else lark.literal
    before, _, after = form.call.removeprefix(lead).partition(ARGUMENTS)
    spaces = lark.rule("", lark.literal(trailing_spaces(form.closer)))

    earlier_calls, last_calls = [], []
    for function in functions:
        name = function["name"]
        exact = may_refuse and function.get("strict") is True
        arguments = ArgumentRules(lark, name, _object_schema(function), exact).rule(form)
        call = lark.rule(f"{literal(before, name=name)} {arguments} {lark.literal(after, name=name)}")
        last_calls.append(f"{call} {lark.literal(form.closer.rstrip(), name=name)} {spaces}")
        if parallel and form.separator is not None:
            earlier_calls.append(f"{call} {lark.literal(form.separator + lead, name=name)}")

    calls = lark.rule(*last_calls)
    if earlier_calls:
        calls = f"{lark.rule(*earlier_calls)}* {calls}"
    return form.opener + lead, calls


def _object_schema(function: Mapping[str, Any]) -> dict[str, Any]:
    schema = {**(function.get("parameters") or {"properties": {}}), "type": "object"}
    if "properties" in schema and schema.keys().isdisjoint({"$ref", "allOf", "anyOf", "oneOf"}):
        schema.setdefault("additionalProperties", False)  # a function rejects arguments that it lacks
    return schema
