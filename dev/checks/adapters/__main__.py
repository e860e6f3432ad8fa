"""Compare four adapters and the base model, mixed in one crowd, with PEFT, which trains them first.

PYTHON is the interpreter of an environment with `peft`. It runs on the CPU or a card, as a worker would, and
on simulated cards.
"""

import argparse
import json
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack
from pathlib import Path
from typing import Any
from unittest.mock import patch

import numpy as np
import openai

from dev.card import Card, simulated
from dev.results import Check, conclude, say
from dev.servers import REFERENCE_MODEL, worker
from runner import LLMPipeline, SamplingParams

Case = dict[str, Any]

TOLERANCE = 1e-3
_SMALL: dict[str, Any] = {"max_model_len": 256, "max_num_seqs": 16, "kv_cache_bytes": 2**27}
# Simulated cards do their arithmetic on the CPU, so they get few graphs, and small steps.
_FEW_GRAPHS: dict[str, Any] = {"DECODE_TOKENS": (16,), "MIXED_TOKENS": (64,)}


def compared(name: str, cases: list[Case], replies: list[tuple[Any, list[Any]]], key: str) -> Check:
    """Each reply has its tokens or its text, as `key` says, and their log-probabilities."""
    pairs = list(zip(cases, replies, strict=True))
    errors = [
        float(np.abs(np.subtract(logprobs, case["logprobs"])).max())
        for case, (written, logprobs) in pairs
        if written == case[key]
    ]
    worst = max(errors, default=np.inf)
    measured = f"{len(errors)} of {len(cases)} replies are PEFT's, within {worst:.1e}"
    say(f"{name}: {measured}")
    return Check(
        name, measured, f"all, within {TOLERANCE:g}", len(errors) == len(cases) and worst <= TOLERANCE
    )


def check_library(name: str, cases: list[Case], modules: dict[str, Path], **options: Any) -> Check:
    with LLMPipeline(REFERENCE_MODEL, dtype="float32", lora_modules=modules, **_SMALL, **options) as llm:
        say(f"{name}: {', '.join(llm.info.kernels)}")
        replies = llm.generate_batch(
            [case["prompt"] for case in cases],
            [SamplingParams(temperature=0, max_tokens=len(case["tokens"]), logprobs=0) for case in cases],
            adapter=[case["adapter"] for case in cases],
        )
    choices = [reply.choices[0] for reply in replies]
    results = [(list(it.token_ids), [entry.logprob for entry in it.logprobs]) for it in choices]
    return compared(name, cases, results, "tokens")


def check_cards(count: int, cases: list[Case], modules: dict[str, Path]) -> Check:
    with ExitStack() as stack:
        stack.enter_context(patch.multiple("runner.model.graphs.buckets", **_FEW_GRAPHS))
        stack.enter_context(simulated(*(Card() for _ in range(count))))
        options = {"pipeline_parallel_size": count, "max_num_batched_tokens": 64}
        return check_library(f"simulated cards: {count}", cases, modules, **options)


def check_server(cases: list[Case], modules: dict[str, Path]) -> Check:
    """One of the adapters is loaded while the worker serves."""
    *first, (late_name, late_path) = modules.items()
    named = " ".join(f"{name}={path}" for name, path in first)
    with worker(REFERENCE_MODEL, DTYPE="float32", LORA_MODULES=named, ADMIN_TOKEN="admin") as server:
        client = openai.OpenAI(base_url=f"{server.url}/v1", api_key="admin")
        client.post(
            "/load_lora_adapter", body={"lora_name": late_name, "lora_path": str(late_path)}, cast_to=str
        )

        def ask(case: Case) -> tuple[Any, list[float]]:
            (choice,) = client.chat.completions.create(
                model=case["adapter"] or REFERENCE_MODEL,
                messages=[{"role": "user", "content": case["question"]}],
                max_tokens=len(case["tokens"]),
                temperature=0,
                logprobs=True,
            ).choices
            entries = (choice.logprobs and choice.logprobs.content) or []
            return choice.message.content, [entry.logprob for entry in entries]

        with ThreadPoolExecutor(len(cases)) as threads:
            return compared("OpenAI's client", cases, list(threads.map(ask, cases)), "text")


def run_checks(folder: Path, parts: list[str]) -> Iterator[Check]:
    cases = json.loads((folder / "cases.json").read_text())
    modules = {case["adapter"]: folder / case["adapter"] for case in cases if case["adapter"]}
    different = len({(case["question"], case["text"]) for case in cases})
    yield Check("PEFT's replies that differ", str(different), str(len(cases)), different == len(cases))
    if "library" in parts:
        yield check_library("the library", cases, modules)
        yield check_library("plain torch", cases, modules, native_kernels="off")
    if "server" in parts:
        yield check_server(cases, modules)
    if "cards" in parts:
        yield from (check_cards(count, cases, modules) for count in (1, 2))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("python", metavar="PYTHON")
    parser.add_argument("--folder", type=Path, help="keeps the adapters, for another run or for dev.bench")
    parts = ["library", "server", "cards"]
    parser.add_argument("--only", nargs="*", choices=parts, default=parts)
    args = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        folder = args.folder or Path(scratch)
        if not (folder / "cases.json").exists():
            command = [args.python, "-m", "dev.checks.adapters.reference", REFERENCE_MODEL, str(folder)]
            subprocess.run(command, check=True)
        sys.exit(conclude(list(run_checks(folder, args.only))))


if __name__ == "__main__":
    main()
