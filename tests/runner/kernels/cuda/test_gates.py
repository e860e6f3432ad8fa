"""The gates and the gated norm of recurrent layers, against the operations that they replace."""

import math
from itertools import product

import pytest
import torch
from torch.nn.functional import silu, softplus

from tests.runner.kernels.cuda.without_gpu import CAPABILITIES, SHARED_BYTES

gates = pytest.importorskip("runner.kernels.cuda.gates")


def slices(*shape, dtype, device):
    """Two tensors of that shape, side by side in wider rows, as a merged projection leaves them."""
    torch.manual_seed(0)
    wide = 4 * torch.randn(*shape[:-1], 2 * shape[-1] + 8)
    return wide.to(device, dtype).split([shape[-1], shape[-1], 8], dim=-1)[:2]


def assert_gates_match_torch(dtype, device="cpu"):
    for shape in ((1, 50, 6), (1, 50, 3, 2), (1, 1, 6)):
        raw_steps, raw_beta = slices(*shape, dtype=dtype, device=device)
        bias = torch.tensor([-15, -6, -2, 0, 3, 100], dtype=dtype, device=device)
        rates = -torch.rand(6).to(device)
        steps = softplus(raw_steps.reshape(-1, 6).float() + bias)
        log_decay, beta = gates.delta_gates(raw_steps, bias, rates, raw_beta)
        torch.testing.assert_close(log_decay, rates * steps, atol=0, rtol=2e-5)
        torch.testing.assert_close(beta, raw_beta.reshape(-1, 6).sigmoid())
        limited = gates.step_sizes(raw_steps, bias, (0.01, 5))
        torch.testing.assert_close(limited, steps.clamp(0.01, 5), atol=0, rtol=2e-5)


def assert_gated_norms_match_torch(dtype, device="cpu"):
    # The gate's shape, the weight's length, and the size of a group.
    layouts = [((1, 3, 24), 12, 12), ((1, 3, 2, 24), 12, 12), ((1, 3, 24), 24, 6), ((1, 3, 4, 6), 24, 24)]
    for (shape, width, size), gate_first, is_silu in product(layouts, (False, True), (False, True)):
        x, gate = slices(*shape, dtype=dtype, device=device)
        x, weight = x.reshape(-1, width), torch.randn(width).to(device, dtype)
        groups, opened = x.float().reshape(-1, size), gate.float().reshape(-1, size)
        opened = silu(opened) if is_silu else opened.sigmoid()
        if gate_first:
            expected = torch.rms_norm(groups * opened, [size], eps=0.1)
        else:
            expected = torch.rms_norm(groups, [size], eps=0.1) * opened
        actual = gates.gated_norm(gates.GatedNorm(weight, 0.1, size, gate_first, is_silu), x, gate)
        torch.testing.assert_close(actual, (expected.view(x.shape) * weight).to(dtype))


def launch_full_size(dtype):
    """Qwen3.5's sizes, in steps of several lengths."""
    for tokens in (1, 16, 33):
        _, gate, raw_beta, raw_steps = torch.zeros(1, tokens, 12352, dtype=dtype).split(
            [8192, 4096, 32, 32], 2
        )
        bias, norm = (
            torch.zeros(32, dtype=dtype),
            gates.GatedNorm(torch.zeros(128, dtype=dtype), 0.1, 128, False, True),
        )
        gates.delta_gates(raw_steps, bias, torch.zeros(32), raw_beta)
        gates.step_sizes(raw_steps, bias, (0, math.inf))
        gates.gated_norm(norm, torch.zeros(32 * tokens, 128, dtype=dtype), gate)


CHECKS = [assert_gates_match_torch, assert_gated_norms_match_torch]


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize("check", CHECKS)
def test_interpreted_kernels_match_torch(interpreted, check, dtype):
    interpreted(check, dtype)


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_each_compiles_once_and_stays_in_registers(compiled, capability):
    binaries = compiled(capability, launch_full_size, torch.bfloat16 if capability >= 80 else torch.float16)
    assert [binary.name for binary in binaries] == ["gated_rms_norm", "scan_gates", "scan_gates"]
    assert all(it.shared_bytes <= SHARED_BYTES[capability] and not it.spilled_bytes for it in binaries)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("check", CHECKS)
def test_kernels_match_torch_on_the_gpu(check, dtype):
    check(dtype, "cuda")
