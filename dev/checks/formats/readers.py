"""Saves the logits that plain transformers gives for a checkpoint, read with its format's own package.

It runs in an environment that has those packages and lacks `runner`.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from safetensors.torch import load_file
from transformers import (
    MODEL_FOR_CAUSAL_LM_MAPPING,
    AutoConfig,
    AutoModelForCausalLM,
    CompressedTensorsConfig,
)


def dequantised_modelopt(source: Path, checkpoint: Path) -> Any:
    """transformers cannot read ModelOpt's files, so ModelOpt's own functions dequantise each matrix."""
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    stored = load_file(checkpoint / "model.safetensors")
    plain = {name: tensor for name, tensor in stored.items() if not name.endswith(("_scale", "_scale_2"))}
    for name, codes in plain.items():
        is_fused = codes.ndim == 3  # gpt-oss's experts: [experts, inputs, outputs]
        scales_name = f"{name}_weight_scale" if is_fused else f"{name}_scale"
        if codes.dtype == torch.float8_e4m3fn:
            plain[name] = from_quantized_weight(codes, stored[scales_name], "fp8", torch.float32)
        elif codes.dtype == torch.uint8:
            pairs, scales = (it.mT.contiguous() if is_fused else it for it in (codes, stored[scales_name]))
            matrix = NVFP4QTensor((*pairs.shape[:-1], 2 * pairs.shape[-1]), torch.float32, pairs)
            dense = matrix.dequantize(
                scale=scales, double_scale=stored[f"{scales_name}_2"], block_sizes={-1: 16}
            )
            plain[name] = dense.mT if is_fused else dense
    config = AutoConfig.from_pretrained(source)
    model_class = MODEL_FOR_CAUSAL_LM_MAPPING[type(config)]
    return model_class.from_pretrained(None, config=config, state_dict=plain, dtype=torch.float32)


def load(name: str, source: Path, checkpoint: Path) -> Any:
    """Where a package would round a layer's inputs too, it is asked for its weights in float32 instead."""
    settings: dict[str, Any] = {"dtype": torch.float32, "device_map": "cpu"}
    if name.startswith("modelopt"):
        return dequantised_modelopt(source, checkpoint)
    if name.startswith("lora"):
        from peft import PeftModel

        return PeftModel.from_pretrained(AutoModelForCausalLM.from_pretrained(source, **settings), checkpoint)
    if name.startswith(("gptq", "awq")) and "moe" in AutoConfig.from_pretrained(source).model_type:
        from gptqmodel import GPTQModel  # transformers would fill the experts with random numbers.

        return GPTQModel.load(
            str(checkpoint),
            device="cpu",
            dtype=torch.float16,
            backend="torch_awq" if name == "awq" else "torch",
        ).model
    if name.startswith("gguf"):
        settings["gguf_file"] = next(checkpoint.glob("*.gguf")).name
    elif name.startswith("ct"):
        settings["quantization_config"] = CompressedTensorsConfig(dequantize=True)
    elif name.startswith(("gptq", "awq", "auto-round")):
        settings["dtype"] = torch.float16
    model = AutoModelForCausalLM.from_pretrained(checkpoint, **settings)
    return model.dequantize(torch.float32).float() if name.startswith("bnb") else model


if __name__ == "__main__":
    name, source, checkpoint, tokens, output = sys.argv[1:]
    with torch.no_grad():
        logits = load(name, Path(source), Path(checkpoint))(torch.tensor([json.loads(tokens)])).logits[0]
    torch.save(logits.float(), output)
