"""The fused activation, routing and expert sum: where they go, what they compute, and what they launch."""

from contextlib import ExitStack, nullcontext

import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from dev.card import Card
from runner.engine.plan import Plan
from runner.model.layers.experts import expert_projections, expert_weights, packed_experts
from runner.model.layers.packer import Packer
from runner.model.paged.executor import PagedExecutor
from runner.model.swaps.dataflow import watch
from tests.runner.model.layers.test_experts import ROUTED, SMALL
from tests.runner.model.steps import load, random_tokens, span
from tests.tiny import save_tiny_model
from tests.weights import assert_near

pytest.importorskip("triton")

from dev.card.humming import installed
from runner.model.swaps.activations import fuse_activations
from runner.model.swaps.expert_sums import fuse_expert_sums
from runner.model.swaps.routers import fuse_routers

ALL = {"activate_and_multiply", "route_tokens", "sum_pairs"}
LATENT = {"first_k_dense_replace": 0, "q_lora_rank": 16, "kv_lora_rank": 16}
GROUPED = ROUTED | LATENT | {"n_routed_experts": 16, "n_group": 4, "topk_group": 2, "num_experts_per_tok": 3}
QWEN = {"num_experts": 6, "moe_intermediate_size": 48}
MIXTURES = {
    "qwen3_moe": (QWEN | {"norm_topk_prob": True}, ALL),
    "qwen2_moe": (QWEN | {"shared_expert_intermediate_size": 48}, ALL),
    "mixtral": ({"num_local_experts": 4}, ALL),
    "granitemoe": ({"num_local_experts": 4}, ALL),
    "gpt_oss": ({"num_local_experts": 4}, ALL),
    "deepseek_v2": (GROUPED | {"topk_method": "group_limited_greedy", "routed_scaling_factor": 16.0}, ALL),
    "deepseek_v3": (GROUPED, ALL),
    "minimax_m2": ({"num_local_experts": 4}, ALL),
    "lfm2_moe": (
        QWEN | {"num_dense_layers": 0, "layer_types": ["full_attention"]},
        {"route_tokens", "sum_pairs"},
    ),
    "nemotron_h": (
        ROUTED | {"layers_block_type": ["moe"], "moe_shared_expert_intermediate_size": 48},
        {"route_tokens", "sum_pairs"},
    ),
    "llama4_text": ({"num_local_experts": 4, "intermediate_size_mlp": 48}, {"activate_and_multiply"}),
}


def model_of(family, **settings):
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SMALL | settings)
    return (
        AutoModelForCausalLM.from_config(config, experts_implementation="eager").requires_grad_(False).eval()
    )


def mixture_on_a_card(family):
    """A layer's router and packed experts, with weights large enough to reach gpt-oss's clamps."""
    model = model_of(family, **MIXTURES[family][0])
    [name] = [name for name, module in model.named_modules() if expert_projections(module)]
    block, packer = model.get_submodule(name.rpartition(".")[0]), Packer(torch.float32, native=True)
    for tensor in (*block.parameters(), *block.buffers()):
        tensor.normal_(std=0.3)
    own = block.experts
    parts = [(getattr(own, it), getattr(own, f"{it}_bias", None)) for it in expert_projections(own)]
    block.experts = packed_experts(own, *(packer.pack(expert_weights(own, *it), 0) for it in parts))
    return block.to("cuda")


def output(block, x):
    result = block(x)
    return (result[0] if isinstance(result, tuple) else result).cpu()


def fuse(block, x, undo):
    return [
        fuse_activations(watch(block, lambda: block(x)), undo),
        fuse_routers(block, undo),
        fuse_expert_sums(block, undo),
    ]


@pytest.mark.parametrize("family", MIXTURES)
def test_a_fused_mixture_computes_what_its_own_does(gpu, family):
    block, x = mixture_on_a_card(family), torch.randn(1, 40, 64).cuda()
    expected = output(block, x)
    with ExitStack() as undo:
        assert fuse(block, x, undo) == [name in MIXTURES[family][1] for name in sorted(ALL)]
        assert_near(output(block, x), expected, 1e-4)
    assert not any({"forward", "_apply_gate"} & vars(module).keys() for module in block.modules())


@pytest.mark.parametrize(
    ("family", "activation", "is_fused"),
    [
        ("llama", "silu", True),
        ("llama", "gelu", True),
        ("llama", "gelu_pytorch_tanh", True),
        ("phi3", "silu", True),
        ("llama", "gelu_10", False),  # which clamps
        ("llama", "quick_gelu", False),
        ("gpt_neox", "gelu", False),  # which has no gate
    ],
)
def test_a_gate_is_fused_only_where_the_kernel_computes_it(gpu, family, activation, is_fused):
    mlp = model_of(family, hidden_act=activation).base_model.layers[0].mlp.to("cuda")
    x = 10 * torch.randn(1, 3, 64).cuda()
    expected = output(mlp, x)
    assert fuse_activations(watch(mlp, lambda: mlp(x)), ExitStack()) == is_fused
    assert_near(output(mlp, x), expected, 1e-5)


def test_a_router_that_only_looks_alike_is_left_alone(gpu, monkeypatch):
    block = mixture_on_a_card("mixtral")
    forward = type(block.gate).forward
    monkeypatch.setattr(type(block.gate), "forward", lambda self, hidden: forward(self, hidden / 1.1))
    assert not fuse_routers(block, ExitStack())


def launches_of_a_layer(machine, executor, streams):
    """In a decode step that is launched from Python: those of the second layer's MLP, and all of its own."""
    first, second = executor.model.model.layers
    moments = []

    def note(*_):
        moments.append(machine.launches.copy())

    with ExitStack() as hooks:
        hooks.enter_context(second.mlp.register_forward_pre_hook(note))
        for module in (first, second.mlp, second):
            hooks.enter_context(module.register_forward_hook(note))
        spans = [span(0, random_tokens(5), start=4)] * streams
        PagedExecutor(executor.model, executor.cache, threads=1).forward(Plan(spans))
    layer_start, mlp_start, mlp_end, layer_end = moments
    return mlp_end - mlp_start, layer_end - layer_start


@pytest.mark.parametrize(("family", "in_mlp", "in_layer"), [("llama", 3, 10), ("qwen3_moe", 8, 15)])
@pytest.mark.parametrize("products", ["16 bits", "triton", "humming"])
def test_a_decode_step_takes_few_launches_a_layer(cards, tmp_path, family, in_mlp, in_layer, products):
    machine, folder = cards(Card()), save_tiny_model(tmp_path, family)
    options = {"max_memory": None, "max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 64}
    with installed(machine) if products == "humming" else nullcontext():
        served = load(folder, quantization="none" if products == "16 bits" else "int4", **options)
        for streams in (1, 16):
            mlp, layer = launches_of_a_layer(machine, served.executor, streams)
            assert 3 <= mlp.total() <= in_mlp, mlp
            assert layer.total() <= in_layer, layer
            assert layer["humming_gemm"] == (4 if products == "humming" else 0)
