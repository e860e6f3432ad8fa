"""A script that translates a stranger's constraint for llguidance, and compiles it once as a trial.

It runs in a child process, which can be timed out and can crash without harm. It takes the kind as its
argument and the text on stdin, and writes `{"definition", "error"}` to stdout, and the `"field"` at fault
if that is one part of a composite: a Lark grammar that refers to constraints of the other kinds.
"""

import json
import re
import sys
import threading
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from typing import Any

# One line, with one space after `,` and `:`, so that whitespace cannot run on.
LAYOUT = {"whitespace_flexible": False, "item_separator": ", ", "key_separator": ": "}
_ESCAPE = re.compile(r"\\(?:u([0-9A-Fa-f]{4})|U([0-9A-Fa-f]{8})|(.))")
_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 1 << 20  # less than the parent's threads have, so what fits here fits there


def translate(kind: Any, text: str) -> dict[str, str]:
    from llguidance import grammar_from

    if kind == "composite":
        return _join(**json.loads(text))
    try:
        if kind == "gbnf":
            text = _ESCAPE.sub(_respell, text.removeprefix("\ufeff"))
        return _checked(grammar_from(kind, text))
    except (ValueError, OverflowError) as error:
        return {"definition": "", "error": str(error)}


def _checked(definition: str) -> dict[str, str]:
    from llguidance import LLMatcher, LLParserLimits

    failed, messages = LLMatcher.validate_grammar_with_warnings(
        definition, limits=LLParserLimits(verbose_errors=False)
    )
    return {"definition": definition, "error": messages[0] if failed else ""}


def _join(lark: str, parts: list[dict[str, Any]], roots: list[Any]) -> dict[str, str]:
    grammars = [{"lark_grammar": lark}]
    for number, part in enumerate(parts):
        result = _translate_part(part, roots)
        if result["error"]:
            return result | {"field": part["field"]}
        definition = result["definition"]
        is_json = definition.startswith("{")
        grammar = json.loads(definition)["grammars"][0] if is_json else {"lark_grammar": definition}
        grammars.append(grammar | {"name": f"part{number}"})
    return _checked(json.dumps({"grammars": grammars}))


def _translate_part(part: dict[str, Any], roots: list[Any]) -> dict[str, str]:
    """The first of its attempts that compiles, or else the last one's error."""
    for text in _attempts(part, roots):
        result = translate(part["kind"], text)
        if not result["error"]:
            break
    return result


def _attempts(part: dict[str, Any], roots: list[Any]) -> Iterator[str]:
    """The part as it is. If it has a fallback: then without what cannot be enforced, then the fallback."""
    value, fallback = part["value"], part.get("fallback")
    if isinstance(value, str):
        yield value
        if fallback:
            yield fallback
        return
    if "root" in part:
        moved = json.dumps(value | {"$defs": {"root": roots[part["root"]]}})
        value = json.loads(moved.replace('"$ref": "#', '"$ref": "#/$defs/root'))
    options = {"x-guidance": LAYOUT | {"lenient": fallback is not None}}
    yield json.dumps(value | options)
    if fallback is not None:
        yield json.dumps(json.loads(json.dumps(value), object_hook=_without_bad_pattern) | options)
        yield json.dumps(fallback | options)


def _without_bad_pattern(schema: dict[str, Any]) -> dict[str, Any]:
    alone = {"type": "string", "pattern": schema.get("pattern")}
    if isinstance(alone["pattern"], str) and translate("json_schema", json.dumps(alone))["error"]:
        del schema["pattern"]
    return schema


def _respell(escape: re.Match[str]) -> str:
    """llguidance's GBNF reader mistranslates a code point with leading zeros, and an escaped bracket."""
    digits = escape[1] or escape[2]
    if digits:
        code = int(digits, 16)
    elif escape[3] in "[]-":
        code = ord(escape[3])
    else:
        return escape[0]
    return f"\\x{code:02x}" if code < 0x80 else chr(code)


def main() -> None:
    if sys.platform == "linux":
        import resource

        resource.setrlimit(resource.RLIMIT_CORE, (0, 0))
        if resource.getrlimit(resource.RLIMIT_AS)[0] == resource.RLIM_INFINITY:
            resource.setrlimit(resource.RLIMIT_AS, (_MEMORY_BYTES, _MEMORY_BYTES))
    threading.stack_size(_STACK_BYTES)
    kind, text = sys.argv[1], sys.stdin.buffer.read().decode()
    with ThreadPoolExecutor(1) as pool:
        json.dump(pool.submit(translate, kind, text).result(), sys.stdout)


if __name__ == "__main__":
    main()
