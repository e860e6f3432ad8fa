"""The plan is made before any weight is read. These compare it with what loading then measures."""

import re

import pytest

from dev.card import Card
from runner import LLMPipeline, LoadOptions, check_machine
from runner.model.local import plan_whole
from runner.model.memory.sizing import cache_layout
from tests.oracle import runtime_of
from tests.tiny import FALLBACK_FAMILIES, FAMILIES, save_tiny_model

MIB = 2**20
# So wide that the cache, a step and the weights each take a good part of a small card.
WIDE = {"vocab_size": 4000, "head_dim": 128, "num_key_value_heads": 4, "max_position_embeddings": 8192}
STEP = {"dtype": "float32", "max_num_seqs": 8, "max_num_batched_tokens": 32}


@pytest.mark.parametrize("family", FAMILIES)
def test_the_plan_knows_each_layers_cache_as_the_loaded_model_has_it(tmp_path, family):
    model = save_tiny_model(tmp_path, family, max_position_embeddings=8192)
    options = {"native_kernels": "off", "kv_cache_bytes": MIB, "max_num_seqs": 2}
    _, plan, _ = plan_whole(model, LoadOptions(**options))
    with LLMPipeline(model, **options) as llm:
        loaded = runtime_of(llm).model.executor.cache.layers
        assert [cache for layer in plan.footprint.layers for cache in layer.caches] == loaded
        assert plan.footprint.weight_bytes == pytest.approx(llm.info.weight_bytes, rel=0.005)
        assert plan.expected_context() == pytest.approx(llm.info.max_model_len, rel=0.1)


@pytest.mark.parametrize("family", FALLBACK_FAMILIES)
def test_the_plan_knows_which_models_cannot_be_paged(tmp_path, family):
    _, plan, _ = plan_whole(save_tiny_model(tmp_path, family), LoadOptions())
    assert not plan.footprint.is_paged


@pytest.mark.parametrize(("family", "count"), [("gemma3", 1), ("qwen3_next", 1), ("qwen3_moe", 2)])
def test_check_says_the_context_that_a_card_then_holds(cards, tmp_path, monkeypatch, family, count):
    def sizing(costs, rooms, *others):
        measured.update({device: room for device, room in rooms.items() if device.type == "cuda"})
        return cache_layout(costs, rooms, *others)

    measured = {}
    monkeypatch.setattr("runner.model.local.cache_layout", sizing)
    model = save_tiny_model(tmp_path, family, **WIDE)
    cards(*(Card(multiprocessors=1) for _ in range(count)))
    options = STEP | {"max_memory": dict.fromkeys(range(count), 26 * MIB)}
    _, plan, _ = plan_whole(model, LoadOptions(**options))
    verdict = check_machine(model, **options)[-1].detail
    said = int(re.search(r"a context of about ([\d,]+) of its 8,192 tokens", verdict)[1].replace(",", ""))
    with LLMPipeline(model, **options) as llm:
        assert said == pytest.approx(llm.info.max_model_len, rel=0.05)
    assert plan.forecast.rooms == pytest.approx(measured, rel=0.05)
