"""How many tokens and sequences one step may hold."""

from dataclasses import dataclass

from runner.options import LoadOptions

_STEP_TOKENS = {"cpu": 256, "cuda": 2048}


@dataclass(frozen=True)
class StepLimits:
    """The most that one step may hold."""

    tokens: int
    sequences: int


def step_limits(options: LoadOptions, on_gpu: bool) -> StepLimits:
    default = max(_STEP_TOKENS["cuda" if on_gpu else "cpu"], options.max_num_seqs)
    tokens = options.max_num_batched_tokens or default
    return StepLimits(tokens, min(options.max_num_seqs, tokens))
