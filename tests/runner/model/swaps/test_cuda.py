import random
from contextlib import ExitStack

import pytest
import torch
from transformers import CohereConfig
from transformers.models.cohere.modeling_cohere import CohereAttention, CohereLayerNorm

from dev.card import Card
from runner.engine.plan import Plan
from runner.kernels.cuda import attention_kernel
from runner.model.swaps.tuner import Tuner
from tests.runner.model.paged_model import paged_model
from tests.runner.model.steps import load, random_tokens, span
from tests.tiny import save_tiny_model

cuda = pytest.importorskip("runner.model.swaps.cuda")

ALL = ["fused norm", "fused rotary", "merged projections", "fused activation", "fused residual"]
NORM, ROTARY, MERGED, ACTIVATION, RESIDUAL = ALL
SMALL = {"max_memory": None, "max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 64}


def tune(folder, judge=lambda fault: fault):
    """Returns the swaps that are kept, the model, and a function that runs a step."""
    model, probe, executor = paged_model(folder, attention_kernel(), "cuda")
    tuner, step = Tuner(lambda: judge(probe.fault(executor()))), probe.step(executor())
    cuda.tune_for_gpu(model, tuner, step)
    return tuner.kept, model, step


@pytest.mark.parametrize(
    ("family", "expected"),
    [
        ("qwen2", ALL),
        ("gemma3", ALL),
        ("phi3", [NORM, ROTARY, ACTIVATION, RESIDUAL]),
        ("gpt_neox", [ROTARY]),
        ("gpt2", []),
    ],
)
def test_swaps_go_where_they_compute_the_same(gpu, tmp_path, caplog, family, expected):
    assert tune(save_tiny_model(tmp_path, family))[0] == expected
    assert "Running without" not in caplog.text


def test_modules_that_only_look_alike_are_left_alone(gpu):
    # The norm has the same attributes but subtracts the mean; the rotation pairs neighbouring dimensions.
    attention = CohereAttention(CohereConfig(hidden_size=64, num_attention_heads=4), layer_idx=0)
    model = torch.nn.Sequential(CohereLayerNorm(64), attention).to("cuda")
    assert not cuda.fuse_norms(model, ExitStack())
    assert not cuda.fuse_rotary(model, ExitStack())


def launches(machine, step):
    machine.launches.clear()
    step()
    return machine.launches.copy()


def test_a_layer_takes_four_products_and_two_norms_and_no_more_memory(cards, tiny_model):
    machine = cards(Card())
    kept, model, step = tune(tiny_model, lambda fault: "it is wrong")
    plain, held = launches(machine, step), machine.cards[0].allocated
    assert not kept
    assert not any("forward" in vars(module) or module._forward_hooks for module in model.modules())
    assert (plain["mm"], plain["_rms_norm"], plain["_rotate"]) == (2 * 7 + 1, 0, 0)

    cuda.tune_for_gpu(model, Tuner(lambda: None), step)
    tuned = launches(machine, step)
    assert (tuned["mm"], tuned["_rms_norm"], tuned["_rotate"], tuned["add"]) == (2 * 4 + 1, 2 * 2 + 1, 0, 0)
    weights = {
        each.untyped_storage().data_ptr(): each.untyped_storage().nbytes() for each in model.parameters()
    }
    assert sum(weights.values()) == sum(each.nbytes for each in model.parameters())
    assert machine.cards[0].allocated == held


def test_quantised_projections_are_merged_too(cards, tiny_model):
    machine = cards(Card())
    served = load(tiny_model, **SMALL, quantization="int8")
    assert MERGED in served.info.kernels
    unreplayed = Plan([span(0, random_tokens(40))])
    counts = launches(machine, lambda: served.executor.forward(unreplayed))
    assert counts["multiply_rows"] + counts["mm"] == 2 * 4 + 1


def test_a_busy_card_costs_no_fusion(cards, tiny_model):
    draw = random.Random(0)
    cards(Card(), timed=True).duration = lambda name, _: draw.choice(
        [1e-5, 1e-5, 1e-3 * (name == "_rms_norm")]
    )
    assert set(load(tiny_model, **SMALL).info.kernels) >= set(ALL)


@pytest.mark.parametrize("family", ["llama", "qwen3", "gemma3"])
def test_norms_rotation_and_the_cache_write_are_one_launch(cards, tmp_path, family):
    machine = cards(Card())
    _, model, step = tune(save_tiny_model(tmp_path, family))
    counts = launches(machine, step)
    other_norms = [name for name, _ in model.named_modules() if name.endswith(("layernorm", "model.norm"))]
    assert (counts["store"], counts["_rotate"], counts["_rms_norm"]) == (2, 0, len(other_norms))


def test_a_model_that_touches_its_queries_on_the_way_gets_them_computed(cards, tmp_path):
    machine = cards(Card())
    model, probe, executor = paged_model(save_tiny_model(tmp_path, "qwen3"), attention_kernel(), "cuda")
    step = probe.step(executor())
    cuda.tune_for_gpu(model, Tuner(lambda: None), step)
    first, second = (layer.self_attn for layer in model.model.layers)
    first.q_norm.register_forward_hook(lambda _, __, heads: heads.mul_(2).mul(0.5))
    second.k_norm.register_forward_hook(lambda _, __, heads: heads[:])
    assert probe.fault(executor()) is None
    assert launches(machine, step)["_rms_norm"] == 2 * 2 + 1 + 2
