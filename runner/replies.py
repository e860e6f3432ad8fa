"""What a caller gets back: chunks while a request runs, and the reply that they add up to."""

from collections.abc import Iterable
from dataclasses import dataclass, replace
from typing import TYPE_CHECKING, Literal

if TYPE_CHECKING:
    import numpy as np

FinishReason = Literal["stop", "length", "tool_calls"]


@dataclass(frozen=True, kw_only=True, slots=True)
class Usage:
    """Token counts for a whole request. The prompt counts once, however many choices there are."""

    prompt_tokens: int = 0
    completion_tokens: int = 0
    cached_tokens: int = 0  # the part of the prompt that came from the prefix cache

    @property
    def total_tokens(self) -> int:
        return self.prompt_tokens + self.completion_tokens


@dataclass(frozen=True, kw_only=True, slots=True)
class TokenLogprob:
    """A token's log-probability under the model, before any sampling setting is applied."""

    token_id: int
    logprob: float | None  # None for a prompt's first token, which nothing predicts
    top: tuple[tuple[int, float], ...] = ()  # (token id, logprob), likeliest first


@dataclass(frozen=True, kw_only=True, slots=True)
class ToolCall:
    """A call. In a chunk it is a piece of one: `id` and `name` come once, `arguments` bit by bit."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""  # JSON text


@dataclass(frozen=True, kw_only=True, slots=True)
class Chunk:
    """What choice `index` has added since its last chunk. Its last chunk has a `finish_reason`."""

    index: int = 0
    text: str = ""
    reasoning: str = ""
    tool_calls: tuple[ToolCall, ...] = ()
    token_ids: tuple[int, ...] = ()
    logprobs: tuple[TokenLogprob, ...] = ()
    prompt_logprobs: tuple[TokenLogprob, ...] = ()  # on each choice's first chunk
    finish_reason: FinishReason | None = None
    stop_sequence: str | None = None  # the stop string that ended the choice, if one did
    usage: Usage = Usage()  # of the whole request so far


@dataclass(frozen=True, kw_only=True)
class Choice:
    """One complete answer."""

    index: int
    text: str
    reasoning: str
    tool_calls: tuple[ToolCall, ...]
    token_ids: tuple[int, ...]
    logprobs: tuple[TokenLogprob, ...]
    finish_reason: FinishReason | None
    stop_sequence: str | None = None


@dataclass(frozen=True, kw_only=True)
class Reply:
    """A request's whole result. `text` and the other properties are the first choice's."""

    choices: tuple[Choice, ...]
    usage: Usage
    prompt_logprobs: tuple[TokenLogprob, ...] = ()

    @classmethod
    def from_chunks(cls, chunks: Iterable[Chunk]) -> "Reply":
        """Join all the chunks of one stream."""
        by_index: dict[int, list[Chunk]] = {0: []}
        usage = Usage()
        prompt_logprobs: tuple[TokenLogprob, ...] = ()
        for chunk in chunks:
            by_index.setdefault(chunk.index, []).append(chunk)
            usage = chunk.usage
            prompt_logprobs = prompt_logprobs or chunk.prompt_logprobs
        choices = tuple(_join(index, by_index[index]) for index in sorted(by_index))
        return cls(choices=choices, usage=usage, prompt_logprobs=prompt_logprobs)

    @property
    def text(self) -> str:
        return self.choices[0].text

    @property
    def reasoning(self) -> str:
        return self.choices[0].reasoning

    @property
    def tool_calls(self) -> tuple[ToolCall, ...]:
        return self.choices[0].tool_calls

    @property
    def token_ids(self) -> tuple[int, ...]:
        return self.choices[0].token_ids

    @property
    def finish_reason(self) -> FinishReason | None:
        return self.choices[0].finish_reason


def _join_calls(chunks: list[Chunk]) -> tuple[ToolCall, ...]:
    by_index: dict[int, list[ToolCall]] = {}
    for chunk in chunks:
        for piece in chunk.tool_calls:
            by_index.setdefault(piece.index, []).append(piece)
    calls = []
    for pieces in by_index.values():
        arguments = "".join(piece.arguments for piece in pieces)
        calls.append(replace(pieces[0], arguments=arguments))
    return tuple(calls)


def _join(index: int, chunks: list[Chunk]) -> Choice:
    return Choice(
        index=index,
        text="".join(chunk.text for chunk in chunks),
        reasoning="".join(chunk.reasoning for chunk in chunks),
        tool_calls=_join_calls(chunks),
        token_ids=tuple(token for chunk in chunks for token in chunk.token_ids),
        logprobs=tuple(entry for chunk in chunks for entry in chunk.logprobs),
        finish_reason=chunks[-1].finish_reason if chunks else None,
        stop_sequence=chunks[-1].stop_sequence if chunks else None,
    )


@dataclass(frozen=True, eq=False)
class PoolingOutput:
    """The results of a request to embed or rerank, in the order of its inputs."""

    values: "np.ndarray"  # float32: [inputs, dimensions], or [documents, 1] for scores
    usage: Usage
    queue_seconds: float  # how long it waited for its first step

    def ranking(self) -> list["RankedDocument"]:
        """A reranker's scores, best first."""
        scores = self.values[:, 0].tolist()
        documents = [RankedDocument(index=index, score=score) for index, score in enumerate(scores)]
        return sorted(documents, key=lambda document: -document.score)


@dataclass(frozen=True, kw_only=True, slots=True)
class RankedDocument:
    index: int  # in the list of documents that was given
    score: float
