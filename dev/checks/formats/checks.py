"""Runs a tool in its own environment, and compares log-probabilities."""

import os
import subprocess
from pathlib import Path

import torch

from runner import LLMPipeline, SamplingParams


def run_tool(python: Path, script: str, log: Path, *arguments: object) -> bool:
    command = [str(python), "-P", str(Path(__file__).with_name(script)), *map(str, arguments)]
    environment = os.environ | {"GPTQMODEL_CPU_WORKERS": "2", "HF_HUB_OFFLINE": "1"}
    with log.open("w") as file:
        return not subprocess.run(
            command, stdout=file, stderr=file, cwd=log.parent, env=environment
        ).returncode


def served_logprobs(llm: LLMPipeline, tokens: list[int]) -> torch.Tensor:
    """Of each token after the first."""
    scored = llm.generate(tokens, SamplingParams(max_tokens=0, prompt_logprobs=0)).prompt_logprobs
    return torch.tensor([entry.logprob for entry in scored[1:]])


def logprobs_from(logits: torch.Tensor, tokens: list[int]) -> torch.Tensor:
    return logits.log_softmax(dim=1)[range(len(tokens) - 1), tokens[1:]]


def mean_gap(one: torch.Tensor, other: torch.Tensor) -> float:
    return float((one - other).abs().mean())
