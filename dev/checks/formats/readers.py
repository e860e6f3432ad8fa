"""Saves the logits that plain transformers gives for a checkpoint, read with its format's own package.

It runs in an environment that has those packages and lacks `runner`.
"""

import json
import sys
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, CompressedTensorsConfig


def load(name: str, source: Path, checkpoint: Path) -> Any:
    """Where a package would round a layer's inputs too, it is asked for its weights in float32 instead."""
    settings: dict[str, Any] = {"dtype": torch.float32, "device_map": "cpu"}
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
