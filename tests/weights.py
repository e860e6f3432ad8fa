"""Random weights in each of the ways that checkpoints store them."""

import torch

from runner.kernels.quantise import NF4
from runner.kernels.weights import Weights

_FP4 = (0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6)
PLAIN = ("float32", "bfloat16", "float16")
# The bits of a code, the inputs in a group, what else it has, and the bits of each weight on disk.
QUANTISED = {
    "gptq": (4, 128, {"offsets", "order"}, 4.16),
    "q2_k": (2, 16, {"offsets"}, 2.63),
    "q3_k": (3, 16, set(), 3.44),
    "q4_0": (4, 32, set(), 4.5),
    "q4_k": (4, 32, {"offsets"}, 4.5),
    "q5_k": (5, 32, {"offsets"}, 5.5),
    "q6_k": (6, 16, set(), 6.56),
    "q8_0": (8, 32, set(), 8.5),
    "int8": (8, 0, set(), 8),
    "fp8": (8, 128, {"fp8"}, 8),
    "nf4": (4, 64, {"nf4"}, 4.13),
    "mxfp4": (4, 32, {"fp4"}, 4.25),
}
FORMS = (*PLAIN, *QUANTISED)


def random_weights(form, outputs, inputs, bias=True, seed=0):
    """Weights whose products with normal inputs are of about the same size."""
    generator = torch.Generator().manual_seed(seed)

    def normal(*shape):
        return torch.randn(shape, generator=generator)

    bias = normal(outputs) if bias else None
    if form in PLAIN:
        return Weights((normal(outputs, inputs) / inputs**0.5).to(getattr(torch, form)), bias)
    bits, group, has, _ = QUANTISED[form]
    codes = torch.randint(2**bits, (outputs, inputs), dtype=torch.uint8, generator=generator)
    levels = torch.tensor(NF4) if "nf4" in has else torch.tensor(_FP4) if "fp4" in has else None
    peak = 2 ** (bits - 1) if levels is None else levels.max()
    if "fp8" in has:
        codes = (normal(outputs, inputs) * 100).clamp(-448, 448).to(torch.float8_e4m3fn)
    scales = (normal(outputs, -(-inputs // (group or inputs))) / peak / inputs**0.5).bfloat16()
    offsets = (normal(*scales.shape) / 4 / inputs**0.5).bfloat16() if "offsets" in has else None
    order = torch.randperm(inputs, generator=generator) if "order" in has else None
    return Weights(codes, bias, scales, offsets, bits, group, levels, order)


def product(weights, x):
    return torch.nn.functional.linear(x.float(), weights.dense(), weights.bias)


def routed_product(stack, x, choices):
    """A row for each token and choice, or zeros where the choice is no expert."""
    rows = x.repeat_interleave(choices.numel() // len(x), dim=0)
    out = torch.zeros(len(rows), stack[0].outputs)
    for expert, weights in enumerate(stack):
        chosen = choices.flatten() == expert
        out[chosen] = product(weights, rows[chosen])
    return out


def assert_near(actual, expected, tolerance):
    """Each row is off by no more than `tolerance` of its own length."""
    assert actual.shape == expected.shape
    errors = (actual.float().cpu() - expected).norm(dim=-1)
    assert (errors <= tolerance * expected.norm(dim=-1)).all(), (errors / expected.norm(dim=-1)).max()
