"""A request's streamer: tokens go in on the request's own thread, and chunks come out on the reader's."""

from collections.abc import Callable, Sequence
from queue import SimpleQueue
from typing import Any

from transformers import TextIteratorStreamer

from runner.errors import GenerationError
from runner.replies import Chunk
from runner.text.reply.decoder import Decoder
from runner.text.reply.parser import Parsed, ReplyParser


class ChunkStreamer(TextIteratorStreamer):  # type: ignore[misc]
    """Decodes each choice incrementally; the stock streamer decodes a whole line again for every token."""

    def __init__(self, tokenizer: Any, choices: Sequence[tuple[Decoder, ReplyParser]]) -> None:
        super().__init__(tokenizer)
        # The chunks, and after them an error or None.
        self.text_queue: SimpleQueue[Chunk | GenerationError | None] = SimpleQueue()
        self.wake_reader: Callable[[], None] | None = None  # set by one that cannot block on the queue
        self._choices = choices

    @property
    def unread(self) -> int:
        return self.text_queue.qsize()

    def put(self, value: int | None, index: int = 0, *, may_stop: bool = True, last: bool = False) -> Parsed:
        """Decode choice `index`'s next token, if it has one, and return what is safe to send."""
        decoder, parser = self._choices[index]
        text = "" if value is None else decoder.push(value)
        if last:
            text += decoder.flush()
        return parser.feed(text, may_stop=may_stop, last=last)

    def send(self, chunks: list[Chunk]) -> None:
        for chunk in chunks:
            self.text_queue.put(chunk)
        self._wake()

    def end(self, error: GenerationError | None = None) -> None:
        self.text_queue.put(error)
        self._wake()

    def __next__(self) -> Chunk:
        item = self.text_queue.get()
        if isinstance(item, Chunk):
            return item
        raise StopIteration if item is None else item

    def take_unread(self) -> list[Chunk]:
        """The chunks that can be had without waiting."""
        chunks = []
        for _ in range(self.unread):
            item = self.text_queue.get()
            if isinstance(item, Chunk):
                chunks.append(item)
            else:
                self.text_queue.put(item)  # The end is for `__next__` to report.
        return chunks

    def _wake(self) -> None:
        wake_reader = self.wake_reader
        if wake_reader is not None:
            wake_reader()
