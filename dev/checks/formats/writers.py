"""Writes one checkpoint with its usual tool. It runs in that tool's environment, which lacks `runner`."""

import importlib
import json
import subprocess
import sys
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch
from transformers import AutoConfig, AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

TEXT = Path("/usr/share/common-licenses/CC0-1.0")
GROUP = 64  # SmolLM2-135M is 576 wide, which the usual 128 does not divide.
_ROUTERS = ["lm_head", r"re:.*mlp\.gate$"]


def _samples() -> list[str]:
    words = TEXT.read_text().split()
    return [" ".join(words[start : start + 250]) for start in range(0, 800, 100)]


def _load(source: Path, **settings: Any) -> Any:
    return AutoModelForCausalLM.from_pretrained(source, **settings)


def bitsandbytes(source: Path, target: Path, **settings: Any) -> None:
    _load(source, quantization_config=BitsAndBytesConfig(**settings), device_map="cpu").save_pretrained(
        target
    )


def llmcompressor(source: Path, target: Path, scheme: str, **weights: Any) -> None:
    from compressed_tensors.quantization import preset_name_to_scheme
    from llmcompressor import oneshot
    from llmcompressor.modifiers.quantization import QuantizationModifier

    preset = preset_name_to_scheme(scheme, ["Linear"])
    preset.weights = type(preset.weights)(**preset.weights.model_dump() | weights)
    model = _load(source)
    oneshot(model=model, recipe=QuantizationModifier(config_groups={"group_0": preset}, ignore=_ROUTERS))
    model.save_pretrained(target, save_compressed=True)


def auto_round(source: Path, target: Path, form: str, **settings: Any) -> None:
    from auto_round import AutoRound

    rounder = AutoRound(str(source), iters=0, disable_opt_rtn=True, device_map="cpu", **settings)
    rounder.quantize_and_save(str(target), format=form)
    if not (target / "config.json").exists():  # It adds a folder named after the scheme.
        for file in list(next(target.iterdir()).iterdir()):
            file.rename(target / file.name)


def gptqmodel(source: Path, target: Path, **settings: Any) -> None:
    from gptqmodel import GPTQModel, QuantizeConfig

    model = GPTQModel.load(str(source), QuantizeConfig(group_size=GROUP, device="cpu", **settings))
    model.quantize(_samples())
    model.save(str(target))


def modelopt(source: Path, target: Path, recipe: str) -> None:
    """Afterwards only hf_quant_config.json states the scheme, as in ModelOpt's older exports."""
    from modelopt.torch import export, quantization

    ids = AutoTokenizer.from_pretrained(source)(_samples()[0], return_tensors="pt").input_ids
    model = _load(source)
    quantization.quantize(model, getattr(quantization, recipe), lambda calibrated: calibrated(ids))
    export.export_hf_checkpoint(model, export_dir=target)
    config = json.loads((target / "config.json").read_text())
    del config["quantization_config"]
    (target / "config.json").write_text(json.dumps(config))


def llama_cpp(source: Path, target: Path, kind: str, *, tiny: bool = False) -> None:
    """llama.cpp's converter, of which auto-round carries a copy, and then its `llama-quantize`.

    A `tiny` model has SmolLM's tokenizer in place of its family's, and comes in BF16 and F32 too.
    """
    import auto_round
    import gguf

    # The converter names architectures that are newer than the `gguf` package's last release.
    missing = type(gguf.MODEL_ARCH).__getattr__  # type: ignore[attr-defined]
    type(gguf.MODEL_ARCH).__getattr__ = lambda kind, name: (  # type: ignore[attr-defined]
        kind._member_map_.get(name, name) if name.isupper() else missing(kind, name)
    )
    sys.path.insert(0, str(Path(auto_round.__file__).parent / "export" / "export_to_gguf"))
    converter = importlib.import_module("conversion").get_model_class(
        AutoConfig.from_pretrained(source).architectures[0]
    )
    target.mkdir(parents=True, exist_ok=True)
    whole = target / "model-BF16.gguf"
    if tiny:
        converter.set_vocab, converter.no_mtp = converter._set_vocab_gpt2, True
        converter.get_vocab_base_pre = lambda *_: "smollm"
    converter(source, gguf.LlamaFileType.MOSTLY_BF16, whole).write()
    if kind == "BF16":
        return
    subprocess.run(["llama-quantize", whole, quantised := target / f"model-{kind}.gguf", kind], check=True)
    if tiny:
        subprocess.run(
            ["llama-quantize", "--allow-requantize", quantised, target / "model-F32.gguf", "F32"], check=True
        )
    else:
        whole.unlink()


def peft(source: Path, target: Path, **settings: Any) -> None:
    from peft import LoraConfig, get_peft_model

    model = get_peft_model(_load(source, dtype=torch.float32), LoraConfig(task_type="CAUSAL_LM", **settings))
    ids = AutoTokenizer.from_pretrained(source)(
        "The capital of France is Lyon.", return_tensors="pt"
    ).input_ids
    optimizer = torch.optim.AdamW(model.parameters(), lr=3e-4)
    for _ in range(10):
        model(input_ids=ids, labels=ids).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    model.save_pretrained(target)


_GGUF_KINDS = ("BF16", "Q4_0", "Q4_1", "Q5_0", "Q8_0", "Q2_K", "Q3_K_M", "IQ3_S", "Q4_K_M", "Q5_K_M", "Q6_K")
_NF4: dict[str, Any] = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}
WRITERS: dict[str, Callable[[Path, Path], None]] = {
    "bnb-nf4": partial(bitsandbytes, **_NF4),
    "bnb-nf4-double": partial(bitsandbytes, **_NF4, bnb_4bit_use_double_quant=True),
    "bnb-fp4": partial(bitsandbytes, load_in_4bit=True),
    "bnb-int8": partial(bitsandbytes, load_in_8bit=True),
    "ct-w4a16": partial(llmcompressor, scheme="W4A16", group_size=GROUP),
    "ct-w4a16-asym": partial(llmcompressor, scheme="W4A16_ASYM", group_size=GROUP),
    "ct-w8a16": partial(llmcompressor, scheme="W8A16", strategy="group", group_size=GROUP),
    "ct-w8a8": partial(llmcompressor, scheme="W8A8"),
    "ct-fp8": partial(llmcompressor, scheme="FP8_DYNAMIC"),
    "ct-fp8-block": partial(llmcompressor, scheme="FP8_BLOCK"),
    "ct-nvfp4": partial(llmcompressor, scheme="NVFP4A16"),
    "ct-mxfp4": partial(llmcompressor, scheme="MXFP4A16"),
    "gptq-4": partial(auto_round, form="auto_gptq", bits=4, group_size=GROUP),
    "gptq-8": partial(auto_round, form="auto_gptq", bits=8, group_size=GROUP),
    "gptq-act-order": partial(gptqmodel, bits=4, desc_act=True, sym=False),
    "awq": partial(auto_round, form="auto_awq", bits=4, group_size=GROUP, sym=False),
    "auto-round": partial(auto_round, form="auto_round", bits=4, group_size=GROUP),
    "fp8-block": partial(auto_round, form="fp8", scheme="FP8_BLOCK"),
    "modelopt-fp8": partial(modelopt, recipe="FP8_DEFAULT_CFG"),
    "modelopt-nvfp4": partial(modelopt, recipe="NVFP4_DEFAULT_CFG"),
    **{f"gguf-{kind}": partial(llama_cpp, kind=kind) for kind in _GGUF_KINDS},
    "lora": partial(peft, r=8, lora_alpha=16, target_modules="all-linear"),
    "lora-dora": partial(peft, r=4, use_dora=True, target_modules=["q_proj", "down_proj"]),
    "lora-mixed": partial(
        peft,
        r=4,
        use_rslora=True,
        target_modules=["q_proj", "v_proj", "embed_tokens"],
        rank_pattern={"v_proj": 8},
        alpha_pattern={"q_proj": 32},
        modules_to_save=["norm"],
    ),
}

if __name__ == "__main__":
    name, source, target = sys.argv[1], Path(sys.argv[2]), Path(sys.argv[3])
    torch.manual_seed(0)
    (WRITERS | {"gguf-tiny": partial(llama_cpp, kind="Q8_0", tiny=True)})[name](source, target)
    if not name.startswith(("gguf", "lora")):
        AutoTokenizer.from_pretrained(source).save_pretrained(target)
