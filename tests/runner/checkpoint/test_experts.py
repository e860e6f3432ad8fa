"""Quantised experts are served in each layout that tools store them in."""

import re

import pytest
import torch
from safetensors.torch import load_file
from transformers import AutoConfig, AutoModelForCausalLM, AutoModelForImageTextToText

from runner import LLMPipeline, ModelLoadError
from tests.checkpoints import FORMATS, edit_tensors, gap, own_logprobs, save_pair, save_source, served
from tests.runner.checkpoint.test_vision import EXPERTS, MROPE, QWEN_TOWER, TEXT
from tests.tiny import tiny_tokenizer

TRANSPOSED = ("gpt_oss", "llama4")  # which hold [experts, inputs, outputs]
GEMMA4 = {"enable_moe_block": True, "num_experts": 4, "top_k_experts": 2, "moe_intermediate_size": 128}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    """In each, one projection of the experts is square, so that its shape does not say which way it lies."""
    folders = {family: tmp_path_factory.mktemp(family) for family in (*TRANSPOSED, "gemma4", "qwen3_vl_moe")}
    save_source(folders["gemma4"], "gemma4", **GEMMA4)
    save_source(folders["llama4"], "llama4")
    save_source(folders["gpt_oss"], "gpt_oss")

    def add_biases(tensors):
        for name in [name for name in tensors if name.endswith("_proj_bias")]:
            tensors[name] += 0.3 * torch.randn_like(tensors[name])

    torch.manual_seed(0)
    edit_tensors(folders["gpt_oss"] / "model.safetensors", add_biases)
    text = (
        TEXT | MROPE | EXPERTS | {"hidden_size": 256, "moe_intermediate_size": 128, "initializer_range": 0.06}
    )
    config = AutoConfig.for_model("qwen3_vl_moe", text_config=text, vision_config=QWEN_TOWER)
    model = AutoModelForImageTextToText.from_config(config, dtype=torch.bfloat16)
    model.save_pretrained(folders["qwen3_vl_moe"], save_original_format=False)
    tiny_tokenizer().save_pretrained(folders["qwen3_vl_moe"])
    return folders


def fused(pattern, transposed=False):
    """A tensor's name is `pattern` with its projection's and what follows "weight" in a layer's own."""

    def lay_out(key, experts, quantise, biases):
        parts, dense = zip(*map(quantise, experts), strict=True)
        stored = {} if biases is None else {f"{key}_bias": biases}
        for name in parts[0]:
            stacked = torch.stack([part[name] for part in parts])
            suffix = name.removeprefix("weight")
            own = (
                f"{key}{suffix}" if name == "weight" and "_weight" in pattern else pattern.format(key, suffix)
            )
            stored[own] = stacked.mT if transposed and stacked.ndim == 3 else stacked
        return stored, torch.stack(dense)

    return lay_out


def apart(pattern, halves=None):
    """`halves` picks the gate's rows and the up projection's, if those are stored apart too."""

    def lay_out(key, experts, quantise, biases):
        layer, projection = key.split(".experts.")
        rows = {projection: slice(None)}
        if halves and projection == "gate_up_proj":
            rows = dict(zip(("gate_proj", "up_proj"), halves, strict=True))
        stored, dense = {}, torch.empty(experts.shape)
        for expert in range(len(experts)):
            for name, own in rows.items():
                parts, dense[expert, own] = quantise(experts[expert, own])
                parts |= {} if biases is None else {"bias": biases[expert, own]}
                module = pattern.format(layer=layer, expert=expert, projection=name)
                stored |= {f"{module}.{suffix}": part.clone() for suffix, part in parts.items()}
        return stored, dense

    return lay_out


IN_TURN, INTERLEAVED = (slice(128), slice(128, None)), (slice(0, None, 2), slice(1, None, 2))
LAYOUTS = {
    "fused and transposed": ("qwen3_vl_moe", "fp8 blocks", fused("{}{}", transposed=True)),
    "fused": ("qwen3_vl_moe", "fp8 blocks", fused("{}{}")),
    "fused, as layers": ("qwen3_vl_moe", "w4a16", fused("{}.weight{}")),
    "fused and packed": ("gemma4", "w4a16", fused("{}{}")),
    "under moe": ("gemma4", "awq", apart("{layer}.moe.experts.{expert}.{projection}", IN_TURN)),
    "apart with biases": ("gpt_oss", "w4a16", apart("{layer}.experts.{expert}.{projection}", INTERLEAVED)),
    "in lists with biases": ("gpt_oss", "gptq", apart("{layer}.experts.{projection}s.{expert}")),
    "modelopt nvfp4": ("gpt_oss", "modelopt nvfp4", fused("{}_weight{}", transposed=True)),
    "modelopt fp8": ("llama4", "modelopt fp8", fused("{}_weight{}", transposed=True)),
}


def save_layout(sources, folder, family, name, lay_out):
    quantise, settings = FORMATS[name]
    plain = load_file(sources[family] / "model.safetensors")
    stored = dict(plain)
    for key in [key for key in plain if re.search(r"experts\.\w+_proj$", key)]:
        experts = stored.pop(key).mT if family in TRANSPOSED else stored.pop(key)
        tensors, dense = lay_out(key, experts, quantise, stored.pop(f"{key}_bias", None))
        stored |= tensors
        plain[key] = dense.mT if family in TRANSPOSED else dense
    quantised, plain = save_pair(sources[family], folder, stored, plain, settings)
    kind = AutoModelForImageTextToText if "vl" in family else AutoModelForCausalLM
    return quantised, kind.from_pretrained(plain, dtype=torch.float32, attn_implementation="eager")


@pytest.mark.parametrize("layout", LAYOUTS)
def test_experts_are_read_as_they_were_written(sources, tmp_path, layout):
    quantised, model = save_layout(sources, tmp_path, *LAYOUTS[layout])
    assert gap(served(quantised, native_kernels="off")[0], own_logprobs(model)) < 2e-3


def test_experts_whose_rows_may_be_in_either_order_are_an_unsupported_layout(sources, tmp_path):
    quantised, _ = save_layout(sources, tmp_path, "gpt_oss", "w4a16", fused("{}.weight{}"))
    with pytest.raises(ModelLoadError, match="unsupported layout"):
        LLMPipeline(quantised)


def test_one_scale_may_serve_all_the_experts(sources, tmp_path):
    quantised, model = save_layout(sources, tmp_path, *LAYOUTS["modelopt fp8"])

    def share_scales(tensors):
        for name in [name for name in tensors if name.endswith("_weight_scale")]:
            experts = model.get_parameter(name.removesuffix("_weight_scale"))
            experts.data *= (tensors[name][0] / tensors[name])[:, None, None]
            tensors[name] = tensors[name][0]

    edit_tensors(quantised / "model.safetensors", share_scales)
    assert gap(served(quantised, native_kernels="off")[0], own_logprobs(model)) < 2e-3


@pytest.mark.parametrize("lost", ["3.gate_proj.bias", "3.down_proj.bias", ".up_proj.bias", ".up_proj.weight"])
def test_experts_that_lack_a_part_are_refused(sources, tmp_path, lost):
    quantised, _ = save_layout(sources, tmp_path, *LAYOUTS["apart with biases"])
    edit_tensors(quantised / "model.safetensors", lambda all: [all.pop(it) for it in list(all) if lost in it])
    with pytest.raises(ModelLoadError, match=r"do not match config\.json"):
        LLMPipeline(quantised)
