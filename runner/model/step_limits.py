"""How many tokens and sequences one step may hold."""

from dataclasses import dataclass

from runner.options import LoadOptions

_STEP_TOKENS = {"cpu": 256, "cuda": 2048}
_ENCODER_STEP_TOKENS = {"cpu": 512, "cuda": 8192}  # No stream waits for its next token.


@dataclass(frozen=True)
class StepLimits:
    """The most that one step may hold."""

    tokens: int
    sequences: int


def step_limits(options: LoadOptions, on_gpu: bool, *, is_encoder: bool = False) -> StepLimits:
    usual = _ENCODER_STEP_TOKENS if is_encoder else _STEP_TOKENS
    default = max(usual["cuda" if on_gpu else "cpu"], options.max_num_seqs)
    tokens = options.max_num_batched_tokens or default
    return StepLimits(tokens, min(options.max_num_seqs, tokens))
