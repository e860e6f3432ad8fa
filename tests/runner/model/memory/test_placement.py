import logging
from collections import Counter

import pytest
import torch
from accelerate.utils import check_device_map
from transformers import LlamaConfig

from dev.card import Card
from runner import LoadOptions, ModelLoadError
from runner.checkpoint.contents import Checkpoint
from runner.checkpoint.pretrained import build_skeleton
from runner.model.memory.plan import plan_load
from tests.tiny import LLAMA_8B

GIB = 2**30
LLAMA_70B = {
    "hidden_size": 8192,
    "intermediate_size": 28_672,
    "num_hidden_layers": 80,
    "num_attention_heads": 64,
}


@pytest.fixture
def plan(cards, monkeypatch):
    """Plans Llama-3.1-8B's shape on the meta device, for simulated cards of this many GiB."""
    monkeypatch.setattr("runner.model.memory.budgets.free_memory", lambda: 64 * GIB)

    def plan(*sizes, capability=(8, 6), tied=False, shape=None, **options):
        config = LlamaConfig(**LLAMA_8B | (shape or {}), tie_word_embeddings=tied)
        cards(*(it if isinstance(it, Card) else Card(it * GIB, capability=capability) for it in sizes))
        load_plan = plan_load(
            Checkpoint(build_skeleton(config, False), stated_dtype=config.dtype), LoadOptions(**options)
        )
        check_device_map(load_plan.skeleton, load_plan.device_map)
        return load_plan

    return plan


def shares(load_plan):
    return load_plan.shares


def test_an_8b_model_is_split_over_two_24_gb_cards_with_cache_on_each(plan):
    load_plan = plan(24, 24)
    assert shares(load_plan) == {
        "cuda:0": "embed_tokens, layers 0-15",
        "cuda:1": "layers 16-31, norm, lm_head",
    }
    held = Counter()
    for name, device in load_plan.device_map.items():
        held[device] += 2 * sum(
            weights.numel() for weights in load_plan.skeleton.get_submodule(name).parameters()
        )
    assert held.total() == load_plan.footprint.weight_bytes == 2 * 8_030_261_248
    assert all(load_plan.budgets[gpu] - held[gpu] > 12 * GIB for gpu in (0, 1))


def test_a_larger_card_takes_more_layers(plan):
    layers = Counter(device for name, device in plan(24, 12).device_map.items() if ".layers." in name)
    assert layers[0] > 2 * layers[1] > 0


def test_a_tied_head_stays_with_the_embedding(plan):
    device_map = plan(24, 24, tied=True).device_map
    assert device_map["lm_head"] == device_map["model.embed_tokens"] == 0


@pytest.mark.parametrize(
    ("sizes", "options", "used"),
    [
        ((48, 48), {}, {0}),
        ((24, 48, 24), {}, {1}),
        ((24, 24, 24, 24), {}, {0, 1}),
        ((32, 32), {"max_model_len": 8192}, {0}),  # holds 64,000 tokens
        ((32, 32), {}, {0, 1}),  # but not the whole context
        ((24, 24), {"max_model_len": 8192}, {0, 1}),
        ((24, 24), {"max_model_len": 8192, "max_num_seqs": 2}, {0}),  # all that could be filled
        ((24, 24), {"kv_cache_bytes": 2 * GIB}, {0}),
        ((48, 48), {"kv_cache_bytes": 30 * GIB}, {0, 1}),
        ((48, 48), {"max_memory": 40 * GIB}, {0}),
        ((48, 48, 48), {"max_memory": {0: 40 * GIB, 2: 40 * GIB}}, {0, 2}),
        ((48, 48, 48), {"pipeline_parallel_size": 2}, {0, 1}),
        ((48, 48), {"pipeline_parallel_size": 3}, {0, 1}),
    ],
)
def test_a_model_takes_the_fewest_cards_that_serve_it_well(plan, sizes, options, used):
    load_plan = plan(*sizes, **options)
    assert set(load_plan.device_map.values()) == load_plan.budgets.keys() - {"cpu"} == used


def test_idle_cards_are_named_and_do_not_decide_the_precision(plan, caplog):
    with caplog.at_level(logging.INFO):
        assert plan(Card(8 * GIB, capability=(7, 5)), 48).precision.arithmetic == torch.bfloat16
    assert "Leaving cuda:0 idle" in caplog.text
    assert "PIPELINE_PARALLEL_SIZE=2" in caplog.text


def test_only_the_layers_that_no_card_holds_go_to_the_cpu_and_with_a_warning(plan, caplog):
    assert shares(plan(16)) == {"cuda:0": "embed_tokens, layers 0-27, norm, lm_head", "cpu": "layers 28-31"}
    assert "4 of the model's parts stay off the GPUs" in caplog.text


def test_cards_are_filled_before_offloading_unless_the_operator_has_set_a_budget(plan):
    two = [Card(24 * GIB, taken=GIB // 2) for _ in range(2)]
    assert set(shares(plan(*two, shape=LLAMA_70B, quantization="nf4"))) == {"cuda:0", "cuda:1"}
    for budget in ({"gpu_memory_utilization": 0.8}, {"max_memory": 19 * GIB}):
        assert "cpu" in shares(plan(*two, shape=LLAMA_70B, quantization="nf4", **budget))


@pytest.mark.parametrize(("quantization", "card"), [("none", 24), ("int8", 12), ("nf4", 8)])
def test_quantising_fits_the_model_on_a_smaller_card(plan, quantization, card):
    assert plan(card, quantization=quantization).device_map == {"": 0}
    assert "cpu" in shares(plan(card * 2 // 3, quantization=quantization))


def test_max_memory_chooses_the_cards_and_caps_them(plan):
    load_plan = plan(24, 24, max_memory={1: 20 * GIB})
    assert load_plan.device_map == {"": 1}
    assert load_plan.budgets[1] == 20 * GIB


def test_a_model_that_cannot_fit_names_its_size_the_budget_and_the_cure(plan):
    with pytest.raises(ModelLoadError, match=r"15\.0 GiB of weights.*6\.0 GiB on cuda:0.*QUANTIZATION"):
        plan(8, max_memory={0: 6 * GIB, "cpu": 4 * GIB})


@pytest.mark.parametrize(
    ("quantization", "advice"),
    [("int8", "or set QUANTIZATION to int4,"), ("nf4", "MEMORY, or choose a smaller")],
)
def test_a_model_that_is_quantised_at_load_is_not_told_to_do_that(plan, quantization, advice):
    with pytest.raises(ModelLoadError, match=advice):
        plan(8, max_memory={0: 2 * GIB, "cpu": GIB}, quantization=quantization)


@pytest.mark.parametrize(
    ("sizes", "capability", "asked", "expected"),
    [
        ((80,), (9, 0), "auto", torch.bfloat16),
        ((32,), (7, 0), "auto", torch.float16),
        ((32,), (7, 0), "bfloat16", torch.float16),
        ((80,), (9, 0), "float32", torch.float32),
        ((), None, "auto", torch.float32),
    ],
)
def test_precision_suits_the_device(plan, sizes, capability, asked, expected):
    assert plan(*sizes, capability=capability, dtype=asked).precision.arithmetic == expected
