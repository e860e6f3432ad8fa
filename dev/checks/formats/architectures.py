"""Each GGUF architecture that is served, converted by llama.cpp's tools from a tiny original, against that.

transformers' GGUF reader cannot be the reference here, since it leaves out part of many configurations.
Its Q8_0 file is compared with that file dequantised again by llama.cpp. The tools are those
of `python -m dev.checks.formats`.
"""

import argparse
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer

from dev.checks.formats.checks import logprobs_from, mean_gap, run_tool, served_logprobs
from dev.results import Check, conclude, say
from dev.servers import REFERENCE_MODEL
from runner import LLMPipeline, ModelLoadError

_MOST_GAP = 0.002  # nats
_TOKENS = list(range(100, 4000, 40))
_COMMON = {
    "hidden_size": 128,
    "intermediate_size": 192,
    "num_hidden_layers": 2,
    "initializer_range": 0.08,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "max_position_embeddings": 1024,
    "bos_token_id": 1,
    "eos_token_id": 2,
    "pad_token_id": 2,
    "rms_norm_eps": 1e-3,
}
_YARN = {"rope_type": "yarn", "rope_theta": 5e4, "factor": 16.0, "original_max_position_embeddings": 64}
_LLAMA3 = {"rope_type": "llama3", "rope_theta": 5e5, "factor": 32.0, "original_max_position_embeddings": 256}
_LONG = {
    "rope_type": "longrope",
    "short_factor": [1.5] * 8,
    "long_factor": [4.0] * 8,
    "partial_rotary_factor": 0.5,
}
_EXPERTS = {"num_experts": 4, "num_experts_per_tok": 2, "moe_intermediate_size": 64}
_SHARED = {**_EXPERTS, "shared_expert_intermediate_size": 96}
_GEMMA = {"head_dim": 64, "query_pre_attn_scalar": 64, "sliding_window": 24}
_GEMMA4 = {"num_hidden_layers": 4, "layer_types": ["sliding_attention", "full_attention"] * 2, "head_dim": 32}
_GEMMA4 |= {"global_head_dim": 64, "sliding_window": 24, "final_logit_softcapping": 30.0}
_DELTA = {"num_hidden_layers": 4, "head_dim": 128, "linear_num_key_heads": 2, "linear_num_value_heads": 4}
_DELTA |= {"linear_key_head_dim": 32, "linear_value_head_dim": 32}
MODELS: dict[str, tuple[str, dict[str, Any]]] = {
    "llama 3": (
        "llama",
        {"head_dim": 64, "rope_parameters": _LLAMA3 | {"low_freq_factor": 1.0, "high_freq_factor": 4.0}},
    ),
    "mistral": ("mistral", {"head_dim": 64, "sliding_window": None}),
    "mixtral": ("mixtral", {"num_local_experts": 4}),
    "ministral3": (
        "ministral3",
        {"rope_parameters": _YARN | {"llama_4_scaling_beta": 0.1, "mscale": 1.0, "mscale_all_dim": 1.0}},
    ),
    "smollm3": ("smollm3", {"num_hidden_layers": 4}),
    "qwen2": ("qwen2", {"rope_parameters": _YARN}),
    "qwen3": ("qwen3", {"head_dim": 64}),
    "qwen2 experts": ("qwen2_moe", _SHARED),
    "qwen3 experts": ("qwen3_moe", _EXPERTS | {"head_dim": 64, "norm_topk_prob": True}),
    "qwen3.5": ("qwen3_5_text", _DELTA),
    "qwen3.5 experts": ("qwen3_5_moe_text", _DELTA | _SHARED),
    "phi3": ("phi3", {"original_max_position_embeddings": 256, "rope_parameters": _LONG}),
    "gemma2": ("gemma2", _GEMMA | {"attn_logit_softcapping": 5.0}),
    "gemma3": (
        "gemma3_text",
        _GEMMA | {"num_hidden_layers": 6, "rope_scaling": {"rope_type": "linear", "factor": 8.0}},
    ),
    "gemma4": (
        "gemma4_text",
        _GEMMA4
        | {
            "hidden_size_per_layer_input": 32,
            "vocab_size_per_layer_input": 49152,
            "num_kv_shared_layers": 2,
            "use_double_wide_mlp": True,
        },
    ),
    "gemma4 experts": (
        "gemma4_text",
        _GEMMA4
        | {
            "hidden_size_per_layer_input": 0,
            "attention_k_eq_v": True,
            "num_global_key_value_heads": 1,
            "enable_moe_block": True,
            "num_experts": 4,
            "top_k_experts": 2,
            "moe_intermediate_size": 64,
        },
    ),
    "gpt-oss": ("gpt_oss", {"num_local_experts": 4, "num_experts_per_tok": 2, "sliding_window": 24}),
    "lfm2": (
        "lfm2",
        {
            "layer_types": ["conv", "full_attention"],
            "norm_eps": 1e-3,
            "block_auto_adjust_ff_dim": False,
            "block_ff_dim": 192,
            "block_ffn_dim_multiplier": 1.0,
            "block_multiple_of": 32,
        },
    ),
}


@torch.no_grad()
def write_original(name: str, folder: Path) -> torch.Tensor:
    """Return its logits."""
    model_type, settings = MODELS[name]
    tokenizer = AutoTokenizer.from_pretrained(REFERENCE_MODEL)
    config = AutoConfig.for_model(model_type, vocab_size=len(tokenizer), **_COMMON | settings)
    torch.manual_seed(0)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16)
    for key, tensor in model.state_dict().items():
        if tensor.ndim == 1 or key.endswith("bias"):  # They start at zero or one, which would hide a fault.
            tensor += 0.1 * torch.randn_like(tensor)
    model.save_pretrained(folder)
    tokenizer.save_pretrained(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32, attn_implementation="eager")
    logits: torch.Tensor = model(torch.tensor([_TOKENS])).logits[0]
    return logits


def check(name: str, folder: Path, tools: Path) -> list[Check]:
    logits, log = write_original(name, folder / "source"), folder / "log"
    is_written = (folder / "model-F32.gguf").exists()
    if not is_written and not run_tool(tools, "writers.py", log, "gguf-tiny", folder / "source", folder):
        return [Check(name, f"not written; see {log}", "", False)]
    served = {}
    for kind in ("BF16", "Q8_0", "F32"):
        try:  # The native kernels would round a quantised layer's inputs.
            with LLMPipeline(folder / f"model-{kind}.gguf", native_kernels="off") as llm:
                served[kind] = served_logprobs(llm, _TOKENS)
        except ModelLoadError as error:
            return [Check(f"{name}, {kind}", str(error), "", False)]
    expected = {"BF16": logprobs_from(logits, _TOKENS), "Q8_0": served["F32"]}
    gaps = {kind: mean_gap(served[kind], logprobs) for kind, logprobs in expected.items()}
    return [
        Check(f"{name}, {kind}", f"{gap:.4f}", f"≤ {_MOST_GAP}", gap <= _MOST_GAP)
        for kind, gap in gaps.items()
    ]


def main() -> int:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("folder", type=Path)
    parser.add_argument("--tools", type=Path, required=True, help="the Python that has auto-round and gguf")
    parser.add_argument("--only", nargs="+", default=list(MODELS), choices=list(MODELS), metavar="NAME")
    args = parser.parse_args()
    checks = []
    for name in args.only:
        found = check(name, args.folder.resolve() / name.replace(" ", "-"), args.tools)
        checks += found
        say("; ".join(f"{it.name}: {it.measured}" for it in found))
    return conclude(checks)


if __name__ == "__main__":
    sys.exit(main())
