"""A script that translates a stranger's constraint for llguidance, and compiles it once as a trial.

It runs in a child process, which can be timed out and can crash without harm. It takes the kind as its
argument and the text on stdin, and writes `{"definition", "error"}` to stdout.
"""

import json
import re
import sys
import threading
from concurrent.futures import ThreadPoolExecutor
from typing import Any

_ESCAPE = re.compile(r"\\(?:u([0-9A-Fa-f]{4})|U([0-9A-Fa-f]{8})|(.))")
_MEMORY_BYTES = 2 << 30
_STACK_BYTES = 1 << 20  # less than the parent's threads have, so what fits here fits there


def translate(kind: Any, text: str) -> dict[str, str]:
    from llguidance import LLMatcher, LLParserLimits, grammar_from

    try:
        if kind == "gbnf":
            text = _ESCAPE.sub(_respell, text.removeprefix("\ufeff"))
        definition = grammar_from(kind, text)
    except (ValueError, OverflowError) as error:
        return {"definition": "", "error": str(error)}
    failed, messages = LLMatcher.validate_grammar_with_warnings(
        definition, limits=LLParserLimits(verbose_errors=False)
    )
    return {"definition": definition, "error": messages[0] if failed else ""}


def _respell(escape: re.Match[str]) -> str:
    """llguidance's GBNF reader mistranslates a code point with leading zeros, and an escaped bracket."""
    if digits := escape[1] or escape[2]:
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
    with ThreadPoolExecutor(1) as pool:
        json.dump(pool.submit(translate, sys.argv[1], sys.stdin.buffer.read().decode()).result(), sys.stdout)


if __name__ == "__main__":
    main()
