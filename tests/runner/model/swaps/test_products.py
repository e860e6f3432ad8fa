"""Quantised checkpoints on a card: Humming where it works, and Triton with the same weights where not."""

import sys
from dataclasses import replace

import pytest
import torch

from dev.card import Card
from dev.card.stand_ins import STAND_INS
from runner import LLMPipeline, LoadOptions, SamplingParams, check_machine, run_self_test
from runner.kernels.timing import gathered_trials
from runner.model.local import plan_whole
from tests.checkpoints import TOKENS, gap, own_logprobs, save_quantised, save_source, served
from tests.oracle import greedy

products = pytest.importorskip("runner.model.swaps.products")

from dev.card.humming import Humming, installed  # noqa: E402
from runner.kernels.cuda.humming_form import Form  # noqa: E402

ROUNDED = 0.05  # the mean gap in nats that bfloat16 may make
SMALL = {"max_num_batched_tokens": 64, "kv_cache_bytes": 2**20}
FORM = Form(64, 64, 0, torch.float16, "uint4", 32, False, "none", False)


@pytest.fixture(scope="module")
def awq(tmp_path_factory):
    """A checkpoint with attention and experts, and the log-probabilities that it stands for."""
    source = save_source(tmp_path_factory.mktemp("source"), "mixtral", num_hidden_layers=1)
    quantised, plain = save_quantised(source, tmp_path_factory.mktemp("awq"), "awq")
    return quantised, own_logprobs(plain)


@pytest.fixture
def machine(cards):
    return cards(Card())


@pytest.fixture
def stand_in(machine):
    with installed(machine) as humming:
        yield humming


def assert_serves(checkpoint, *, with_humming):
    folder, expected = checkpoint
    logprobs, info = served(folder, **SMALL)
    assert gap(logprobs, expected) < ROUNDED
    assert (products.HUMMING in info.kernels) == with_humming
    assert "CUDA graphs" in info.kernels
    return info


@pytest.mark.parametrize(("family", "name"), [("qwen2", "gptq activation order"), ("mixtral", "fp8 blocks")])
def test_a_checkpoint_is_multiplied_by_humming_at_the_planned_size(humming, tmp_path, caplog, family, name):
    source = save_source(tmp_path / "source", family, num_hidden_layers=1, hidden_size=512)
    quantised, plain = save_quantised(source, tmp_path, name)
    info = assert_serves((quantised, own_logprobs(plain)), with_humming=True)
    _, plan, _ = plan_whole(quantised, LoadOptions())
    assert info.weight_bytes == pytest.approx(plan.footprint.weight_bytes, rel=0.03)
    assert "Running without" not in caplog.text


def test_only_merged_shapes_are_compiled_and_none_while_serving(machine, stand_in, awq):
    with LLMPipeline(awq[0], **SMALL, max_num_seqs=4, max_model_len=128) as llm:
        compiled = list(stand_in.compiled)
        llm.generate_batch([TOKENS[:3], TOKENS, TOKENS * 3], greedy(3))
        llm.generate(TOKENS, SamplingParams(max_tokens=0, prompt_logprobs=0))
    assert stand_in.compiled == compiled
    shapes = {(kernel.layer.num_experts, kernel.layer.outputs) for kernel in compiled}
    assert shapes == {(0, 256 + 2 * 128), (0, 256), (4, 2 * 256), (4, 256)}
    assert len(compiled) <= 8 * len(shapes)


def test_weights_are_never_all_held_twice(machine, stand_in, tmp_path, monkeypatch):
    source = save_source(tmp_path / "source", "qwen2", num_hidden_layers=4)
    card, held = machine.cards[0], []
    choose, repack = products.choose_product_kernels, Humming.transform_humming_tensors

    def watched_choice(*arguments):
        held.append(card.allocated)
        choose(*arguments)
        held.append(card.allocated)

    def watched_repack(*arguments):
        held.append(card.allocated)
        return repack(stand_in, *arguments)

    monkeypatch.setattr(products, "choose_product_kernels", watched_choice)
    monkeypatch.setattr(sys.modules["humming.transform"], "transform_humming_tensors", watched_repack)
    _, info = served(save_quantised(source, tmp_path, "w8a16")[0], **SMALL)
    assert products.HUMMING in info.kernels
    assert max(held) - held[0] < info.weight_bytes / 4
    assert held[-1] - held[0] < info.weight_bytes / 16  # the kernels' locks


def test_without_the_library_triton_is_autotuned_and_the_log_has_the_command(
    machine, awq, monkeypatch, caplog
):
    monkeypatch.setitem(sys.modules, "humming", None)
    with gathered_trials() as trials:
        assert_serves(awq, with_humming=False)
    autotuned = {trial.name.partition(" for ")[2] for trial in trials if trial.name.endswith(" 256 rows")}
    assert autotuned == {
        f"{rows}x256 {kind}, 256 rows" for rows in (512, 256) for kind in ("weights", "experts")
    }
    [finding] = [finding for finding in check_machine() if finding.name == "humming-kernels"]
    assert finding.ok
    assert all("pip install 'humming-kernels[cu13]" in text for text in (caplog.text, finding.detail))


def test_the_self_test_names_each_shape_that_humming_was_checked_for(stand_in, awq):
    findings = {it.name: it for it in run_self_test(awq[0], **SMALL, max_num_seqs=4, max_model_len=32)}
    assert all(finding.ok for finding in findings.values())
    names = ["Humming for 512x256 uint4 experts", products.HUMMING, "fused activation", "fused routing"]
    assert {"humming-kernels", *(f"model: {name}" for name in names)} <= findings.keys()


def test_weights_that_humming_cannot_hold_do_not_ask_for_it(machine, tiny_model, caplog):
    served(tiny_model, **SMALL, quantization="nf4")
    assert "humming" not in caplog.text


def test_triton_takes_over_where_humming_does_not_compile(stand_in, awq, monkeypatch, caplog):
    def fail(*_):
        raise RuntimeError("NVRTCCompiler failed with exit code 1")

    monkeypatch.setattr(sys.modules["humming.kernel.humming"].HummingKernel, "prepare_kernels", fail)
    assert_serves(awq, with_humming=False)
    assert "NVRTCCompiler failed" in caplog.text


def test_one_wrong_kernel_sends_only_its_shapes_to_triton(machine, stand_in, awq, monkeypatch, caplog):
    multiply = STAND_INS["humming_gemm"]

    def wrong_for_large_dense_blocks(kernel, outputs, **others):
        multiply(kernel=kernel, outputs=outputs, **others)
        outputs.mul_(0.9 if kernel.block_rows == 128 and not kernel.layer.num_experts else 1)

    monkeypatch.setitem(STAND_INS, "humming_gemm", wrong_for_large_dense_blocks)
    assert_serves(awq, with_humming=True)
    assert "without Humming for 256x256 uint4 weights: for 65 rows it is off" in caplog.text
    assert "experts" not in caplog.text


def test_our_weights_are_intact_when_the_model_fails_the_probe(stand_in, awq, monkeypatch, caplog):
    multiply = STAND_INS["humming_gemm"]

    def wrong_inside_a_model(top_k, outputs, **others):
        multiply(top_k=top_k, outputs=outputs, **others)
        if others["kernel"].layer.num_experts and top_k == 1:  # which only the down projection has
            outputs.mul_(-10)

    monkeypatch.setitem(STAND_INS, "humming_gemm", wrong_inside_a_model)
    assert_serves(awq, with_humming=False)
    assert "Running without humming products: it is off" in caplog.text


def test_a_head_that_is_tied_to_the_embedding_stays_with_triton(stand_in, tiny_model):
    _, info = served(tiny_model, **SMALL, quantization="int8")
    assert products.HUMMING in info.kernels
    assert info.vocab_size not in {kernel.layer.outputs for kernel in stand_in.compiled}


@pytest.mark.parametrize(("forms", "planned", "each"), [(8, 8, 8), (9, 9, 4), (40, 16, 4)])
@pytest.mark.parametrize("experts", [0, 128])
def test_a_cold_start_compiles_at_most_64_kernels_for_the_largest_forms(forms, planned, each, experts):
    sizes = {(replace(FORM, outputs=size, experts=experts), (8, 9)): size for size in range(forms)}
    plan = products.plan_row_counts(sizes)
    assert plan.keys() == set(list(sizes)[-planned:])
    assert {len(row_counts) for row_counts in plan.values()} == {each}
