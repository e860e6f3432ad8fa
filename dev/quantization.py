"""Each quantisation's weights, speed and perplexity, against the unquantised model's.

The default text is the CC0 dedication, itself in the public domain, where Debian and Ubuntu keep it.
"""

import argparse
import math
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from statistics import fmean

from dev.results import print_table
from dev.servers import REFERENCE_MODEL
from dev.timing import fixed_length, fresh_prompt, in_turn, seconds, throughput
from runner import LLMPipeline

MODES = ("none", "int8", "nf4")


def perplexity(llm: LLMPipeline, text: str) -> float:
    tokens = llm.tokenize(text)[: llm.info.max_model_len]
    scored = llm.generate(tokens, fixed_length(0, prompt_logprobs=0)).prompt_logprobs
    return math.exp(-fmean(entry.logprob for entry in scored if entry.logprob is not None))


def one_stream(llm: LLMPipeline) -> float:
    stream = llm.stream(fresh_prompt(64), fixed_length(129))
    next(stream)
    return 128 / seconds(lambda: list(stream))


def many_streams(llm: LLMPipeline) -> float:
    return throughput(llm, [fresh_prompt(16) for _ in range(16)], fixed_length(32))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--model", default=REFERENCE_MODEL)
    parser.add_argument("--text", type=Path, default=Path("/usr/share/common-licenses/CC0-1.0"))
    parser.add_argument("--rounds", type=int, default=5)
    args = parser.parse_args()
    text = " ".join(args.text.read_text(encoding="utf-8-sig").split())
    with ExitStack() as stack:
        llms = [
            stack.enter_context(LLMPipeline(args.model, quantization=m, speculation="off")) for m in MODES
        ]
        columns = [
            [llm.info.weight_bytes / 1e6 for llm in llms],
            in_turn(args.rounds, *(partial(one_stream, llm) for llm in llms)),
            in_turn(args.rounds, *(partial(many_streams, llm) for llm in llms)),
            [perplexity(llm, text) for llm in llms],
        ]
    print_table(
        ("Mode", "Weights, MB", "1 stream, tokens/s", "16 streams, tokens/s", "Perplexity"),
        [
            [f"`{mode}`", *(f"{column[row]:.4g} ({column[row] / column[0]:.3f}×)" for column in columns)]
            for row, mode in enumerate(MODES)
        ],
    )


if __name__ == "__main__":
    main()
