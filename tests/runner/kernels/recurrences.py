"""Random steps for the recurrent kernels, and how their results compare with the reference's."""

from itertools import accumulate, chain

import torch

from runner.kernels.cuda import recurrence_kernel
from runner.kernels.recurrent import NO_SLOT, ReferenceRecurrences, StateBatch

CONVOLUTIONS = {
    "four taps with SiLU": {"channels": 530, "taps": 4, "biased": False, "activate": True},
    "three taps with a bias": {"channels": 21, "taps": 3, "biased": True, "activate": False},
}
SCANS = {
    "delta rule": {"heads": (2, 4), "dims": (16, 12), "delta": True},
    "delta rule with a decay for each key": {"heads": (2, 2), "dims": (10, 7), "delta": True, "by_key": True},
    "state space": {"heads": (1, 3), "dims": (20, 5), "delta": False},
    "a state in several parts": {"heads": (1, 1), "dims": (128, 40), "delta": True},
}
CASES = [*CONVOLUTIONS, *SCANS]
# Each sequence's source slot, then each of its tokens' targets.
MIXED = (
    (NO_SLOT, [NO_SLOT, 4, NO_SLOT, NO_SLOT, 5]),
    (0, [6]),
    (0, [NO_SLOT, 7]),
    (NO_SLOT, [NO_SLOT]),
    (1, [NO_SLOT] * 6 + [2]),
)


def batch_of(sequences, device="cpu", empty=0, padding=0):
    """With that many empty sequences and padding tokens at the end, as in a CUDA graph."""
    sources, targets = zip(*sequences, *[(NO_SLOT, [])] * empty, strict=True)
    tables = ([0, *accumulate(map(len, targets))], sources, [*chain(*targets), *[NO_SLOT] * padding])
    longest = max(map(len, targets)) + padding
    return StateBatch(*(torch.tensor(table, dtype=torch.int32, device=device) for table in tables), longest)


def run(kernels, name, dtype=torch.float32, device="cpu", sequences=MIXED, rounding=None, empty=0, padding=0):
    """The output and the states that are left. Only slots 0 and 1 start with numbers. Padding holds NaN."""
    torch.manual_seed(0)

    def random(*shape):
        return torch.randn(shape).to(rounding or dtype).to(device, dtype)

    def rows(*shape):
        real = random(tokens, *shape)
        return torch.cat([real, real.new_full((padding, *shape), torch.nan)])

    def states_of(*shape):
        return torch.cat([torch.randn(2, *shape), torch.full((6, *shape), torch.nan)]).to(device)

    batch = batch_of(sequences, device, empty, padding)
    tokens = len(batch.targets) - padding
    if case := CONVOLUTIONS.get(name):
        channels = case["channels"]
        states, bias = states_of(case["taps"] - 1, channels), random(channels) if case["biased"] else None
        x, weight = rows(channels + 16)[:, 16:], random(channels, case["taps"])
        output = kernels.convolve(x, weight, bias, states, batch, activate=case["activate"])
    else:
        case = SCANS[name]
        (key_heads, heads), (key_dim, value_dim) = case["heads"], case["dims"]
        query, key = rows(2, key_heads, key_dim).unbind(1)
        value = rows(heads, value_dim).transpose(0, 1).contiguous().transpose(0, 1)
        states = states_of(heads, value_dim, key_dim)
        log_decay = -rows(heads, key_dim if case.get("by_key") else 1).abs()
        beta = rows(heads).abs() / 2 if case["delta"] else None
        output = kernels.scan(query, key, value, log_decay, beta, states, batch)
    assert output.dtype == dtype
    return output[:tokens].float().cpu(), states.cpu()


def assert_matches_reference(name, dtype=torch.float32, device="cpu", kernels=None):
    output, states = run(kernels or recurrence_kernel(), name, dtype, device)
    expected, expected_states = run(ReferenceRecurrences(), name, rounding=dtype)
    tolerance = max(2e-5, 2 * torch.finfo(dtype).eps)
    torch.testing.assert_close(output, expected, atol=tolerance, rtol=tolerance)
    torch.testing.assert_close(states, expected_states, atol=2e-5, rtol=2e-5, equal_nan=True)


def assert_padding_changes_nothing(name, device="cpu", kernels=None):
    kernels = kernels or recurrence_kernel()
    plain = run(kernels, name, device=device)
    for empty in (0, 3):
        padded = run(kernels, name, device=device, empty=empty, padding=5)
        torch.testing.assert_close(padded, plain, equal_nan=True)
    _, states = run(kernels, name, device=device, sequences=(), empty=2, padding=3)
    assert states[2:].isnan().all()


def launch_full_size(dtype):
    """Qwen3.5's sizes, in steps of several shapes."""
    for widths in ([1], [1] * 16, [33, 1], [16]):
        batch, kernels = batch_of([(0, [1] * width) for width in widths]), recurrence_kernel()
        x, gates = torch.zeros(sum(widths), 8192, dtype=dtype), torch.zeros(sum(widths), 32, 1)
        kernels.convolve(x, x.new_zeros(8192, 4), None, torch.zeros(2, 3, 8192), batch, activate=True)
        heads = x.view(len(x), -1, 128).split([16, 16, 32], dim=1)
        kernels.scan(*heads, gates, gates[..., 0].to(dtype), torch.zeros(2, 32, 128, 128), batch)
