import pytest
import torch
from torch import nn

from runner.kernels.matrix import Routes
from runner.model.layers.packed import PackedModule
from runner.model.layers.packer import Packer
from tests.weights import FORMS, QUANTISED, assert_near, product, random_weights, routed_product


@pytest.fixture(params=[False, True], ids=["torch", "native"])
def packer(request):
    return Packer(torch.float32, native=request.param)


def held_bytes(matrix):
    return sum(buffer.nbytes for buffer in PackedModule(matrix).buffers())


@pytest.mark.parametrize("form", FORMS)
def test_a_matrix_computes_what_its_weights_stand_for(packer, form):
    weights, x = random_weights(form, 37, 203), torch.randn(2, 3, 203)
    matrix = packer.pack([weights], "cpu")
    assert_near(matrix.multiply(x), product(weights, x), 0.02)
    ids = torch.tensor([[36, 0, 5]])
    assert_near(matrix.rows(ids), weights.dense()[ids], 0.01)


@pytest.mark.parametrize("form", FORMS)
@pytest.mark.parametrize("rows", [5, 10], ids=["tokens", "pairs"])
def test_each_pair_is_multiplied_by_its_own_expert(packer, form, rows):
    stack = [random_weights(form, 37, 160, seed=seed) for seed in range(4)]
    x, choices = torch.randn(rows, 160), torch.tensor([[3, 0], [0, 1], [4, 3], [1, 0], [0, 4]])
    actual = packer.pack(stack, "cpu").multiply_routed(x, Routes(choices, 4))
    assert_near(actual, routed_product(stack, x, choices), 0.02)


@pytest.mark.parametrize("form", QUANTISED)
def test_packed_weights_are_little_larger_than_on_disk(packer, form):
    bits, *_, on_disk = QUANTISED[form]
    stack = [random_weights(form, 512, 1024, bias=False)] * 2
    held = held_bytes(packer.pack(stack, "cpu"))
    assert held <= {2: 1.55, 3: 1.2}.get(bits, 1.15) * 2 * 512 * 1024 * on_disk / 8
    assert packer.size([weights.to("meta") for weights in stack], "cpu") == pytest.approx(held, rel=0.001)


@pytest.mark.parametrize(
    ("quantization", "error"), [("none", 1e-5), ("int8", 0.02), ("int4", 0.13), ("nf4", 0.13)]
)
def test_weights_are_quantised_as_they_are_packed(packer, quantization, error):
    weights, x = random_weights("bfloat16", 256, 512), torch.randn(4, 512)
    matrix = packer.pack([weights], "cpu", quantization)
    assert_near(matrix.multiply(x), nn.functional.linear(x, weights.dense(), weights.bias), error)
    assert packer.size([weights.to("meta")], "cpu", quantization) == pytest.approx(
        held_bytes(matrix), rel=0.001
    )
