"""Adapters and the base model, mixed in one crowd, each give what merging the adapter would."""

import logging

import pytest

from dev.card import Card
from runner import LLMPipeline
from runner.kernels.cpu.lora import NativeLora
from tests.adapters import GREEDY, PROMPT, assert_crowd_matches, error, save_four, save_lora
from tests.checkpoints import save_quantised, save_source
from tests.tiny import save_tiny_model

SMALL = {"max_model_len": 128, "max_num_seqs": 16, "kv_cache_bytes": 2**22, "dtype": "float32"}
ON_CARD = SMALL | {"max_num_batched_tokens": 32, "max_num_seqs": 8}


@pytest.mark.parametrize(
    ("family", "is_fused"),
    [("qwen2", True), ("qwen3_5_moe", True), ("gpt2", False), ("gemma4", False), ("deepseek_v3", False)],
)
def test_a_mixed_crowd_on_the_cpu(tmp_path, family, is_fused):
    base = save_tiny_model(tmp_path / "base", family)
    modules, models = save_four(tmp_path, base)
    with LLMPipeline(base, lora_modules=modules, **SMALL) as llm:
        assert ("fused decoder layers" in llm.info.kernels, "native LoRA" in llm.info.kernels) == (
            is_fused,
            True,
        )
        assert_crowd_matches(llm, models)


def test_a_mixed_crowd_with_plain_torch_in_chunks_and_with_a_draft_model(tiny_model, four):
    modules, models = four
    options = {"native_kernels": "off", "max_num_batched_tokens": 48, "draft_model": tiny_model}
    with LLMPipeline(tiny_model, lora_modules=modules, **SMALL, **options) as llm:
        assert "reference LoRA" in llm.info.kernels
        assert_crowd_matches(llm, models)


def test_an_adapter_goes_over_the_one_that_is_the_model(tiny_model, four, tmp_path):
    modules, models = four
    models["query"].save_pretrained(tmp_path / "merged")
    both = save_lora(tmp_path / "second", tmp_path / "merged")
    with LLMPipeline(modules["query"], lora_modules={"second": tmp_path / "second"}, **SMALL) as llm:
        assert error(both, PROMPT, llm.generate(PROMPT, GREEDY, adapter="second").choices[0]) < 1e-4


@pytest.fixture(scope="module")
def quantised(tmp_path_factory):
    folder = tmp_path_factory.mktemp("quantised")
    base, plain = save_quantised(save_source(folder / "source", "qwen3"), folder, "gptq")
    return base, *save_four(folder, plain)


def test_a_mixed_crowd_over_quantised_weights_on_the_cpu(quantised):
    base, modules, models = quantised
    with LLMPipeline(base, lora_modules=modules, **SMALL) as llm:
        assert (llm.info.quantization, "fused decoder layers" in llm.info.kernels) == ("gptq", True)
        assert_crowd_matches(llm, models, tolerance=0.08)  # The kernels round their inputs to bytes.


def test_a_mixed_crowd_over_hummings_weights_with_every_swap_in_place(humming, quantised):
    base, modules, models = quantised
    with LLMPipeline(base, lora_modules=modules, **ON_CARD | {"dtype": "float16"}) as llm:
        swaps = {"merged projections", "fused activation", "fused norm", "fused rotary", "fused residual"}
        assert {*swaps, "humming products", "Triton LoRA", "CUDA graphs"} <= {*llm.info.kernels}
        assert_crowd_matches(llm, models, tolerance=0.02)


def test_a_mixed_crowd_of_a_hybrid_on_a_card(gpu, tmp_path):
    base = save_tiny_model(tmp_path / "base", "qwen3_5")
    modules, models = save_four(tmp_path, base)
    with LLMPipeline(base, lora_modules=modules, **ON_CARD) as llm:
        assert {"fused gates", "Triton LoRA", "CUDA graphs"} <= {*llm.info.kernels}
        assert_crowd_matches(llm, models, tolerance=1e-3)


def test_on_two_cards_graphs_serve_an_adapter_that_comes_after_they_were_recorded(cards, tiny_model, four):
    modules, models = four
    machine = cards(Card(), Card())
    options = {"pipeline_parallel_size": 2, "enable_lora": True, "max_lora_rank": 17}
    with LLMPipeline(tiny_model, **ON_CARD, **options) as llm:
        assert (len(llm.info.device_map), "CUDA graphs" in llm.info.kernels) == (2, True)
        for name, folder in modules.items():
            llm.load_adapter(name, folder)
        assert_crowd_matches(llm, models)
    assert not machine.faults


def test_a_kernel_that_fails_its_check_gives_way_to_the_reference(tmp_path, monkeypatch, caplog):
    base = save_tiny_model(tmp_path / "base", "gpt2")
    model = save_lora(tmp_path / "adapter", base)
    monkeypatch.setattr(NativeLora, "add", lambda *_: None)
    with caplog.at_level(logging.WARNING), LLMPipeline(base, lora_modules={"a": tmp_path / "adapter"}) as llm:
        assert "Running without native LoRA: it is off by" in caplog.text
        assert error(model, PROMPT, llm.generate(PROMPT, GREEDY, adapter="a").choices[0]) < 1e-4
