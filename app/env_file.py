"""The `.env` file."""

import io
from pathlib import Path

from dotenv.parser import parse_stream

from app.charsets import decode_text


def read_env_file(path: Path) -> dict[str, str]:
    """The file's variables, if it exists. A line that cannot be read is an error, not a lost setting."""
    if not path.is_file():
        return {}
    try:
        text = decode_text(path.read_bytes())
    except UnicodeError:
        raise ValueError(f"{path} is not UTF-8 text; save it as UTF-8") from None
    variables = {}
    for line in parse_stream(io.StringIO(text.rstrip("\x1a"), newline=None)):
        if line.error or (line.key and line.value is None):
            source = line.original.string
            number = line.original.line + source[: -len(source.lstrip())].count("\n")
            raise ValueError(f"{path}, line {number}: expected NAME=value")
        if line.key and line.value:
            variables[line.key] = line.value
    return variables
