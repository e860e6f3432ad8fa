"""Reads a GGUF file's header from a stream.

The `gguf` package's reader needs the whole file, and takes seconds over a large vocabulary.
"""

import struct
from collections.abc import Callable
from dataclasses import dataclass, replace
from typing import Any

# By GGUF's number for a type of value, its letter in `struct`.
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
    version, tensor_count, value_count = stream.numbers("IQQ")
    if version not in (2, 3):
        raise ValueError(f"it is of GGUF version {version}, not 2 or 3 in little-endian order")
    metadata = {}
    for _ in range(value_count):
        key = stream.string()
        (kind,) = stream.numbers("I")
        metadata[key] = stream.value(kind)
    entries = {}
    for _ in range(tensor_count):
        name = stream.string()
        (dimensions,) = stream.numbers("I")
        *sizes, kind, offset = stream.numbers(f"{dimensions}QIQ")
        entries[name] = TensorEntry(tuple(reversed(sizes)), kind, offset)

    # The stored offsets count from the start of the data, which follows the header and is aligned.
    alignment = metadata.get("general.alignment") or 32
    data_start = stream.position + -stream.position % alignment
    return Header(
        metadata, {name: replace(it, offset=data_start + it.offset) for name, it in entries.items()}
    )


class _Stream:
    def __init__(self, read: Callable[[int], bytes]) -> None:
        self._read = read
        self.position = 0

    def take(self, count: int) -> bytes:
        data = self._read(count) if count <= _MOST_BYTES else b""
        if len(data) < count:
            raise ValueError("its header is cut short")
        self.position += count
        return data

    def numbers(self, layout: str) -> tuple[Any, ...]:
        return struct.unpack(f"<{layout}", self.take(struct.calcsize(f"<{layout}")))

    def string(self) -> str:
        length = int.from_bytes(self.take(8), "little")
        return self.take(length).decode(errors="replace")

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
