"""One choice of a request, as its reader sees it."""

from runner.batching.messages import Ending
from runner.replies import Chunk, FinishReason, TokenLogprob, Usage
from runner.request import Recipe
from runner.sampling.state import Draw
from runner.text.reply.streamer import ChunkStreamer


class ChoiceWriter:
    """Makes a chunk of each token. A stop string may end the choice before the engine does."""

    def __init__(self, number: int, recipe: Recipe, streamer: ChunkStreamer) -> None:
        self.number = number
        self.recipe = recipe
        self.draws: list[Draw] = []
        self.finished = False
        self._streamer = streamer

    def write(
        self,
        draw: Draw | None,
        ending: Ending | None,
        usage: Usage,
        prompt_logprobs: tuple[TokenLogprob, ...] = (),
    ) -> Chunk:
        """`draw` is None for the only chunk of a choice that may have no token."""
        token_ids: tuple[int, ...] = ()
        logprobs: tuple[TokenLogprob, ...] = ()
        shown = None
        if draw is not None:
            self.draws.append(draw)
            token_ids = (draw.token,)
            logprobs = () if draw.logprob is None else (draw.logprob,)
            shown = None if ending == "stop" else draw.token  # An end token adds no text.
        may_stop = len(self.draws) > self.recipe.params.min_tokens
        parsed = self._streamer.put(shown, self.number, may_stop=may_stop, last=ending is not None)

        reason: FinishReason | None = ending
        if ending == "stop" or parsed.stop_sequence is not None:
            reason = "tool_calls" if parsed.called_tools else "stop"
        self.finished = reason is not None
        return Chunk(
            index=self.number,
            text=parsed.text,
            reasoning=parsed.reasoning,
            tool_calls=parsed.tool_calls,
            token_ids=token_ids,
            logprobs=logprobs,
            prompt_logprobs=prompt_logprobs,
            finish_reason=reason,
            stop_sequence=parsed.stop_sequence,
            usage=usage,
        )
