"""Chunks as OpenAI's chat and text completions."""

import time
import uuid
from abc import ABC, abstractmethod
from collections.abc import Sequence

from app.http import sse
from app.http.errors import ApiError
from app.routes.fields import Json
from app.routes.openai.logprobs import CompletionLogprobs, chat_logprobs, ranked_logprobs
from app.routes.openai.schemas import CompletionRequest, OpenAIFields, StreamOptions
from app.serving.generation import Generation
from app.serving.responses import token_counts
from runner import Choice, Chunk, Reply, TokenLogprob, ToolCall, Usage


class _OpenAIFormat(ABC):
    """The envelope that both routes put around their choices."""

    id_prefix: str
    whole_kind: str
    chunk_kind: str

    def __init__(self, asked: OpenAIFields, model: str, generation: Generation) -> None:
        self._llm = generation.llm
        self._prompt_token_ids = generation.prompt_token_ids
        self._returns_token_ids = bool(asked.return_token_ids)
        self._prompt_alternatives = asked.prompt_logprobs
        self._options = asked.stream_options or StreamOptions()
        self._started: set[int] = set()  # the choices that have had an event
        identity = f"{self.id_prefix}-{uuid.uuid4().hex}"
        self._head = {"id": identity, "object": self.chunk_kind, "created": int(time.time()), "model": model}

    def whole(self, chunks: Sequence[Chunk]) -> Json:
        reply = Reply.from_chunks(chunks)
        prompts = {chunk.index: chunk.prompt_logprobs for chunk in chunks if chunk.prompt_logprobs}
        choices = [self._whole_choice(choice, prompts.get(choice.index, ())) for choice in reply.choices]
        return self._head | {"object": self.whole_kind, "choices": choices, "usage": _usage(reply.usage)}

    def opening(self, usage: Usage) -> bytes:
        """None: benchmarks take the first event with a choice for the first token."""
        return b""

    def ping(self) -> bytes:
        return sse.PING

    def events(self, chunk: Chunk) -> bytes:
        has_news = chunk.text or chunk.finish_reason or chunk.reasoning or chunk.tool_calls
        if not (has_news or chunk.logprobs or chunk.prompt_logprobs or self._returns_token_ids):
            return b""
        is_first = chunk.index not in self._started
        self._started.add(chunk.index)
        return self._first_events(chunk) if is_first else sse.event(self._payload(chunk, is_first=False))

    def ending(self, usage: Usage) -> bytes:
        if not self._options.include_usage:
            return sse.DONE
        return sse.event(self._head | {"choices": [], "usage": _usage(usage)}) + sse.DONE

    def failure(self, error: ApiError, unfinished: Sequence[int], usage: Usage) -> bytes:
        """OpenAI's clients raise on `error`; others see the finish reason."""
        choices = [self._chunk_choice(Chunk(index=index), is_first=False) for index in unfinished]
        failed = [choice | {"finish_reason": "error"} for choice in choices]
        payload = self._head | {"choices": failed, "usage": _usage(usage)} | error.openai_body()
        return sse.event(payload) + sse.DONE

    def _first_events(self, chunk: Chunk) -> bytes:
        return sse.event(self._payload(chunk, is_first=True))

    def _payload(self, chunk: Chunk, *, is_first: bool) -> Json:
        payload = {**self._head, "choices": [self._chunk_choice(chunk, is_first=is_first)]}
        if self._options.continuous_usage_stats:
            payload["usage"] = _usage(chunk.usage)
        elif self._options.include_usage:
            payload["usage"] = None
        return payload

    def _choice(self, part: Choice | Chunk, **fields: object) -> Json:
        choice = {"index": part.index, **fields, "finish_reason": part.finish_reason}
        if self._returns_token_ids:
            choice["token_ids"] = part.token_ids
        return choice

    def _prompt_ids_field(self, prompt_index: int) -> Json:
        if not self._returns_token_ids:
            return {}
        return {"prompt_token_ids": self._prompt_token_ids[prompt_index]}

    def _prompt_logprobs_field(self, entries: Sequence[TokenLogprob]) -> Json:
        if self._prompt_alternatives is None:
            return {}
        return {"prompt_logprobs": ranked_logprobs(self._llm.token_bytes, entries, self._prompt_alternatives)}

    @abstractmethod
    def _whole_choice(self, choice: Choice, prompt_logprobs: Sequence[TokenLogprob]) -> Json: ...

    @abstractmethod
    def _chunk_choice(self, chunk: Chunk, *, is_first: bool) -> Json: ...


class ChatFormat(_OpenAIFormat):
    id_prefix = "chatcmpl"
    whole_kind = "chat.completion"
    chunk_kind = "chat.completion.chunk"

    def whole(self, chunks: Sequence[Chunk]) -> Json:
        reply = super().whole(chunks)
        return reply | self._prompt_ids_field(0) | self._prompt_logprobs_field(chunks[0].prompt_logprobs)

    def _first_events(self, chunk: Chunk) -> bytes:
        prompt_ids = self._prompt_ids_field(0)
        if not chunk.logprobs:
            return sse.event(self._payload(chunk, is_first=True) | prompt_ids)
        # OpenAI's client counts the log-probabilities of a choice's first event twice, so that has none.
        empty = self._payload(Chunk(index=chunk.index, usage=chunk.usage), is_first=True)
        return sse.event(empty | prompt_ids) + sse.event(self._payload(chunk, is_first=False))

    def _whole_choice(self, choice: Choice, prompt_logprobs: Sequence[TokenLogprob]) -> Json:
        message: Json = {"role": "assistant", "content": choice.text}
        if choice.reasoning:
            message["reasoning_content"] = choice.reasoning
        if choice.tool_calls:
            message["content"] = choice.text or None
            message["tool_calls"] = list(map(_tool_call, choice.tool_calls))
        return self._choice(choice, message=message, logprobs=self._logprobs(choice))

    def _chunk_choice(self, chunk: Chunk, *, is_first: bool) -> Json:
        delta: Json = {"role": "assistant", "content": ""} if is_first else {}
        if chunk.text:
            delta["content"] = chunk.text
        if chunk.reasoning:
            delta["reasoning_content"] = chunk.reasoning
        if chunk.tool_calls:
            delta["tool_calls"] = [{"index": call.index, **_tool_call(call)} for call in chunk.tool_calls]
        return self._choice(chunk, delta=delta, logprobs=self._logprobs(chunk))

    def _logprobs(self, part: Choice | Chunk) -> Json | None:
        return chat_logprobs(self._llm.token_bytes, part.logprobs) if part.logprobs else None


class TextFormat(_OpenAIFormat):
    id_prefix = "cmpl"
    whole_kind = chunk_kind = "text_completion"

    def __init__(self, asked: CompletionRequest, model: str, generation: Generation) -> None:
        super().__init__(asked, model, generation)
        self._asked = asked
        self._logprobs: dict[int, CompletionLogprobs] = {}  # by choice

    def _whole_choice(self, choice: Choice, prompt_logprobs: Sequence[TokenLogprob]) -> Json:
        return self._first_choice(choice, prompt_logprobs) | self._prompt_logprobs_field(prompt_logprobs)

    def _chunk_choice(self, chunk: Chunk, *, is_first: bool) -> Json:
        if is_first:
            return self._first_choice(chunk, chunk.prompt_logprobs)
        return self._text_choice(chunk, "", ())

    def _first_choice(self, part: Choice | Chunk, prompt_logprobs: Sequence[TokenLogprob]) -> Json:
        """A whole choice or its first chunk, which is where the prompt is echoed."""
        prompt_index = part.index // (self._asked.n or 1)
        if self._asked.echo:
            prompt = self._asked.prompt[prompt_index]
            echoed = prompt if isinstance(prompt, str) else self._llm.detokenize(prompt)
            choice = self._text_choice(part, echoed, prompt_logprobs)
        else:
            choice = self._text_choice(part, "", ())
        return choice | self._prompt_ids_field(prompt_index)

    def _text_choice(
        self, part: Choice | Chunk, echoed: str, echoed_logprobs: Sequence[TokenLogprob]
    ) -> Json:
        logprobs = None
        if self._asked.logprobs is not None:
            if part.index not in self._logprobs:
                self._logprobs[part.index] = CompletionLogprobs(self._llm.token_bytes, self._asked.logprobs)
            logprobs = self._logprobs[part.index].report(echoed, echoed_logprobs, part.logprobs)
        return self._choice(part, text=echoed + part.text, logprobs=logprobs)


def _tool_call(call: ToolCall) -> Json:
    if not call.id:  # a later piece of a streamed call
        return {"function": {"arguments": call.arguments}}
    return {"id": call.id, "type": "function", "function": {"name": call.name, "arguments": call.arguments}}


def _usage(usage: Usage) -> Json:
    return token_counts(usage) | {"prompt_tokens_details": {"cached_tokens": usage.cached_tokens}}
