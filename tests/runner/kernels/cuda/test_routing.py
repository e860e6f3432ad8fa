"""The gate and a mixture's routing, in Triton's interpreter, compiled, and on a card."""

import pytest
import torch

from runner.kernels import activations, routing
from runner.kernels.matrix import Routes
from runner.kernels.routing import ExpertGroups, RoutingRule
from tests.runner.kernels.cuda.without_gpu import CAPABILITIES

pytest.importorskip("triton")

# The experts, the rule, and whether a bias sways the choice.
ROUTERS = {
    "qwen3": (128, RoutingRule(8, is_sigmoid=False, normalises=True), False),
    "qwen2": (60, RoutingRule(5, is_sigmoid=False, normalises=False), False),
    "glm": (5, RoutingRule(1, is_sigmoid=True, normalises=True, scale=1.8), True),
    "deepseek v2": (24, RoutingRule(6, False, False, 16.0, ExpertGroups(6, 2, ranked_by=1)), False),
    "deepseek v3": (256, RoutingRule(8, True, True, 2.5, ExpertGroups(8, 4, ranked_by=2)), True),
}


def assert_close(actual, expected):
    tolerance = max(1e-5, 2 * torch.finfo(actual.dtype).eps)
    torch.testing.assert_close(actual.float().cpu(), expected, atol=tolerance, rtol=tolerance)


def check_gates(device, dtype):
    from runner.kernels.cuda.activations import clamped_swiglu, gated_activation

    torch.manual_seed(0)
    merged = (4 * torch.randn(1, 3, 2 * 1030)).to(dtype)
    gate, up = merged.float().chunk(2, dim=-1)
    for name, activation in activations.ACTIVATIONS.items():
        assert_close(gated_activation(*merged.to(device).chunk(2, dim=-1), name), activation(gate) * up)
    transposed = (each[:, :, :5].to(device, dtype).mT for each in (gate, up))
    assert_close(gated_activation(*transposed, "silu"), (activations.silu(gate) * up)[:, :, :5].mT)
    settings = {"alpha": 1.702, "limit": 7.0}
    assert_close(
        clamped_swiglu(merged.to(device), **settings), activations.clamped_swiglu(merged.float(), **settings)
    )


def check_routers(device, dtype):
    from runner.kernels.cuda.routing import choose_experts

    torch.manual_seed(0)
    for experts, rule, has_bias in ROUTERS.values():
        logits = torch.randn(6, experts).to(dtype)
        logits[0] = 1  # all tie
        logits[3:] = torch.tensor([[torch.nan], [torch.inf], [-torch.inf]])  # as a padding row may be
        bias = torch.randn(experts) / 5 if has_bias else None
        weights, choices = choose_experts(
            logits.to(device), rule, bias.to(device) if has_bias else None, dtype
        )
        expected_weights, expected_choices = routing.choose_experts(logits[:3], rule, bias)
        assert choices[:3].tolist() == expected_choices.tolist()
        assert_close(weights[:3], expected_weights)
        assert all(len({*row} & {*range(experts)}) == rule.top_k for row in choices.tolist())


def check_sort(device):
    from runner.kernels.cuda.routing import pair_blocks

    torch.manual_seed(0)
    spread = torch.randint(6, (300, 2))  # 5 is no expert
    cases = [(spread, 8), (spread, 176), (torch.full((600, 1), 3), 1), (torch.tensor([[4, 0]]), 24)]
    for choices, block_rows in [*cases, (torch.tensor([[5]]), 8)]:
        expected_pairs, expected_experts = [], []
        for expert in range(5):
            own = (choices.flatten() == expert).nonzero()[:, 0].tolist()
            own += [choices.numel()] * (-len(own) % block_rows)
            expected_pairs += own
            expected_experts += [expert] * (len(own) // block_rows)
        pairs, experts, padded_count = pair_blocks(Routes(choices.to(device), 5), block_rows)
        assert padded_count.tolist() == [len(expected_pairs)]
        assert pairs[: len(expected_pairs)].tolist() == expected_pairs
        assert experts[: len(expected_experts)].tolist() == expected_experts


def check_sum(device, dtype):
    from runner.kernels.cuda.routing import weighted_sum

    torch.manual_seed(0)
    choices, weights = torch.tensor([[0, 2, 1], [1, 4, 3]]), torch.rand(2, 3)
    products = torch.randn(6, 520).to(dtype)
    products[4] = torch.nan  # It has no expert, so it was never written.
    actual = weighted_sum(products.to(device), weights.to(device), Routes(choices.to(device), 4))
    assert_close(actual, routing.weighted_sum(products.float().nan_to_num(), weights))


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("check", [check_gates, check_routers, check_sum])
def test_interpreted_kernels_match_torch(interpreted, check, dtype):
    interpreted(check, "cpu", dtype)


def test_the_interpreted_sort_lists_each_experts_pairs_in_whole_blocks(interpreted):
    interpreted(check_sort, "cpu")


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kernels_match_torch_on_a_card(gpu, dtype):
    for check in (check_gates, check_routers, check_sum):
        check("cuda", dtype)
    check_sort("cuda")


def launch(dtype):
    from runner.kernels.cuda.activations import clamped_swiglu, gated_activation
    from runner.kernels.cuda.routing import choose_experts, pair_blocks, weighted_sum

    for tokens, block_rows in ((1, 8), (7, 16), (16, 72)):
        merged = torch.empty((1, tokens, 2 * 768), dtype=dtype)
        for name in activations.ACTIVATIONS:
            gated_activation(*merged.chunk(2, dim=-1), name)
        clamped_swiglu(merged[0], alpha=1.702, limit=7.0)
        for experts, rule, has_bias in (ROUTERS["qwen3"], ROUTERS["deepseek v3"]):
            bias = torch.empty(experts) if has_bias else None
            weights, choices = choose_experts(torch.empty((tokens, experts), dtype=dtype), rule, bias, dtype)
        pair_blocks(Routes(choices, 512), block_rows)
        weighted_sum(torch.empty((8 * tokens, 2048), dtype=dtype), weights, Routes(choices, 512))


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_each_compiles_once_for_any_count_of_tokens_and_stays_in_registers(compiled, capability):
    binaries = compiled(capability, launch, torch.bfloat16 if capability >= 80 else torch.float16)
    names = [*["activate_and_multiply"] * 4, *["route_tokens"] * 2, "sort_pairs", "sum_pairs"]
    assert [(binary.name, binary.spilled_bytes) for binary in binaries] == [(name, 0) for name in names]
