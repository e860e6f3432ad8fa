"""Each format, written by its usual tool, against plain transformers with that format's own package.

The tools need two environments, because llmcompressor pins its own transformers:

    A/bin/pip install torch llmcompressor
    B/bin/pip install torch transformers accelerate peft bitsandbytes gguf compressed-tensors auto-round \\
        nvidia-modelopt sentencepiece setuptools wheel
    BUILD_CUDA_EXT=0 B/bin/pip install --no-build-isolation gptqmodel optimum

llama.cpp's `llama-quantize` must be on the PATH. Files that are already in the folder are used again.
"""

import argparse
import json
import sys
from pathlib import Path

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from dev.checks.formats.checks import logprobs_from, mean_gap, run_tool, served_logprobs
from dev.checks.formats.writers import TEXT, WRITERS
from dev.results import Check, conclude, say
from dev.servers import REFERENCE_MODEL
from runner import LLMPipeline, download_model

_TOKENS = 128
# Mean gaps in nats, with and without the kernels that round a layer's inputs. The packages round to 16 bits.
_MOST_GAP = {"off": 0.03, "auto": 0.1}
_IN_BLOCKS = ("ct-fp8-block", "fp8-block")  # Blocks of 128 do not divide SmolLM2-135M's layers.
_MODELOPT = ("modelopt-fp8", "modelopt-nvfp4")
_EXPERTS = (
    *("ct-w4a16", "fp8-block", "gptq-4", "gptq-act-order", "awq"),  # transformers cannot read ct-fp8-block's
    *("gguf-Q2_K", "gguf-Q3_K_M", "gguf-IQ3_S", "gguf-Q4_K_M", "gguf-Q5_K_M", "gguf-Q6_K"),
    *_MODELOPT,
)
# Small random models: a folder, a model's type, and the formats to try on it.
_RANDOM = (("wide", "qwen3", _IN_BLOCKS), ("experts", "qwen3_moe", _EXPERTS), ("fused", "gpt_oss", _MODELOPT))
_MOST_GROWTH = {"gguf-Q2_K": 1.55, "gguf-Q3_K_M": 1.2, "gguf-IQ3_S": 1.35}  # memory / disk; otherwise 1.15


def write_random(folder: Path, model_type: str, tokenizer_source: Path) -> None:
    """A small model, with 8 experts if its type has any."""
    tokenizer = AutoTokenizer.from_pretrained(tokenizer_source)
    sizes = {"hidden_size": 256, "intermediate_size": 256, "moe_intermediate_size": 768, "head_dim": 64}
    counts = {"num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    counts["num_local_experts" if model_type == "gpt_oss" else "num_experts"] = 8
    config = AutoConfig.for_model(
        model_type, vocab_size=len(tokenizer), num_experts_per_tok=2, norm_topk_prob=True, **sizes, **counts
    )
    config.initializer_range, config.tie_word_embeddings = 0.05, True
    torch.manual_seed(0)
    AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).save_pretrained(folder)
    tokenizer.save_pretrained(folder)


def check(name: str, source: Path, folder: Path, args: argparse.Namespace) -> list[Check]:
    label = f"{folder.name}: `{name}`"
    checkpoint, logits, log = folder / name, folder / f"{name}.pt", folder / f"{name}.log"
    writer = args.llmcompressor if name.startswith("ct") else args.tools
    text = " ".join(TEXT.read_text().split())
    tokens = AutoTokenizer.from_pretrained(source)(text).input_ids
    if not any(checkpoint.glob("*")) and not run_tool(writer, "writers.py", log, name, source, checkpoint):
        return [Check(label, f"not written; see {log}", "", False)]
    scored = json.dumps(tokens[:_TOKENS])
    if not logits.exists() and not run_tool(
        args.tools, "readers.py", log, name, source, checkpoint, scored, logits
    ):
        return [Check(label, f"its own package did not read it; see {log}", "", False)]

    return compare(label, checkpoint, text, tokens, logprobs_from(torch.load(logits), tokens[:_TOKENS]))


def compare(
    label: str, checkpoint: Path, text: str, tokens: list[int], expected: torch.Tensor
) -> list[Check]:
    checks = []
    for kernels, most in _MOST_GAP.items():
        with LLMPipeline(checkpoint, native_kernels=kernels) as llm:
            gap = mean_gap(served_logprobs(llm, tokens[:_TOKENS]), expected)
            size = llm.info.weight_bytes
            is_right = gap <= most and llm.tokenize(text) == tokens
        checks.append(Check(f"{label}, gap with kernels {kernels}", f"{gap:.4f}", f"≤ {most}", is_right))
    if not checkpoint.name.startswith("lora"):
        files = (*checkpoint.glob("*.safetensors"), *checkpoint.glob("*.gguf"))
        ratio = size / sum(file.stat().st_size for file in files)
        most = _MOST_GROWTH.get(checkpoint.name, 1.15)
        checks.append(Check(f"{label}, memory / disk", f"{ratio:.2f}", f"≤ {most}", ratio <= most))
    return checks


def main() -> int:
    parser = argparse.ArgumentParser(
        description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter
    )
    parser.add_argument("folder", type=Path, help="where the checkpoints go; about 5 GB")
    parser.add_argument("--llmcompressor", type=Path, required=True, help="A/bin/python")
    parser.add_argument("--tools", type=Path, required=True, help="B/bin/python")
    parser.add_argument("--only", nargs="+", default=list(WRITERS), choices=list(WRITERS), metavar="FORMAT")
    args = parser.parse_args()

    dense, root = download_model(REFERENCE_MODEL, progress=False), args.folder.resolve()
    (root / "dense").mkdir(parents=True, exist_ok=True)
    cases = [(name, dense, root / "dense") for name in args.only if name not in _IN_BLOCKS]
    for label, model_type, names in _RANDOM:
        source = root / label / "source"
        if not source.exists():
            write_random(source, model_type, dense)
        cases += [(name, source, root / label) for name in args.only if name in names]
    checks = []
    for case in cases:
        found = check(*case, args)
        checks += found
        say("; ".join(f"{it.name}: {it.measured}" for it in found))
    return conclude(checks)


if __name__ == "__main__":
    sys.exit(main())
