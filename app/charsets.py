"""Bytes to text, for files and bodies saved by any editor."""

import json


def decode_text(data: bytes, charset: str | None = None) -> str:
    """Decode by the byte order mark if there is one, else as `charset` or UTF-8. Raises `UnicodeError`."""
    detected = json.detect_encoding(data)  # tells UTF-8, -16 and -32 apart in any text that starts in ASCII
    return data.decode(charset if charset and detected == "utf-8" else detected)
