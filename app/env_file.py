"""The `.env` file."""

import io
import re
from pathlib import Path

from dotenv.parser import Binding, parse_stream

from app.charsets import decode_text

# Joined files keep a byte-order mark, or DOS's end-of-file mark, at the seam. It may lack a newline.
_SEAM = re.compile("\n?[\ufeff\x1a]+")
_TOKEN_ASSIGNMENT = re.compile(r"(?<![?&])(AUTH_TOKEN|VLLM_API_KEY)\s*=", re.IGNORECASE)  # not in a URL


def read_env_file(path: Path) -> dict[str, str]:
    """The file's variables, if it exists. A line that cannot be read is an error, not a lost setting."""
    if not path.is_file():
        return {}
    try:
        text = decode_text(path.read_bytes())
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    variables = {}
    for line in parse_stream(io.StringIO(_SEAM.sub("\n", text), newline=None)):
        fault = _fault(line)
        if fault:
            raise ValueError(f"{path}, line {_line_number(line)}: {fault}")
        if line.key and line.value:
            variables[line.key] = line.value
    return variables


def _fault(line: Binding) -> str | None:
    if line.error:
        return "expected NAME=value"
    if line.key is None:  # a comment
        return None
    if line.value is None:
        return "expected NAME=value"
    if not line.key.isprintable():
        return "the name holds an invisible character; type it again"
    swallowed = _TOKEN_ASSIGNMENT.search(line.value)
    if swallowed:
        return f"{swallowed[1]} is inside another value; start a new line for it"
    return None


def _line_number(line: Binding) -> int:
    """The parser counts the blank lines before an assignment as a part of it."""
    source = line.original.string
    blanks = source.removesuffix(source.lstrip())
    return line.original.line + blanks.count("\n")
