"""Reads a GGUF file's header from a stream.

The `gguf` package's reader needs the whole file, and takes seconds over a large vocabulary.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

_NUMBERS = {0: "B", 1: "b", 2: "H", 3: "h", 4: "I", 5: "i", 6: "f", 7: "?", 10: "Q", 11: "q", 12: "d"}
_STRING, _ARRAY = 8, 9
_MOST_BYTES = 2**28  # of one value; a length beyond this is damage


@dataclass(frozen=True)
class TensorEntry:
    """Where a tensor is, and how it is stored."""

    shape: tuple[int, ...]  # in torch's order
    kind: int  # a GGMLQuantizationType
    offset: int  # from the start of the file


@dataclass(frozen=True)
class Header:
    metadata: dict[str, Any]
    entries: dict[str, TensorEntry]


def read_header(read: Callable[[int], bytes]) -> Header:
    """`read` is a file's, and is asked for nothing past the header. Raises ValueError."""
    stream = _Stream(read)
    if stream.take(4) != b"GGUF":
        raise ValueError("it does not start as a GGUF file does")
    version, tensors, values = stream.numbers("IQQ")
    if version not in (2, 3):
        raise ValueError(f"it is of GGUF version {version}, not 2 or 3 in little-endian order")
    metadata = {stream.string(): stream.value(*stream.numbers("I")) for _ in range(values)}
    table = {}
    for _ in range(tensors):
        name = stream.string()
        *sizes, kind, offset = stream.numbers(f"{stream.numbers('I')[0]}QIQ")
        table[name] = (tuple(reversed(sizes)), kind, offset)
    start = stream.position + -stream.position % (metadata.get("general.alignment") or 32)
    return Header(
        metadata, {name: TensorEntry(shape, kind, start + at) for name, (shape, kind, at) in table.items()}
    )


class _Stream:
    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read
        self.position = 0

    def take(self, count: int) -> bytes:
        if count > _MOST_BYTES or len(data := self._read(count)) < count:
            raise ValueError("its header is cut short")
        self.position += count
        return data

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def string(self) -> str:
        return self.take(int.from_bytes(self.take(8), "little")).decode(errors="replace")

    def value(self, kind: int) -> Any:
        if kind == _STRING:
            return self.string()
        if kind in _NUMBERS:
            return self.numbers(_NUMBERS[kind])[0]
        if kind != _ARRAY:
            raise ValueError(f"its header has a value of unknown type {kind}")
        kind, count = self.numbers("IQ")
        if kind in _NUMBERS and count <= _MOST_BYTES:
            return list(self.numbers(f"{count}{_NUMBERS[kind]}"))
        return [self.value(kind) for _ in range(count)]
