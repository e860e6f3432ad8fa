"""What the planner makes of popular models at their full size, on consumer cards."""

from dataclasses import replace
from functools import cache

import pytest
import torch

from dev import fits
from runner import ModelLoadError
from runner.model.memory.forecast import CacheGoal

pytestmark = pytest.mark.skipif(bool(torch.version.cuda), reason="simulated cards need torch's CPU build")
checkpoint_of = cache(fits.checkpoint_of)


def plan(name, gib, **options):
    return fits.plan_on_card(checkpoint_of(name), gib, **options)


@pytest.mark.parametrize(("name", "gib"), [("Qwen3-30B-A3B", 12), ("gpt-oss-120b", 24)])
def test_as_few_layers_experts_stay_in_host_memory_as_give_a_context_of_32_000(name, gib):
    load_plan = plan(name, gib)
    assert load_plan.expected_context() >= 32_000
    assert load_plan.device_map == {"": 0} | dict.fromkeys(load_plan.host_experts, "cpu")

    one_more_on_the_card = load_plan.device_map | {load_plan.host_experts[0]: 0}
    assert not replace(load_plan.forecast, device_map=one_more_on_the_card).holds(CacheGoal(32_000))


@pytest.mark.parametrize(("name", "gib"), [("Qwen3-32B", 24), ("Gemma-3-27B", 24)])
def test_a_short_context_fills_the_card_so_an_8_bit_cache_always_lengthens_it(name, gib):
    exact, quantised = plan(name, gib), plan(name, gib, kv_cache_dtype="int8")
    assert exact.budgets == quantised.budgets
    assert exact.expected_context() > 8000
    assert quantised.expected_context() > 1.7 * exact.expected_context()


def test_a_card_is_not_filled_for_a_context_that_fits_nor_past_the_operators_share():
    usual = plan("Llama-3.1-8B", 24).budgets[0]
    assert usual < 0.85 * 24 * fits.GIB < plan("Qwen3-32B", 24).budgets[0]
    assert plan("Mistral-Small-24B", 24, gpu_memory_utilization=0.85).budgets[0] == usual


def test_a_mixture_that_fits_stays_whole_unless_max_model_len_asks_for_more():
    whole = plan("gpt-oss-20b", 16)
    assert whole.device_map == {"": 0}
    assert whole.expected_context() < 32_000

    longer = plan("gpt-oss-20b", 16, max_model_len=100_000)
    assert longer.host_experts
    assert longer.expected_context() == 100_000


def test_whole_layers_are_offloaded_only_once_all_experts_have_left_the_card():
    load_plan = plan("gpt-oss-20b", 5)
    assert load_plan.offloaded
    assert len(load_plan.host_experts) == 24


def test_without_the_cpus_kernels_whole_layers_are_offloaded():
    load_plan = plan("gpt-oss-20b", 12, native_kernels="off")
    assert load_plan.offloaded
    assert not load_plan.host_experts


def test_experts_that_host_memory_cannot_hold_are_refused():
    with pytest.raises(ModelLoadError, match=r"2\.0 GiB on cpu"):
        plan("gpt-oss-20b", 12, max_memory={0: 8 * fits.GIB, "cpu": 2 * fits.GIB})
