"""A reply as a series of blocks, each a thought, some text or a call, as newer APIs want it."""

from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal

from pydantic_core import from_json

from app.http import sse
from app.routes.fields import Json
from runner import Chunk, ToolCall, Usage

Kind = Literal["reasoning", "text", "call"]
_NO_CALL = ToolCall(index=0)


@dataclass
class Block:
    index: int
    kind: Kind
    call: ToolCall  # with the id and the name, if it is one
    pieces: list[str] = field(default_factory=list)

    @property
    def text(self) -> str:
        return "".join(self.pieces)


def arguments_object(text: str) -> Json:
    """A call's arguments as far as they were written, for an API that cannot pass on what is not JSON."""
    try:
        arguments: Json = from_json(text, allow_partial=True, allow_inf_nan=False)
    except ValueError:
        return {}
    return arguments


class BlockFormat(ABC):
    """A wire format for one choice, whose named events open, extend and close one block at a time."""

    def __init__(self) -> None:
        self.blocks: list[Block] = []
        self.last = Chunk()
        self.reasoning_tokens = 0

    def whole(self, chunks: Sequence[Chunk]) -> Json:
        for chunk in chunks:
            self._note(chunk)
            for kind, piece, call in _pieces(chunk):
                self._add(kind, piece, call)
        return self._reply(self.last.usage)

    def events(self, chunk: Chunk) -> bytes:
        self._note(chunk)
        events = []
        for kind, piece, call in _pieces(chunk):
            block = self._add(kind, piece, call)
            if len(block.pieces) == 1:
                if block.index > 0:
                    events += self._closed(self.blocks[block.index - 1])
                events += self._opened(block)
            if piece:
                events += self._extended(block, piece)
        return self._encode(events)

    def ending(self, usage: Usage) -> bytes:
        events = self._closed(self.blocks[-1]) if self.blocks else []
        return self._encode(events + self._ended(usage))

    def _note(self, chunk: Chunk) -> None:
        self.last = chunk
        if chunk.reasoning:
            self.reasoning_tokens = chunk.usage.completion_tokens

    def _add(self, kind: Kind, piece: str, call: ToolCall) -> Block:
        """Put a piece in the last block, or in a new one if it begins a call or is of another kind."""
        if call.id or not self.blocks or self.blocks[-1].kind != kind:
            self.blocks.append(Block(len(self.blocks), kind, call))
        self.blocks[-1].pieces.append(piece)
        return self.blocks[-1]

    def _encode(self, events: list[Json]) -> bytes:
        return b"".join(b"event: %b\n%b" % (event["type"].encode(), sse.event(event)) for event in events)

    @abstractmethod
    def _reply(self, usage: Usage) -> Json: ...

    @abstractmethod
    def _opened(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _extended(self, block: Block, piece: str) -> list[Json]: ...

    @abstractmethod
    def _closed(self, block: Block) -> list[Json]: ...

    @abstractmethod
    def _ended(self, usage: Usage) -> list[Json]: ...


def _pieces(chunk: Chunk) -> Iterator[tuple[Kind, str, ToolCall]]:
    """What a chunk adds, in order: the rest of an open call, reasoning, text, and new calls."""
    for call in chunk.tool_calls:
        if call.arguments and not call.id:
            yield "call", call.arguments, call
    if chunk.reasoning:
        yield "reasoning", chunk.reasoning, _NO_CALL
    if chunk.text:
        yield "text", chunk.text, _NO_CALL
    for call in chunk.tool_calls:
        if call.id:
            yield "call", call.arguments, call
