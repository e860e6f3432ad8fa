"""Write a checkpoint with a known model's shape and file format, and random weights."""

import argparse
import json
import random
from collections.abc import Iterator
from itertools import groupby
from pathlib import Path
from typing import Any

import torch
import transformers
from safetensors.torch import save_file
from torch import Tensor

from app.bench.workload import words
from runner.checkpoint.synthetic import save_word_tokenizer

_DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
_GROUP = 128
_SPREAD = 0.02
# Wider embeddings keep tokens apart, and a wider output layer makes top-p keep few, as in a trained model.
_SPREADS = {"model.embed_tokens.weight": 0.1, "lm_head.weight": 0.06}
AWQ: dict[str, Any] = {
    "quant_method": "awq",
    "bits": 4,
    "group_size": _GROUP,
    "zero_point": True,
    "version": "gemm",
}


def decoder_config(
    model_type: str, layers: int, hidden: int, heads: int, kv_heads: int, **others: Any
) -> dict[str, Any]:
    return {
        "model_type": model_type,
        "num_hidden_layers": layers,
        "hidden_size": hidden,
        "num_attention_heads": heads,
        "num_key_value_heads": kv_heads,
        "max_position_embeddings": 32_768,
        "eos_token_id": None,
        **others,
    }


_LLAMA = decoder_config("llama", 32, 4096, 32, 8, intermediate_size=14_336, vocab_size=128_256)
_EXPERTS = {
    "num_experts": 128,
    "num_experts_per_tok": 8,
    "moe_intermediate_size": 768,
    "norm_topk_prob": True,
}
_MIXTURE = decoder_config("qwen3_moe", 48, 2048, 32, 4, head_dim=128, vocab_size=151_936, **_EXPERTS)
_HYBRID = decoder_config(
    "qwen3_5_text", 32, 2560, 16, 4, head_dim=256, intermediate_size=9216, vocab_size=248_320
)
_SMALL = {"head_dim": 64, "vocab_size": 49_152, "tie_word_embeddings": True}
_GEMMA = decoder_config("gemma3_text", 6, 64, 2, 2, intermediate_size=64, sliding_window=1024, **_SMALL)
SHAPES: dict[str, dict[str, Any]] = {
    "llama-8b": _LLAMA,
    "llama-8b-awq": _LLAMA | {"quantization_config": AWQ},
    "qwen3-30b-a3b-awq": _MIXTURE | {"quantization_config": AWQ | {"modules_to_not_convert": ["mlp.gate"]}},
    "qwen3.5-4b": _HYBRID
    | {"linear_num_key_heads": 16, "linear_num_value_heads": 32, "tie_word_embeddings": True},
    # These two read no more weights for a token than SmolLM2-135M does.
    "small-hybrid": decoder_config("qwen3_5_text", 24, 512, 8, 2, intermediate_size=1792, **_SMALL)
    | {"linear_num_key_heads": 4, "linear_num_value_heads": 8},
    "small-mixture": decoder_config("qwen3_moe", 16, 512, 8, 2, **_SMALL)
    | {"num_experts": 32, "num_experts_per_tok": 4, "moe_intermediate_size": 384},
    "windows": _GEMMA | {"layer_types": ["sliding_attention"] * 5 + ["full_attention"]},
    "no-windows": _GEMMA | {"layer_types": ["full_attention"] * 6},
}
_TINY = {
    "hidden_size": _GROUP,
    "num_attention_heads": 4,
    "num_key_value_heads": 2,
    "head_dim": 32,
    "vocab_size": 512,
    "intermediate_size": 256,
    "moe_intermediate_size": _GROUP,
    "num_experts": 8,
    "num_experts_per_tok": 2,
    "linear_num_key_heads": 1,
    "linear_num_value_heads": 2,
}


def shrunk(shape: dict[str, Any]) -> dict[str, Any]:
    layers = 4 if "linear_num_key_heads" in shape else 2  # Every fourth of a hybrid's layers attends.
    return shape | {name: _TINY[name] for name in shape if name in _TINY} | {"num_hidden_layers": layers}


def write_model(shape: dict[str, Any], folder: Path) -> None:
    """A file for each layer, so that no more than one is in memory."""
    is_awq = "quantization_config" in shape
    dtype = torch.float16 if is_awq else torch.bfloat16
    config = transformers.AutoConfig.for_model(**shape)
    with torch.device("meta"):
        model = transformers.AutoModelForCausalLM.from_config(config)
    config.update({"architectures": [type(model).__name__], "dtype": dtype})
    common = sorted(set(words(random.Random(0), 10_000).split()))  # those of the workloads' prompts
    save_word_tokenizer(folder, [*common, *(f"w{token}" for token in range(len(common), config.vocab_size))])

    torch.manual_seed(0)
    files: dict[str, str] = {}
    layers = groupby(stored_shapes(model), key=lambda entry: entry[0].split(".")[:3])
    for number, (_, entries) in enumerate(layers):
        tensors: dict[str, Tensor] = {}
        for name, sizes in entries:
            if is_awq and name.endswith("_proj.weight"):
                tensors |= _awq_tensors(name.removesuffix(".weight"), *sizes)
            else:
                tensors[name] = _plain_tensor(name, sizes).to(dtype).cpu()
        file = f"model-{number:05}.safetensors"
        save_file(tensors, folder / file, {"format": "pt"})
        files |= dict.fromkeys(tensors, file)
    (folder / "model.safetensors.index.json").write_text(json.dumps({"metadata": {}, "weight_map": files}))
    config.save_pretrained(folder)  # last, so that it marks a whole model


def stored_shapes(model: Any) -> Iterator[tuple[str, tuple[int, ...]]]:
    """As files have them: transformers stacks a layer's experts, and joins their gates and up projections."""
    for name, parameter in model.named_parameters():
        module, _, last = name.rpartition(".")
        if not module.endswith(".experts"):
            yield name, tuple(parameter.shape)
            continue
        projections = ["gate_proj", "up_proj"] if last == "gate_up_proj" else [last]
        experts, outputs, inputs = parameter.shape
        for expert in range(experts):
            for projection in projections:
                yield f"{module}.{expert}.{projection}.weight", (outputs // len(projections), inputs)


def _plain_tensor(name: str, sizes: tuple[int, ...]) -> Tensor:
    if "norm" in name:
        return torch.ones(sizes)
    return torch.randn(sizes, device=_DEVICE) * _SPREADS.get(name, _SPREAD)


def _awq_tensors(module: str, outputs: int, inputs: int) -> dict[str, Tensor]:
    """Codes from 1 to 15 around a zero point of 8. Being random, they need not be in AWQ's order."""
    low, high = torch.randint(1, 16, (2, inputs, outputs // 2), dtype=torch.uint8, device=_DEVICE)
    groups, code_spread = inputs // _GROUP, 4.3
    return {
        f"{module}.qweight": (low | high << 4).view(torch.int32).cpu(),
        f"{module}.qzeros": torch.full((groups, outputs // 2), 0x88, dtype=torch.uint8).view(torch.int32),
        f"{module}.scales": torch.full((groups, outputs), _SPREAD / code_spread, dtype=torch.float16),
    }


def main() -> None:
    shapes = SHAPES | {
        f"tiny-{name}": shrunk(shape) for name, shape in SHAPES.items() if "layer_types" not in shape
    }
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", choices=shapes)
    parser.add_argument("folder", type=Path)
    args = parser.parse_args()
    write_model(shapes[args.name], args.folder)


if __name__ == "__main__":
    main()
