"""Each format gives the log-probabilities of the weights that it stands for, and stays small."""

import logging
import re
import shutil

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM, Mxfp4Config
from transformers.quantizers import HfQuantizer, auto
from transformers.utils.quantization_config import QuantizationConfigMixin

from dev.card import Card
from runner import LLMPipeline, ModelLoadError, check_machine
from runner.kernels.cpu import build
from runner.model.resources import size_text
from tests.checkpoints import (
    FORMATS,
    WIDE,
    edit_json,
    edit_tensors,
    gap,
    move_scheme_to_modelopt_file,
    own_logprobs,
    save_bitsandbytes,
    save_mxfp4,
    save_quantised,
    save_source,
    served,
)
from tests.programs import require
from tests.runner.kernels.cpu.conftest import TARGETS
from tests.tiny import tiny_tokenizer

# Mean gaps in nats. The CPU's kernels round each row of inputs, and a GPU computes in bfloat16.
EXACT, ROUNDED = 2e-3, 0.05
WITH_EXPERTS = ("gptq activation order", "awq", "w4a16", "fp8 blocks")
# test_edges.py reads the others, one matrix at a time.
SERVED = [name for name in FORMATS if name in ("modelopt fp8", "modelopt nvfp4") or "modelopt" not in name]
CASES = [*(("qwen2", name) for name in SERVED), *(("mixtral", name) for name in WITH_EXPERTS)]
NF4 = {"load_in_4bit": True, "bnb_4bit_quant_type": "nf4"}


@pytest.fixture(scope="module")
def sources(tmp_path_factory):
    return {family: save_source(tmp_path_factory.mktemp(family), family) for family in ("qwen2", "mixtral")}


@pytest.fixture
def gptq(sources, tmp_path):
    return save_quantised(sources["qwen2"], tmp_path, "gptq")[0]


def assert_served(folder, expected):
    logprobs, info = served(folder)
    assert gap(logprobs, expected) < ROUNDED
    assert info.weight_bytes < 1.15 * (folder / "model.safetensors").stat().st_size
    assert gap(served(folder, native_kernels="off")[0], expected) < EXACT


@pytest.mark.parametrize(("family", "name"), CASES)
def test_each_format_is_read_as_it_was_written_and_stays_small(sources, tmp_path, family, name):
    quantised, plain = save_quantised(sources[family], tmp_path, name)
    assert_served(quantised, own_logprobs(plain))


@pytest.mark.parametrize("lanes", ["4 lanes", "16 lanes"])
def test_the_largest_format_stays_small_at_every_width_of_vector(sources, tmp_path, lanes, monkeypatch):
    require("g++")
    quantised, plain = save_quantised(sources["qwen2"], tmp_path, "nvfp4")
    monkeypatch.setattr(build, "THIS_CPU", TARGETS[lanes])
    build.native_library.cache_clear()
    try:
        assert f"{build.native_library().lanes} lanes" == lanes
        assert_served(quantised, own_logprobs(plain))
    finally:
        build.native_library.cache_clear()


def test_a_modelopt_scheme_may_be_stated_only_in_its_own_file(sources, tmp_path):
    quantised, plain = save_quantised(sources["mixtral"], tmp_path, "modelopt nvfp4")
    move_scheme_to_modelopt_file(quantised)
    logprobs, info = served(quantised)
    assert (info.quantization, gap(logprobs, own_logprobs(plain)) < ROUNDED) == ("modelopt", True)
    shutil.copy(quantised / "hf_quant_config.json", plain)
    assert served(plain)[1].quantization == "none", "an unquantised copy may have kept the file"


def test_the_experts_of_gpt_oss_stay_in_mxfp4(tmp_path):
    sizes = {"vocab_size": 272, "num_hidden_layers": 2, "num_attention_heads": 4, "num_key_value_heads": 2}
    torch.manual_seed(0)
    config = AutoConfig.for_model("gpt_oss", num_local_experts=4, num_experts_per_tok=2, **sizes, **WIDE)
    model = AutoModelForCausalLM.from_config(config, dtype=torch.bfloat16).requires_grad_(False)
    for name, parameter in model.named_parameters():
        parameter += name.endswith("bias") * 0.1 * torch.randn_like(parameter)
    model.save_pretrained(source := tmp_path / "source")
    tiny_tokenizer().save_pretrained(source)
    quantised, plain = save_mxfp4(source, tmp_path)
    dequantised = AutoModelForCausalLM.from_pretrained(
        quantised, quantization_config=Mxfp4Config(dequantize=True), attn_implementation="eager"
    )
    expected = own_logprobs(dequantised.float())
    assert gap(expected, own_logprobs(plain)) < EXACT
    assert_served(quantised, expected)


@pytest.mark.parametrize(
    ("name", "settings"),
    [
        ("int8", {"load_in_8bit": True}),
        ("nf4", NF4 | {"bnb_4bit_compute_dtype": torch.bfloat16}),
        ("nf4", NF4 | {"bnb_4bit_use_double_quant": True}),
        ("nf4", {"load_in_4bit": True, "bnb_4bit_quant_storage": torch.bfloat16}),
    ],
    ids=["int8", "nf4 computing in bfloat16", "nested nf4", "fp4"],
)
def test_what_bitsandbytes_saved_is_read_as_it_means_it(sources, tmp_path, name, settings):
    folder, model = save_bitsandbytes(sources["qwen2"], tmp_path, **settings)
    logprobs, info = served(folder)
    assert gap(logprobs, own_logprobs(model)) < ROUNDED
    assert info.weight_bytes < 1.15 * (folder / "model.safetensors").stat().st_size
    assert info.quantization == name, "saved states name it so"


@pytest.mark.parametrize("name", ["awq", "fp8 blocks"])
def test_check_gives_the_size_that_serving_takes(sources, tmp_path, name):
    folder, _ = save_quantised(sources["mixtral"], tmp_path, name)
    assert f"fits: {size_text(served(folder)[1].weight_bytes)} of weights" in check_machine(folder)[-1].detail


def test_a_quantised_model_is_not_quantised_again(gptq, caplog):
    assert served(gptq, quantization="int8")[1].quantization == "gptq"
    assert "Ignoring QUANTIZATION=int8" in caplog.text


def test_a_quantised_model_that_does_not_fit_is_told_what_would(gptq):
    with pytest.raises(ModelLoadError, match="choose a copy with fewer bits") as caught:
        LLMPipeline(gptq, max_memory={"cpu": 100_000})
    assert "QUANTIZATION" not in str(caught.value)


def test_a_quantised_layer_on_disk_is_dequantised(sources, tmp_path):
    quantised, plain = save_quantised(sources["mixtral"], tmp_path, "awq")
    parts = ["lm_head", *(f"model.{it}" for it in ("embed_tokens", "rotary_emb", "norm", "layers.0"))]
    logprobs, _ = served(quantised, device_map=dict.fromkeys(parts, "cpu") | {"model.layers.1": "disk"})
    assert gap(logprobs, own_logprobs(plain)) < ROUNDED


@pytest.mark.parametrize(
    ("settings", "named"),
    [
        ({"quant_method": "gptq", "bits": 3}, "gptq with 3 bits"),
        ({"quant_method": "awq", "version": "gemv"}, "awq with the gemv layout"),
        ({"quant_method": "modelopt", "quant_algo": "W4A16_AWQ"}, "modelopt with W4A16_AWQ"),
        ({"quant_method": "aqlm"}, "aqlm.*pip install"),
        ({"quant_method": "exl3"}, "exl3"),
        ({"bits": 4, "group_size": 64}, "MLX"),
        (FORMATS["w4a16"][1] | {"transform_config": {"a": 1}}, "compressed-tensors with transforms"),
        (FORMATS["w4a16"][1] | {"config_groups": [1]}, "malformed"),
    ],
)
def test_a_scheme_that_nothing_reads_is_refused_by_name_by_check_and_serve_alike(gptq, settings, named):
    edit_json(gptq / "config.json", quantization_config=settings)
    with pytest.raises(ModelLoadError, match=named) as caught:
        LLMPipeline(gptq)
    assert check_machine(gptq)[-1].detail == str(caught.value)


def test_a_scheme_that_another_package_reads_is_left_to_it(sources, tmp_path, monkeypatch):
    class Settings(QuantizationConfigMixin):
        def __init__(self, quant_method):
            self.quant_method = quant_method

    class Negating(HfQuantizer):
        is_trainable = False

        def is_serializable(self):
            return False

        def _process_model_after_weight_loading(self, model, **_):
            model.lm_head.weight.data.neg_()

    monkeypatch.setitem(auto.AUTO_QUANTIZATION_CONFIG_MAPPING, "negated", Settings)
    monkeypatch.setitem(auto.AUTO_QUANTIZER_MAPPING, "negated", Negating)
    _, folder = save_quantised(sources["qwen2"], tmp_path, "gptq")
    expected = own_logprobs(folder)
    edit_tensors(folder / "model.safetensors", lambda tensors: tensors["lm_head.weight"].neg_())
    edit_json(folder / "config.json", quantization_config={"quant_method": "negated"})
    logprobs, info = served(folder)
    assert (info.quantization, gap(logprobs, expected) < EXACT) == ("negated", True)


QUERY = "model.layers.1.self_attn.q_proj"
FAULTS = {
    "no scales": lambda all: all.pop(f"{QUERY}.scales"),
    "no zero points": lambda all: all.pop(f"{QUERY}.qzeros"),
    "too few outputs": lambda all: all.update({f"{QUERY}.qweight": all[f"{QUERY}.qweight"][:, :128]}),
    "too few inputs": lambda all: all.update({f"{QUERY}.qweight": all[f"{QUERY}.qweight"][:20]}),
    "scales of three groups": lambda all: all.update({f"{QUERY}.scales": torch.ones(3, 256)}),
    "half of the scales": lambda all: all.update({f"{QUERY}.scales": all[f"{QUERY}.scales"][:1]}),
    "flat scales": lambda all: all.update({f"{QUERY}.scales": torch.ones(512)}),
}


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("fault", FAULTS)
def test_tensors_that_do_not_fit_together_get_one_line_from_check_and_serve_alike(gptq, fault, caplog):
    edit_tensors(gptq / "model.safetensors", FAULTS[fault])
    with pytest.raises(ModelLoadError, match=f"do not match config.json.*{re.escape(QUERY)}") as caught:
        LLMPipeline(gptq)
    assert "\n" not in str(caught.value)
    assert check_machine(gptq)[-1].detail == str(caught.value)
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def test_a_group_index_that_is_out_of_range_stops_the_loading_with_one_line(gptq):
    edit_tensors(gptq / "model.safetensors", lambda all: all[f"{QUERY}.g_idx"][:3].fill_(99))
    with pytest.raises(ModelLoadError, match=r"cannot read the weights.*group index"):
        LLMPipeline(gptq)


def test_codes_whose_scales_are_missing_are_not_taken_for_weights(sources, tmp_path):
    folder, _ = save_quantised(sources["qwen2"], tmp_path, "fp8 blocks")
    edit_json(folder / "config.json", quantization_config=None)
    with pytest.raises(ModelLoadError, match=r"do not match config\.json"):
        LLMPipeline(folder)


def test_a_missing_expert_is_noticed(sources, tmp_path):
    folder, _ = save_quantised(sources["mixtral"], tmp_path, "awq")
    edit_tensors(
        folder / "model.safetensors",
        lambda all: all.pop("model.layers.0.block_sparse_moe.experts.2.w2.scales"),
    )
    with pytest.raises(ModelLoadError, match=r"experts\.down_proj"):
        LLMPipeline(folder)


SMALL_STEPS = {"max_num_batched_tokens": 64}


@pytest.mark.parametrize(
    ("family", "name"),
    [("qwen2", "gptq activation order"), ("qwen2", "w8a8"), ("mixtral", "awq"), ("mixtral", "fp8 blocks")],
)
def test_a_card_keeps_the_same_promises(gpu, sources, tmp_path, family, name):
    quantised, plain = save_quantised(sources[family], tmp_path, name)
    logprobs, info = served(quantised, **SMALL_STEPS)
    assert list(info.device_map) == ["cuda:0"]
    assert gap(logprobs, own_logprobs(plain)) < ROUNDED
    assert info.weight_bytes < 1.15 * (quantised / "model.safetensors").stat().st_size


@pytest.mark.parametrize("second", [1, "cpu"], ids=["two cards", "offloaded"])
def test_quantised_layers_follow_the_device_map(cards, sources, tmp_path, second):
    cards(Card(), Card())
    quantised, plain = save_quantised(sources["mixtral"], tmp_path, "awq")
    parts = ["lm_head", *(f"model.{it}" for it in ("embed_tokens", "rotary_emb", "norm", "layers.0"))]
    logprobs, info = served(
        quantised, device_map=dict.fromkeys(parts, 0) | {"model.layers.1": second}, **SMALL_STEPS
    )
    assert (len(info.device_map), info.paged) == (2, True)
    assert gap(logprobs, own_logprobs(plain)) < ROUNDED
    assert info.weight_bytes < 1.15 * (quantised / "model.safetensors").stat().st_size
