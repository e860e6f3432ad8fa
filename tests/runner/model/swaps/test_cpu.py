from pathlib import Path

import pytest
import torch
from torch import nn
from transformers import AutoModelForCausalLM

from runner import LoadOptions
from runner.checkpoint.contents import open_checkpoint
from runner.engine.plan import Span
from runner.kernels.cpu import attention_kernel
from runner.model.layers.packed import PackedModule
from runner.model.memory.plan import plan_load
from runner.model.swaps.cpu import FUSED, PACKED, tune_for_cpu
from runner.model.swaps.tuner import Tuner
from runner.model.weights.network import load_network, resident_bytes
from tests.checkpoints import save_source
from tests.programs import require
from tests.runner.model.paged_model import executors
from tests.runner.model.steps import forward
from tests.tiny import FALLBACK_FAMILIES, FAMILIES, save_tiny_model

TOKENS = list(range(3, 263, 4))  # longer than the tiny models' windows
FUSABLE = ("llama", "mistral", "qwen2", "qwen3", "mixtral", "qwen3_moe", "qwen3_5", "qwen3_5_moe")


@pytest.fixture(autouse=True)
def _compiler():
    require("g++")


def read(folder, **options):
    """The model as it is before the probe: its weights packed, and its layers not yet fused."""
    checkpoint = open_checkpoint(folder, options := LoadOptions(**options))
    plan = plan_load(checkpoint, options)
    return load_network(checkpoint, plan.packing, plan.device_map)


def load(folder, family="llama", **options):
    return read(save_tiny_model(folder, family), **options)


def plain(folder):
    return AutoModelForCausalLM.from_pretrained(folder, attn_implementation="eager", dtype=torch.float32)


@torch.inference_mode()
def own_logits(model):
    return model(torch.tensor([TOKENS]), use_cache=False).logits[0]


def paged(model):
    """A cache, and a function that gives the logits of TOKENS: a prompt, then one more token."""
    new_executor, last = executors(model, attention_kernel()), len(TOKENS) - 1
    spans = [Span.of(0, TOKENS, a, b, range(17)[::-1], b - a) for a, b in ((0, last), (last, last + 1))]

    def logits():
        executor = new_executor()
        return torch.cat([forward(executor, [span]) for span in spans])

    return new_executor().cache, logits


def assert_same(actual, expected):
    torch.testing.assert_close(actual, expected, atol=5e-4, rtol=1e-4)


def tune(model, cache=None, fault=lambda: None):
    tune_for_cpu(model, tuner := Tuner(fault), cache)
    return tuner.kept


def tune_unchecked(model):
    """With a check that passes anything, so that the tuning's own judgement is what is tested."""
    expected, (cache, logits) = own_logits(model), paged(model)
    kept = tune(model, cache)
    assert_same(logits(), expected)
    return kept


@pytest.mark.parametrize("family", FAMILIES)
def test_each_family_keeps_its_logits_and_is_fused_only_if_it_computes_the_same(tmp_path, family):
    model = load(tmp_path, family)
    assert_same(own_logits(model), own_logits(plain(tmp_path)))
    assert tune_unchecked(model) == ([PACKED, FUSED] if family in FUSABLE else [PACKED])
    assert (
        not any(type(module) in (nn.Linear, nn.Embedding) for module in model.modules()) or family == "gpt2"
    )


@pytest.mark.parametrize("family", FALLBACK_FAMILIES)
def test_models_off_the_paged_backend_get_packed_linears(tmp_path, family):
    model = load(tmp_path, family)
    expected = own_logits(plain(tmp_path))
    assert tune(model) == [PACKED]
    assert_same(own_logits(model), expected)


def change_activation(layer):
    layer.mlp.act_fn = nn.GELU()


def scale_the_residual(layer):
    layer.mlp.register_forward_hook(lambda _, __, output: output * 0.99)


def scale_only_far_positions(layer):
    def scale(_, __, kwargs, output):
        return output[0] * (1 + (kwargs["position_ids"] > 1000))[..., None], output[1]

    layer.self_attn.register_forward_hook(scale, with_kwargs=True)


def use_other_angles(layer):
    def change(_, args, kwargs):
        cos, sin = kwargs["position_embeddings"]
        return args, kwargs | {"position_embeddings": (cos, -sin)}

    layer.register_forward_pre_hook(change, with_kwargs=True)


def hold_something_else(layer):
    layer.self_attn.sinks = nn.Parameter(torch.zeros(4))


@pytest.mark.parametrize(
    "change",
    [change_activation, scale_the_residual, scale_only_far_positions, use_other_angles, hold_something_else],
)
def test_a_layer_that_only_looks_like_llama_is_left_unfused(tmp_path, change):
    model = load(tmp_path)
    change(model.model.layers[1])
    assert tune_unchecked(model) == [PACKED]


@pytest.mark.parametrize("check", [lambda: "it is off", lambda: 1 / 0], ids=["fails", "raises"])
def test_fusion_that_fails_its_check_is_undone(tmp_path, check, caplog):
    model = load(tmp_path)
    layers, expected, (cache, logits) = model.model.layers, own_logits(model), paged(model)
    assert tune(model, cache, check) == [PACKED]
    assert model.model.layers is layers
    assert_same(logits(), expected)
    assert f"Running without {FUSED}" in caplog.text


def test_one_narrow_copy_of_the_weights_is_kept(tmp_path):
    model = read(save_source(tmp_path, "llama"))
    assert tune_unchecked(model) == [PACKED, FUSED]
    assert model.model.embed_tokens.matrix is model.lm_head.matrix
    assert resident_bytes(model) < 2.1 * plain(tmp_path).num_parameters()


@pytest.mark.skipif(not Path("/proc/self/maps").exists(), reason="needs Linux")
def test_the_checkpoint_is_no_longer_mapped(tmp_path):
    model = load(tmp_path)
    tune_unchecked(model)
    assert str(tmp_path) not in Path("/proc/self/maps").read_text()


@pytest.mark.parametrize("offloaded", ["model.layers.1", "lm_head"])
def test_offloaded_modules_are_left_alone(tmp_path, offloaded):
    parts = [
        "lm_head",
        *(f"model.{it}" for it in ("embed_tokens", "rotary_emb", "norm", "layers.0", "layers.1")),
    ]
    device_map = dict.fromkeys(parts, "cpu") | {offloaded: "disk"}
    model = load(tmp_path, "qwen2", device_map=device_map)
    assert_same(own_logits(model), own_logits(plain(tmp_path)))
    assert PACKED in tune_unchecked(model)
    assert not any(isinstance(module, PackedModule) for module in model.get_submodule(offloaded).modules())
