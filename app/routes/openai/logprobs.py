"""Log-probabilities in the shapes of chat completions, of text completions and of vLLM."""

import codecs
from collections.abc import Callable, Sequence

from app.http.pacing import paced
from app.routes.fields import Json
from runner import TokenLogprob

TokenBytes = Callable[[int], bytes]


def chat_logprobs(token_bytes: TokenBytes, entries: Sequence[TokenLogprob]) -> Json:
    def token(token_id: int, logprob: float) -> Json:
        data = token_bytes(token_id)
        return {"token": _spelled(data), "logprob": logprob, "bytes": list(data)}

    def position(entry: TokenLogprob) -> Json:
        top = [token(token_id, logprob) for token_id, logprob in entry.top]
        return token(entry.token_id, entry.logprob or 0.0) | {"top_logprobs": top}

    return {"content": paced(position, entries)}


def ranked_logprobs(token_bytes: TokenBytes, entries: Sequence[TokenLogprob], alternatives: int) -> object:
    """vLLM's `prompt_logprobs`: for each position, the prompt's token and the likeliest ones, by id."""

    def token(token_id: int, logprob: float, rank: int | None) -> Json:
        return {"logprob": logprob, "rank": rank, "decoded_token": _spelled(token_bytes(token_id))}

    def position(entry: TokenLogprob) -> Json | None:
        if entry.logprob is None:
            return None
        tokens = {str(entry.token_id): token(entry.token_id, entry.logprob, None)}
        for rank, (token_id, logprob) in enumerate(entry.top[:alternatives], 1):
            tokens[str(token_id)] = token(token_id, logprob, rank)
        return tokens

    return paced(position, entries)


class CompletionLogprobs:
    """One text completion's, chunk by chunk. Offsets count characters, of which a token may hold a part."""

    def __init__(self, token_bytes: TokenBytes, alternatives: int) -> None:
        self._token_bytes = token_bytes
        self._alternatives = alternatives
        self._decoder = codecs.getincrementaldecoder("utf-8")("replace")
        self._length = 0  # of the choice's text so far

    def report(self, echoed: str, prompt: Sequence[TokenLogprob], reply: Sequence[TokenLogprob]) -> Json:
        """`prompt` holds the tokens of the text `echoed`, and `reply` those that follow it."""
        entries = [*prompt, *reply]
        pieces = list(paced(self._token_bytes, [entry.token_id for entry in entries]))
        offsets = self._prompt_offsets(echoed, pieces[: len(prompt)])
        offsets += map(self._advance, pieces[len(prompt) :])
        return {
            "tokens": paced(_spelled, pieces),
            "token_logprobs": [entry.logprob for entry in entries],
            "top_logprobs": paced(self._top, entries),
            "text_offset": offsets,
        }

    def _top(self, entry: TokenLogprob) -> dict[str, float] | None:
        """The likeliest tokens and, as in OpenAI's API, the one that was chosen."""
        if entry.logprob is None:
            return None
        top: dict[str, float] = {}
        for token_id, logprob in (*entry.top[: self._alternatives], (entry.token_id, entry.logprob)):
            top.setdefault(_spelled(self._token_bytes(token_id)), logprob)
        return top

    def _advance(self, piece: bytes) -> int:
        """The offset at which the next token begins."""
        start = self._length
        self._length += len(self._decoder.decode(piece))
        return start

    def _prompt_offsets(self, text: str, pieces: list[bytes]) -> list[int]:
        """Where a prompt's tokens begin in its `text`, which lacks the BOS or space that a tokenizer adds."""
        if not pieces:
            return []
        starts = list(map(self._advance, pieces))
        spelled = b"".join(pieces).decode(errors="replace")
        was_truncated = text.endswith(spelled)
        if was_truncated or spelled.endswith(text):
            shift = len(spelled) - len(text)
        else:
            shift = max(0, spelled.find(text[:32]))
        self._length = len(text)
        return [min(max(0, start - shift), len(text)) for start in starts]


def _spelled(token: bytes) -> str:
    try:
        return token.decode()
    except UnicodeDecodeError:
        return "bytes:" + "".join(f"\\x{byte:02x}" for byte in token)
