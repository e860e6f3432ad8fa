"""The fused kernels, in Triton's interpreter, compiled, and on a real card."""

import pytest
import torch

from tests.runner.kernels.cuda.without_gpu import CAPABILITIES


def check_kernels(device, dtype):
    from transformers.models.gpt_neox.modeling_gpt_neox import apply_rotary_pos_emb

    from runner.kernels.cuda.fused import add_rms_norm, rms_norm, rotate

    def assert_close(actual, expected):
        tolerance = max(1e-5, 2 * torch.finfo(dtype).eps)
        torch.testing.assert_close(actual.float(), expected, atol=tolerance, rtol=tolerance)

    torch.manual_seed(0)
    merged, weight = torch.randn(1, 5, 7 * 24).to(device, dtype), torch.randn(24).to(device, dtype)
    heads = merged[..., 24:120].view(1, 5, 4, 24)  # as a merged product leaves them
    for x in (heads, heads.transpose(1, 2), merged[..., 3:27], merged[0, 0, :48:2]):
        for offset in (0.0, 1.0):
            settings = {"weight": weight, "epsilon": 0.1, "offset": offset}
            gains, addend = weight.float() + offset, torch.randn(x.shape).to(x)
            assert_close(rms_norm(x, **settings), torch.rms_norm(x.float(), [24], gains, 0.1))
        total, normed = add_rms_norm(x, addend, **settings)
        assert total.equal(x + addend)
        assert_close(normed, torch.rms_norm(total.float(), [24], gains, 0.1))
    query, key = heads.transpose(1, 2).split([3, 1], dim=1)
    for turned in (24, 6):
        inputs = query, key, *torch.randn(2, 1, 5, turned).to(query)
        for pair in zip(rotate(*inputs), apply_rotary_pos_emb(*(x.float() for x in inputs)), strict=True):
            assert_close(*pair)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_interpreted_kernels_match_torch(interpreted, dtype):
    interpreted(check_kernels, "cpu", dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
def test_kernels_match_torch_on_a_card(gpu, dtype):
    check_kernels("cuda", dtype)


def launch_fused():
    from runner.kernels.cuda.fused import add_rms_norm, rms_norm, rotate

    for tokens in (1, 7, 16):
        x = torch.empty((1, tokens, 4096), dtype=torch.float16)
        rms_norm(x, weight=x[0, 0], epsilon=1e-5, offset=0.0)
        add_rms_norm(x, x, weight=x[0, 0], epsilon=1e-5, offset=0.0)
        heads = x.view(1, tokens, 32, 128).transpose(1, 2)
        rotate(heads, heads[:, :8], heads[:, 0], heads[:, 1])


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_each_fused_kernel_compiles_once(compiled, capability):
    binaries = compiled(capability, launch_fused)
    assert [binary.name for binary in binaries] == ["_rms_norm", "_rms_norm", "_rotate"]
    assert not any(binary.spilled_bytes for binary in binaries)
