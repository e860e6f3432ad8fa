"""Quantises a tiny model into each format's files, beside a plain copy of the weights that they stand for.

Nothing here uses the readers' code. dev/checks/formats checks the same layouts against the formats' tools.
"""

import json
import re
import shutil
from functools import partial

import gguf
import numpy
import torch
from safetensors.torch import load_file, save_file
from transformers import AutoModelForCausalLM, AutoTokenizer, BitsAndBytesConfig

from runner import LLMPipeline, SamplingParams
from tests.tiny import save_tiny_model

WIDE = {"hidden_size": 256, "intermediate_size": 256, "initializer_range": 0.06}
TOKENS = list(range(3, 259, 7))
FP4 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])
_LINEAR = re.compile(r"(_proj|\.w[123])\.weight$")
_GROUP = 128
RANK, ALPHA = 4, 8


def save_source(folder, family, **settings):
    """A model in bfloat16, as most are published, and wide enough for whole groups and blocks."""
    save_tiny_model(folder, family, **WIDE | settings)
    AutoModelForCausalLM.from_pretrained(folder, dtype=torch.bfloat16).save_pretrained(folder)
    return folder


def edit_json(path, **changes):
    path.write_text(json.dumps(json.loads(path.read_text()) | changes))


def edit_tensors(path, change):
    tensors = {name: tensor.clone() for name, tensor in load_file(path).items()}
    change(tensors)
    path.unlink()
    save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, path)


@torch.no_grad()
def own_logprobs(model):
    """Of each of TOKENS after the first. `model` is transformers', or a folder for it to read."""
    if not isinstance(model, torch.nn.Module):
        model = AutoModelForCausalLM.from_pretrained(model, dtype=torch.float32, attn_implementation="eager")
    logprobs = model(torch.tensor([TOKENS])).logits[0].log_softmax(dim=1)
    return logprobs[range(len(TOKENS) - 1), TOKENS[1:]]


def served(model, **options):
    """The same log-probabilities from a pipeline, and its `ModelInfo`."""
    with LLMPipeline(model, **{"threads": 1, "max_num_seqs": 4, "max_model_len": 64, **options}) as llm:
        scored = llm.generate(TOKENS, SamplingParams(max_tokens=0, prompt_logprobs=0)).prompt_logprobs
        return torch.tensor([entry.logprob for entry in scored[1:]]), llm.info


def gap(one, other):
    return float((one - other).abs().mean())


def _in_groups(weight, size):
    """[..., groups, size], with zeros after a short last group."""
    return torch.nn.functional.pad(weight, (0, -weight.shape[-1] % size)).unflatten(-1, (-1, size))


def _rounded(weight, bits, group, symmetric):
    """Codes, scales and zero points, and the weights that they stand for. A `group` of -1 is a whole row."""
    inputs = weight.shape[1]
    groups = _in_groups(weight.float(), group if group > 0 else inputs)
    low, high = groups.aminmax(dim=-1, keepdim=True)
    if symmetric:
        high = groups.abs().amax(dim=-1, keepdim=True)
        low = -high
    scales = ((high - low) / (2**bits - 1)).half()
    zeros = (
        torch.full_like(low, 2 ** (bits - 1)) if symmetric else (-low / scales).round().clamp(1, 2**bits - 1)
    )
    codes = (groups / scales + zeros).round().clamp(0, 2**bits - 1)
    dense = ((codes - zeros) * scales).flatten(1)[:, :inputs]
    return codes.flatten(1)[:, :inputs].int(), scales[..., 0], zeros[..., 0].int(), dense


def _words(codes, bits, places=None):
    """Each row's codes in int32, the first in the lowest bits unless `places` orders them."""
    shifts = bits * torch.tensor(places or range(32 // bits))
    return (_in_groups(codes.long(), len(shifts)) << shifts).sum(dim=-1).int()


def _gptq(weight, bits=4, symmetric=True, reordered=False, less=1, group=_GROUP):
    inputs = weight.shape[1]
    order = (
        torch.randperm(inputs, generator=torch.Generator().manual_seed(0))
        if reordered
        else torch.arange(inputs)
    )
    codes, scales, zeros, dense = _rounded(weight[:, order], bits, group, symmetric)
    back = order.argsort()
    tensors = {"qweight": _words(codes[:, back], bits).T, "qzeros": _words(zeros.T - less, bits)}
    index = back // (group if group > 0 else inputs)
    return tensors | {"scales": scales.T, "g_idx": index.int()}, dense[:, back]


def _awq(weight, group=_GROUP):
    codes, scales, zeros, dense = _rounded(weight, 4, group, symmetric=False)
    places = [0, 4, 1, 5, 2, 6, 3, 7]
    return {
        "qweight": _words(codes.T, 4, places),
        "qzeros": _words(zeros.T, 4, places),
        "scales": scales.T,
    }, dense


def _packed(weight, bits, symmetric=True, reordered=False):
    inputs = weight.shape[1]
    order = torch.arange(inputs).roll(5 * reordered)
    codes, scales, zeros, dense = _rounded(weight[:, order], bits, _GROUP, symmetric)
    back = order.argsort()
    tensors = {"weight_packed": _words(codes[:, back], bits), "weight_scale": scales}
    tensors |= {"weight_shape": torch.tensor(weight.shape)}
    tensors |= {} if symmetric else {"weight_zero_point": _words(zeros.T, bits).T}
    return tensors | ({"weight_g_idx": (back // _GROUP).int()} if reordered else {}), dense[:, back]


def _int8(weight):
    codes, scales, _, dense = _rounded(weight, 8, weight.shape[1], symmetric=True)
    return {
        "weight": (codes - 128).to(torch.int8),
        "weight_scale": scales,
        "input_scale": torch.ones(1),
    }, dense


def _fp8(weight, name, rows=None, columns=None):
    outputs, inputs = weight.shape
    height, width = rows or outputs, columns or inputs
    peaks = _in_groups(weight.float().abs(), width).amax(dim=-1)
    scales = _in_groups(peaks.T, height).amax(dim=-1).T / 448
    spread = scales.repeat_interleave(height, 0).repeat_interleave(width, 1)[:outputs, :inputs]
    codes = (weight / spread).to(torch.float8_e4m3fn)
    return {"weight": codes, name: scales if rows else scales.view(())}, codes.float() * spread


def _fp4(groups, scales):
    """Pairs of codes, and what they stand for."""
    codes = (groups[..., None] / scales[..., None] - FP4).abs().argmin(dim=-1)
    return (codes[..., 0::2] | codes[..., 1::2] << 4).to(torch.uint8), (FP4[codes] * scales).flatten(-2)


def _nvfp4(weight):
    groups, divisor = weight.float().unflatten(1, (-1, 16)), 448 * 6 / weight.float().abs().max()
    scales = (groups.abs().amax(dim=-1, keepdim=True) / 6 * divisor).to(torch.float8_e4m3fn)
    pairs, dense = _fp4(groups, scales.float() / divisor)
    tensors = {"weight_packed": pairs.flatten(1), "weight_scale": scales[..., 0]}
    return tensors | {"weight_global_scale": divisor[None]}, dense


def _mxfp4(weight, codes="weight_packed"):
    groups = weight.float().unflatten(1, (-1, 32))
    exponents = (groups.abs().amax(dim=-1, keepdim=True) / 6).log2().ceil()
    pairs, dense = _fp4(groups, exponents.exp2())
    return {codes: pairs.flatten(1), "weight_scale": (exponents[..., 0] + 127).to(torch.uint8)}, dense


def _modelopt_nvfp4(weight):
    parts, dense = _nvfp4(weight)
    tensors = {"weight": parts["weight_packed"], "weight_scale": parts["weight_scale"]}
    return tensors | {
        "weight_scale_2": 1 / parts["weight_global_scale"][0],
        "input_scale": torch.ones(()),
    }, dense


def _modelopt_fp8(weight, rows=None, columns=None):
    tensors, dense = _fp8(weight, "weight_scale", rows, columns)
    scales = tensors["weight_scale"]
    if rows:
        tensors["weight_scale"] = scales[:, None, :, None] if columns else scales[:, 0]
    return tensors, dense


def _compressed(layout, **weights):
    groups = {"group_0": {"targets": ["Linear"], "weights": weights}}
    return {"quant_method": "compressed-tensors", "format": f"{layout}-quantized", "config_groups": groups}


def _modelopt(algorithm):
    return {"quant_method": "modelopt", "quant_algo": algorithm}


_GPTQ = {"quant_method": "gptq", "bits": 4, "group_size": _GROUP}
_AWQ = {"quant_method": "awq", "bits": 4, "group_size": _GROUP, "version": "GEMM"}
FORMATS = {
    "gptq": (_gptq, _GPTQ),
    "gptq 8-bit": (partial(_gptq, bits=8), _GPTQ | {"bits": 8}),
    "gptq activation order": (
        partial(_gptq, symmetric=False, reordered=True),
        _GPTQ | {"sym": False, "desc_act": True},
    ),
    "gptq v2": (
        partial(_gptq, symmetric=False, less=0),
        _GPTQ | {"sym": False, "checkpoint_format": "gptq_v2"},
    ),
    "gptq whole rows": (partial(_gptq, symmetric=False, group=-1), _GPTQ | {"sym": False, "group_size": -1}),
    "awq": (_awq, _AWQ),
    "awq whole rows": (partial(_awq, group=-1), _AWQ | {"group_size": -1}),
    "w4a16": (partial(_packed, bits=4), _compressed("pack", num_bits=4, group_size=_GROUP)),
    "w4a16 zero points and order": (
        partial(_packed, bits=4, symmetric=False, reordered=True),
        _compressed("pack", num_bits=4, group_size=_GROUP, symmetric=False, actorder="group"),
    ),
    "w8a16": (partial(_packed, bits=8), _compressed("pack", num_bits=8, group_size=_GROUP)),
    "w8a8": (_int8, _compressed("int", num_bits=8, strategy="channel")),
    "nvfp4": (_nvfp4, _compressed("nvfp4-pack", num_bits=4, type="float", group_size=16)),
    "mxfp4": (_mxfp4, _compressed("mxfp4-pack", num_bits=4, type="float", group_size=32)),
    "fp8 rows": (
        partial(_fp8, name="weight_scale", rows=1),
        _compressed("float", num_bits=8, type="float", strategy="channel"),
    ),
    "fp8 whole": (partial(_fp8, name="weight_scale"), {"quant_method": "fp8"}),
    "fp8 blocks": (
        partial(_fp8, name="weight_scale_inv", rows=128, columns=128),
        {"quant_method": "fp8", "weight_block_size": [128, 128]},
    ),
    "modelopt fp8": (_modelopt_fp8, _modelopt("FP8")),
    "modelopt fp8 rows": (partial(_modelopt_fp8, rows=1), _modelopt("FP8_PER_CHANNEL_PER_TOKEN")),
    "modelopt fp8 blocks": (partial(_modelopt_fp8, rows=128, columns=128), _modelopt("fp8_pb_wo")),
    "modelopt nvfp4": (_modelopt_nvfp4, _modelopt("NVFP4") | {"group_size": 16}),
    "modelopt mxfp4": (partial(_mxfp4, codes="weight"), _modelopt("MXFP4")),
}


def save_pair(source, folder, stored, plain, settings):
    """Return the quantised model's folder and the plain one's."""
    folders = [shutil.copytree(source, folder / name) for name in ("quantised", "plain")]
    for at, tensors in zip(folders, (stored, plain), strict=True):
        save_file({name: tensor.contiguous() for name, tensor in tensors.items()}, at / "model.safetensors")
    edit_json(folders[0] / "config.json", quantization_config=settings)
    return folders


def save_quantised(source, folder, name):
    quantise, settings = FORMATS[name]
    plain = load_file(source / "model.safetensors")
    stored = dict(plain)
    for key in filter(_LINEAR.search, list(plain)):
        parts, plain[key] = quantise(stored.pop(key))
        stored |= {key.removesuffix("weight") + end: part for end, part in parts.items()}
    return save_pair(source, folder, stored, plain, settings)


def move_scheme_to_modelopt_file(folder):
    """As ModelOpt's older exports state it."""
    config = json.loads((folder / "config.json").read_text())
    settings = config.pop("quantization_config")
    del settings["quant_method"]
    (folder / "config.json").write_text(json.dumps(config))
    (folder / "hf_quant_config.json").write_text(json.dumps({"quantization": settings}))


def save_mxfp4(source, folder):
    """`source` is a gpt-oss, whose experts are [experts, inputs, outputs]."""
    plain = load_file(source / "model.safetensors")
    stored = dict(plain)
    for key in [key for key in plain if key.endswith("_proj")]:
        experts = stored.pop(key).mT
        parts, dense = _mxfp4(experts.flatten(0, 1))
        stored[f"{key}_blocks"] = parts["weight_packed"].view(*experts.shape[:2], -1, 16)
        stored[f"{key}_scales"] = parts["weight_scale"].view(*experts.shape[:2], -1)
        plain[key] = dense.view(experts.shape).mT
    return save_pair(source, folder, stored, plain, {"quant_method": "mxfp4"})


def save_bitsandbytes(source, folder, **settings):
    """Written by bitsandbytes itself. Return the folder, and the model that it dequantises to."""
    model = AutoModelForCausalLM.from_pretrained(
        source, quantization_config=BitsAndBytesConfig(**settings), device_map="cpu"
    )
    model.save_pretrained(folder)
    AutoTokenizer.from_pretrained(source).save_pretrained(folder)
    return folder, model.dequantize(torch.float32).float()


def save_adapter(folder, base, plain=None, targets=("q_proj", "down_proj"), alphas=None, **settings):
    """As PEFT lays one out. Return the model that merging it into `plain`, or else `base`, makes."""
    model = AutoModelForCausalLM.from_pretrained(plain or base, dtype=torch.float32).requires_grad_(False)
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone(), requires_grad=False)
    generator, tensors = torch.Generator().manual_seed(0), {}
    for name, module in model.named_modules():
        if not name.endswith(targets):
            continue
        is_table = isinstance(module, torch.nn.Embedding)
        weight = module.weight.T if is_table else module.weight
        up, down = (
            0.1 * torch.randn(shape, generator=generator)
            for shape in ((len(weight), RANK), (RANK, weight.shape[1]))
        )
        weight += (
            up
            @ down
            * (alphas or {}).get(name.rpartition(".")[2], ALPHA)
            / RANK ** (0.5 if settings.get("use_rslora") else 1)
        )
        ends = ("lora_embedding_A", "lora_embedding_B") if is_table else ("lora_A.weight", "lora_B.weight")
        tensors |= {f"{name}.{ends[0]}": down, f"{name}.{ends[1]}": up}
        if settings.get("use_dora"):
            magnitudes = tensors[f"{name}.lora_magnitude_vector"] = 0.5 + torch.rand(
                len(weight), generator=generator
            )
            weight *= (magnitudes / weight.norm(dim=1))[:, None]
    for name in settings.get("modules_to_save", ()):
        tensors[f"{name}.weight"] = model.get_submodule(name).weight.mul_(1.5)
    folder.mkdir(exist_ok=True)
    save_file(
        {f"base_model.model.{name}": it for name, it in tensors.items()}, folder / "adapter_model.safetensors"
    )
    settings |= {"peft_type": "LORA", "r": RANK, "lora_alpha": ALPHA, "alpha_pattern": alphas or {}}
    (folder / "adapter_config.json").write_text(json.dumps(settings | {"base_model_name_or_path": str(base)}))
    return model


def random_blocks(kind, outputs, inputs, seed=0):
    """Rows of a GGUF type that the `gguf` package reads but cannot write, with weights of about 0.06."""
    weights, size = gguf.GGML_QUANT_SIZES[kind]
    blocks = numpy.random.default_rng(seed).integers(
        256, size=(outputs, inputs // weights, size), dtype="uint8"
    )
    # Where each type keeps its 16-bit scales, and values for them.
    halves = {"Q4_K": {0: 2e-4, 2: 15e-4}, "Q5_K": {0: 1e-4, 2: 15e-4}, "Q6_K": {208: 5e-5}}
    halves |= {"Q2_K": {80: 5e-3, 82: 7e-3}, "Q3_K": {108: 1e-3}, "IQ4_NL": {0: 1e-3}, "IQ4_XS": {0: 5e-5}}
    halves |= {name: {0: 1e-3} for name in ("IQ2_XXS", "IQ2_XS", "IQ2_S")}
    halves |= {"IQ3_XXS": {0: 4e-4}, "IQ3_S": {0: 4e-4}, "IQ1_S": {0: 8e-3}, "NVFP4": {}}
    if kind.name == "NVFP4":  # Its scales are four bytes of FP8.
        blocks[..., :4] &= 15
    for at, value in halves[kind.name].items():
        blocks[..., at : at + 2] = numpy.array([value], "float16").view("uint8")
    return blocks.reshape(outputs, -1)


def gguf_blocks(kind, weight, seed=0):
    """`weight` quantised by the `gguf` package where it can, and otherwise random blocks of that shape."""
    try:
        return gguf.quantize(weight.numpy(), kind)
    except NotImplementedError:
        blocks = random_blocks(kind, weight[..., 0].numel(), weight.shape[-1], seed)
        return blocks.reshape(*weight.shape[:-1], -1)


def save_gguf(source, path, kind, changes=None, up_kind=None, **writing):
    """`source` is a Llama or a Mixtral. Return the file, and the model that it stands for.

    The up projections are of `up_kind`, if that is given.
    """
    model = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32).requires_grad_(False)
    config, usual_kind = model.config, kind
    changes = dict(changes or {})
    writer = gguf.GGUFWriter(path, changes.pop("general.architecture", "llama"), **writing)
    _describe(writer, config, AutoTokenizer.from_pretrained(source), changes)
    names = gguf.get_tensor_name_map(gguf.MODEL_ARCH.LLAMA, config.num_hidden_layers)
    tensors = dict(model.named_parameters())
    for name in [name for name in tensors if name.endswith("gate_up_proj")]:
        halves = (name.replace("gate_up", half) for half in ("gate", "up"))
        tensors.update(zip(halves, tensors.pop(name).chunk(2, dim=1), strict=True))
    for seed, (name, tensor) in enumerate(tensors.items()):
        own = names.get_name(name.removesuffix(".weight")) + ".weight"
        if tensor.ndim == 1 or "gate_inp" in own:
            writer.add_tensor(own, tensor.numpy())
            continue
        kind = gguf.GGMLQuantizationType[up_kind if up_kind and "ffn_up" in own else usual_kind]
        rows = torch.arange(tensor.shape[-2])
        if re.search("attn_[qk]", own):  # Each head's halves, in pairs.
            rows = rows.view(-1, 2, config.hidden_size // config.num_attention_heads // 2).mT.flatten()
        blocks = gguf_blocks(kind, tensor[..., rows, :], seed)
        tensor[..., rows, :] = torch.from_numpy(gguf.dequantize(blocks, kind).copy())
        if kind.name == "NVFP4":  # which has a global scale beside it
            writer.add_tensor(own.replace(".weight", ".scale"), numpy.array([1.5], "float32"))
            tensor *= 1.5
        writer.add_tensor(own, blocks, raw_dtype=kind)
    if config.rope_parameters["rope_type"] == "llama3":
        frequencies = model.model.rotary_emb.inv_freq
        plain = config.rope_parameters["rope_theta"] ** -(torch.arange(len(frequencies)) / len(frequencies))
        writer.add_tensor("rope_freqs.weight", (plain / frequencies).round(decimals=5).numpy())
    writer.write_header_to_file()
    writer.write_kv_data_to_file()
    writer.write_tensors_to_file()
    writer.close()
    return path, model


def _describe(writer, config, tokenizer, changes):
    tokens = [*tokenizer.convert_ids_to_tokens(range(len(tokenizer))), "hi"]
    padding = [f"[PAD{index}]" for index in range(len(tokens), config.vocab_size)]
    kinds = [3 if token.startswith("<|") else 1 for token in tokens] + [5] * len(padding)
    metadata = {
        "llama.context_length": config.max_position_embeddings,
        "llama.block_count": config.num_hidden_layers,
        "llama.embedding_length": config.hidden_size,
        "llama.feed_forward_length": config.intermediate_size,
        "llama.attention.head_count": config.num_attention_heads,
        "llama.attention.head_count_kv": config.num_key_value_heads,
        "llama.attention.layer_norm_rms_epsilon": config.rms_norm_eps,
        "llama.rope.freq_base": config.rope_parameters["rope_theta"],
        "llama.expert_count": getattr(config, "num_local_experts", None),
        "llama.expert_used_count": getattr(config, "num_experts_per_tok", None),
        "tokenizer.ggml.model": "gpt2",
        "tokenizer.ggml.tokens": tokens + padding,
        "tokenizer.ggml.token_type": kinds,
        "tokenizer.ggml.merges": ["h i"],
        "tokenizer.ggml.eos_token_id": 0,
        "tokenizer.chat_template": tokenizer.chat_template,
    }
    for key, value in (metadata | changes).items():
        if value is not None:
            writer.add_key_value(key, value, gguf.GGUFValueType.get_type(value))
