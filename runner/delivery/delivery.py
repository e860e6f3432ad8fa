"""A request's own thread. Whatever grows with the request's content is done here, not by the engine."""

import threading
from dataclasses import replace
from typing import Any

from runner.batching.channel import Channel
from runner.batching.client import EngineClient
from runner.batching.faults import report
from runner.batching.messages import (
    Ending,
    EngineRequest,
    Failed,
    Flush,
    FromEngine,
    PromptRead,
    PromptScored,
    Started,
    Token,
)
from runner.delivery.choice import ChoiceWriter
from runner.delivery.masks import MaskLimits, MaskSender
from runner.errors import GenerationError
from runner.replies import Chunk, Usage
from runner.request import Recipe, Request
from runner.sampling.logprobs import PromptScores
from runner.sampling.state import Draw
from runner.text.reply.decoder import Decoder
from runner.text.reply.parser import ReplyParser
from runner.text.reply.streamer import ChunkStreamer


class Delivery:
    """Receives the engine's messages on its channel, and puts chunks in its streamer."""

    def __init__(
        self,
        request: Request,
        recipe: Recipe,
        spec: EngineRequest,
        *,
        engine: EngineClient,
        tokenizer: Any,
        mask_limits: MaskLimits,
        max_unread: int | None = None,
    ) -> None:
        self.request = request
        self.spec = spec
        self.channel = Channel(self._run)
        self.streamer = _streamer(tokenizer, request, recipe)
        self.choices = [
            ChoiceWriter(number, replace(recipe, index=recipe.index + number), self.streamer)
            for number in range(recipe.params.n)
        ]
        self.usage = Usage(prompt_tokens=len(spec.prompt))  # of the chunks that have been sent
        self.queue_seconds: float | None = None

        self._engine = engine
        self._max_unread = max_unread
        self._scores = PromptScores(spec.prompt, spec.prompt_logprobs)
        self._masks: MaskSender | None = None
        if spec.generation is not None and spec.generation.rules.grammar is not None:
            self._masks = MaskSender(spec.generation, engine, self.channel, mask_limits)
        self._unsent: list[Chunk] = []
        self._is_due = False
        self._completion_tokens = 0
        self._open_choices = len(self.choices)
        self._lock = threading.RLock()  # The garbage collector may close a stream at any point.

    def replay(self) -> bool:
        """Bring a resumed reply's text to where it stopped, sending nothing. False if it had ended."""
        generation, choice = self.spec.generation, self.choices[0]
        if generation is None:
            return False
        for length, draw in enumerate(generation.earlier, start=1):
            choice.write(draw, generation.ending(draw.token, length), self.usage)
            if choice.finished:
                return False
        return True

    def start(self) -> None:
        """Before a read. The engine starts the thread too, when it first has something to say."""
        if not self.channel.start_thread():
            self.close(GenerationError("the worker could not start a thread for this request"))

    def fail(self, error: GenerationError) -> None:
        """Cancel the request, from any thread. The tokens drawn so far still reach the reader first."""
        self._engine.cancel(self.spec.id)
        self.channel.fail(error)

    def close(self, error: GenerationError | None = None) -> None:
        """Cancel the request and end its stream, from any thread. From here on the usage does not change."""
        with self._lock:
            if self.channel.closed:
                return
            self.channel.close()
            self._engine.cancel(self.spec.id)
            self.streamer.end(error)

    def _run(self) -> None:
        try:
            while not self.channel.closed:
                if self._masks is not None:
                    self._masks.send_wanted()
                for message in self.channel.receive():
                    self._handle(message)
                if self._is_due:
                    self._send()
        except Exception as error:
            failure = error if isinstance(error, GenerationError) else report(error, "decoding a token")
            self._send()
            self.close(failure)

    def _handle(self, message: FromEngine) -> None:
        match message:
            case Token():
                self._write(self.choices[message.choice], message.draw, message.ending)
            case Flush():
                self._is_due = True
            case Started():
                self._note_start(message)
            case PromptScored():
                self._scores.add(message.table)
            case PromptRead():
                for choice in self.choices:
                    self._write(choice, None, "length")
            case Failed():
                if message.choice is None or not self.choices[message.choice].finished:
                    raise message.error

    def _note_start(self, message: Started) -> None:
        with self._lock:
            if not self.channel.closed:
                self.queue_seconds = message.queue_seconds
                self.usage = replace(self.usage, cached_tokens=message.cached_tokens)

    def _write(self, choice: ChoiceWriter, draw: Draw | None, ending: Ending | None) -> None:
        if choice.finished:
            return  # It was drawn after a stop string, before the engine had heard of that.
        if draw is not None:
            self._completion_tokens += 1
        usage = Usage(
            prompt_tokens=self.usage.prompt_tokens,
            completion_tokens=self._completion_tokens,
            cached_tokens=self.usage.cached_tokens,
        )
        prompt_logprobs = () if choice.draws else self._scores.entries
        chunk = choice.write(draw, ending, usage, prompt_logprobs)
        self._unsent.append(chunk)
        if chunk.finish_reason is not None:
            self._finish(choice, chunk, by_engine=ending is not None)
        elif self._masks is not None:
            self._masks.advance(choice.number, chunk.token_ids[0])

    def _finish(self, choice: ChoiceWriter, last: Chunk, *, by_engine: bool) -> None:
        self._open_choices -= 1
        self._is_due = True
        self._engine.count_reply(len(choice.draws), cut_short=last.finish_reason == "length")
        if not by_engine:
            self._engine.stop(self.spec.id, choice.number)
        if self._masks is not None:
            self._masks.end(choice.number)

    def _send(self) -> None:
        chunks, self._unsent = self._unsent, []
        self._is_due = False
        with self._lock:
            if self.channel.closed or not chunks:
                return
            usage = chunks[-1].usage
            self._engine.count_tokens(usage.completion_tokens - self.usage.completion_tokens)
            self.usage = usage
            if not self._open_choices:
                self._engine.cancel(self.spec.id)  # first, so that the reader's next request finds the room
            unread = self.streamer.unread + len(chunks)
            self.streamer.send(chunks)
            if not self._open_choices:
                self.close()
            elif self._max_unread is not None and unread > max(1, self._max_unread):
                self.close(GenerationError(f"the reader fell more than {self._max_unread} chunks behind"))


def _streamer(tokenizer: Any, request: Request, recipe: Recipe) -> ChunkStreamer:
    params, reply_format = recipe.params, recipe.reply_format
    context = request.prompt_token_ids[: recipe.start] if recipe.continues else ()
    markup = reply_format.markup
    choices = []
    for _ in range(params.n):
        decoder = Decoder(tokenizer, context=context, markup=markup)
        parser = ReplyParser(reply_format, params.stop, include_stop=params.include_stop_str_in_output)
        choices.append((decoder, parser))
    return ChunkStreamer(tokenizer, choices)
