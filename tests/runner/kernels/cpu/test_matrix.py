from dataclasses import replace

import pytest
import torch

from runner.kernels.cpu.matrix import Format, PackedMatrix, exact_products
from runner.kernels.cpu.memory import Arena
from runner.kernels.cpu.quantise import quantise
from runner.kernels.matrix import Routes
from runner.kernels.weights import Weights
from tests.weights import FORMS, PLAIN, assert_near, product, random_weights, routed_product


def pack(library, *stack):
    return PackedMatrix(library, [quantise(library, weights, "none") for weights in stack], Arena())


def weight_error(form):
    """FP8 weights are rounded to integers. Others are kept."""
    return 0.01 if form == "fp8" else 1e-5


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize(("outputs", "inputs", "bias"), [(20, 3, True), (75, 150, True), (300, 64, False)])
def test_product_matches_torch(library, form, outputs, inputs, bias):
    torch.manual_seed(0)
    weights = random_weights(form, outputs, inputs, bias)
    matrix = pack(library, weights)
    for rows in (*range(10), 13, 101):
        x = torch.randn(rows, inputs)
        assert_near(matrix.multiply(x), product(weights, x), 1e-5 if form in PLAIN else 0.025)
    with exact_products(library):
        assert_near(matrix.multiply(x), product(weights, x), weight_error(form))


@pytest.mark.parametrize("form", FORMS)
def test_rows_are_read_back(library, form):
    stack = [random_weights(form, 70, 150, seed=seed) for seed in range(2)]
    expected = torch.cat([weights.dense() for weights in stack])
    assert_near(pack(library, *stack).rows(torch.arange(140)), expected, weight_error(form))


@pytest.mark.parametrize("bits", [2, 3, 4, 5, 6, 8])
@pytest.mark.parametrize("pattern", [(1, 1), (-1, -1), (1, -1), (1, 0, 0, 0), (1, 0, 0, 0, 1, 1, 0, 0)])
def test_the_largest_codes_and_inputs_do_not_overflow(library, bits, pattern):
    codes = torch.full((1, 256), 2**bits - 1, dtype=torch.uint8)
    weights = Weights(codes, torch.ones(1), torch.ones(1, 2), bits=bits, group=128)
    x = torch.tensor([pattern * (256 // len(pattern))], dtype=torch.float32)
    assert_near(pack(library, weights).multiply(x), product(weights, x), 0.02)


def test_an_outlier_blurs_only_the_inputs_near_it(library):
    weights = random_weights("int8", 64, 1024, bias=False)
    weights.values[:, 0] = 128
    x = torch.randn(4, 1024, generator=torch.Generator().manual_seed(0))
    x[:, 0], x[:, 1:64] = 1e4, 0
    assert_near(pack(library, weights).multiply(x), product(weights, x), 0.015)


def test_zeros_give_the_bias_and_a_nan_stays_in_its_row(library):
    weights, x = random_weights("q4_k", 20, 64), torch.zeros(2, 64)
    x[1, 40] = torch.nan
    out = pack(library, weights).multiply(x)
    assert out[0].equal(weights.bias)
    assert out[1].isnan().all()


@pytest.mark.parametrize("form", PLAIN)
@pytest.mark.parametrize("transposed", [False, True])
def test_plain_weights_take_the_narrowest_format_that_loses_nothing(library, form, transposed):
    values = random_weights(form, 70, 128).values.float()
    matrix = pack(library, Weights(values.T if transposed else values))
    assert matrix.format is Format[form.upper()]
    assert matrix.rows(torch.arange(matrix.outputs)).equal(values.T if transposed else values)


@pytest.mark.parametrize("form", FORMS)
def test_a_row_does_not_depend_on_its_neighbours(library, form):
    matrix = pack(library, random_weights(form, 70, 192))
    x = torch.randn(60, 192) * torch.logspace(3, -3, 60)[:, None]
    together = matrix.multiply(x)
    for rows in (1, 2, 5, 12):
        assert matrix.multiply(x[-rows:]).equal(together[-rows:])


@pytest.mark.parametrize("form", ["bfloat16", "gptq"])
@pytest.mark.parametrize("tokens", [0, 1, 3, 250])
def test_a_routed_row_is_what_its_expert_gives_alone(library, form, tokens):
    stack = [random_weights(form, 40, 160, seed=seed) for seed in range(5)]
    x, choices = torch.randn(tokens, 160), torch.randint(6, (tokens, 2))
    choices[:, 0] = 3  # more than one block for this expert
    out = pack(library, *stack).multiply_routed(x, Routes(choices, 5))
    assert out.shape == (2 * tokens, 40)
    if tokens:
        assert_near(out, routed_product(stack, x, choices), 0.025)
        assert out[::2].equal(pack(library, stack[3]).multiply(x))


def test_tiny_float16_weights_survive(library):
    values = torch.tensor([[6e-8, -3e-5, 65504.0]], dtype=torch.float16)
    assert pack(library, Weights(values)).rows(torch.tensor([0])).equal(values.float())


@pytest.mark.parametrize("size", [1e-12, 1e9])
def test_scales_beyond_the_range_of_float16_survive(library, size):
    weights = random_weights("q4_0", 8, 64)
    weights = replace(weights, scales=weights.scales.float() * size)
    assert_near(pack(library, weights).rows(torch.arange(8)), weights.dense(), 1e-3)


def test_strided_input_keeps_its_leading_dimensions(library):
    weights = random_weights("bfloat16", 20, 16, bias=False)
    x = torch.randn(16, 3, 2).permute(2, 1, 0)
    torch.testing.assert_close(pack(library, weights).multiply(x), product(weights, x))


def test_input_that_native_code_would_misread_is_refused(library):
    matrix = pack(library, random_weights("float32", 20, 16))
    with pytest.raises(ValueError, match="rows of 16 values, not 15"):
        matrix.multiply(torch.zeros(2, 15))
    with pytest.raises(ValueError, match="bfloat16"):
        matrix.multiply(torch.zeros(2, 16, dtype=torch.bfloat16))
    with pytest.raises(ValueError, match="choices of shape"):
        matrix.multiply_routed(torch.zeros(3, 16), Routes(torch.zeros(2, 2), 1))
    for row in (-1, 20):
        with pytest.raises(IndexError, match=f"row {row} is outside"):
            matrix.rows(torch.tensor([0, row]))
    with pytest.raises(ValueError, match="each input once"):
        pack(library, replace(random_weights("gptq", 2, 16), order=torch.arange(1, 17)))


@pytest.mark.parametrize("form", ["bfloat16", "q4_k"])
@pytest.mark.parametrize("threads", [1, 5])
def test_the_number_of_threads_changes_nothing(library, form, threads, monkeypatch):
    matrix = pack(library, *(random_weights(form, 300, 64, seed=seed) for seed in range(3)))
    x, routes = torch.randn(70, 64), Routes(torch.randint(3, (70, 2)), 3)
    expected = matrix.multiply(x), matrix.multiply_routed(x, routes)
    monkeypatch.setattr(torch, "get_num_threads", lambda: threads)
    assert matrix.multiply(x).equal(expected[0])
    assert matrix.multiply_routed(x, routes).equal(expected[1])
