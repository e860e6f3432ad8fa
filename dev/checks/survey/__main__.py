"""Shrink each causal architecture in transformers, serve it, and compare its replies with `generate()`.

    python -m dev.checks.survey                  # all of them
    python -m dev.checks.survey gpt_oss lfm2     # by `model_type`

Fails if any reply is wrong. An architecture that transformers cannot run once shrunk is skipped.
"""

import argparse
import gc
import logging
import random
import sys
import tempfile
import warnings
from collections import Counter
from pathlib import Path
from typing import NamedTuple

import torch
from transformers import AutoModelForCausalLM, GenerationConfig
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.utils import logging as transformers_logging

from dev.checks.survey.shrink import VOCABULARY, WINDOW, write_tiny
from dev.results import print_table, say
from runner import LLMPipeline, ModelLoadError, SamplingParams

_NEW_TOKENS = 12
_TIE = 1e-3  # logits this close, as a share of their spread, are decided by rounding
_LONG = random.Random(0).choices(range(3, VOCABULARY), k=4 * WINDOW)
# The last shares a prefix with the first. All run together, in chunks.
_PROMPTS = [_LONG, _LONG[-3:], _LONG[: WINDOW - 5][::-1], [*_LONG[: 3 * WINDOW], 3, 4]]


class Result(NamedTuple):
    path: str  # paged, fallback, refused or skipped
    matches: str = ""
    detail: str = ""


class _Reasons(logging.Handler):
    """Keeps what the loader says when it steps down."""

    def __init__(self) -> None:
        super().__init__()
        self.lines: list[str] = []

    def emit(self, record: logging.LogRecord) -> None:
        if record.levelno >= logging.WARNING or record.getMessage().startswith("Falling back"):
            self.lines.append(record.getMessage())


def survey(model_type: str, folder: Path) -> Result:
    try:
        write_tiny(model_type, folder)
        expected = _own_scores(folder)
    except Exception as error:
        return Result("skipped", detail=f"{type(error).__name__}: {' '.join(str(error).split())[:120]}")
    reasons = _Reasons()
    logging.getLogger("runner").handlers = [reasons]
    try:
        llm = LLMPipeline(folder, dtype="float32", block_size=8, max_num_batched_tokens=40, max_model_len=256)
    except ModelLoadError as error:
        return Result("refused", detail=str(error))
    with llm:
        if "generate" not in llm.info.tasks:
            return Result("refused", detail="it is served as an encoder")
        params = SamplingParams(max_tokens=_NEW_TOKENS, temperature=0, ignore_eos=True)
        replies = llm.generate_batch(_PROMPTS, params)
        right = all(_agrees(reply.token_ids, scores) for reply, scores in zip(replies, expected, strict=True))
        detail = "; ".join(reasons.lines) or ", ".join(llm.info.kernels)
        return Result("paged" if llm.info.paged else "fallback", "yes" if right else "WRONG", detail)


def _own_scores(folder: Path) -> list[torch.Tensor]:
    """For each prompt, the logits from which greedy `generate()` chose."""
    # Eager, because the other implementations leave out soft caps.
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    model.generation_config = GenerationConfig(
        pad_token_id=0, max_new_tokens=_NEW_TOKENS, output_scores=True, return_dict_in_generate=True
    )
    outputs = (
        model.generate(ids, attention_mask=ids * 0 + 1) for ids in (torch.tensor([p]) for p in _PROMPTS)
    )
    scores = [torch.cat(output.scores) for output in outputs]
    if not all(each.isfinite().all() and each.shape == (_NEW_TOKENS, VOCABULARY) for each in scores):
        raise ValueError("its own logits are not finite, or are not for this vocabulary")
    return scores


def _agrees(tokens: tuple[int, ...], scores: torch.Tensor) -> bool:
    for token, row in zip(tokens, scores, strict=True):
        if token != row.argmax():
            return bool(row.max() - row[token] < _TIE * row.std())
    return True


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("types", nargs="*", default=list(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES), metavar="TYPE")
    types = parser.parse_args().types
    if unknown := set(types) - set(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES):
        parser.error(f"transformers has no causal model of type {', '.join(sorted(unknown))}")
    warnings.simplefilter("ignore")
    transformers_logging.set_verbosity(logging.CRITICAL)
    transformers_logging.disable_progress_bar()
    logging.getLogger("runner").setLevel(logging.INFO)
    gc.freeze()  # Each load collects garbage, which is slow with all that is imported.
    results = []
    for model_type in types:
        with tempfile.TemporaryDirectory() as folder:
            try:
                result = survey(model_type, Path(folder))
            except Exception as error:
                result = Result("crashed", "WRONG", f"{type(error).__name__}: {error}")
        results.append(result)
        say(f"{model_type:26}{result.path:10}{result.matches:7}{result.detail}")
    paths = Counter(result.path for result in results)
    wrong = Counter(result.path for result in results if result.matches == "WRONG")
    print_table(
        ("Path", "Architectures", "Wrong"), [(path, n, wrong[path]) for path, n in paths.most_common()]
    )
    return 1 if wrong else 0


if __name__ == "__main__":
    sys.exit(main())
