import pytest
import torch

from runner.kernels.weights import Weights
from tests.weights import FORMS, product, random_weights

CODES = torch.zeros(2, 64, dtype=torch.uint8)


def test_a_weight_is_its_scale_times_its_level_plus_its_offset():
    codes = torch.tensor([[0] * 16 + [15, 8]], dtype=torch.uint8)
    scales, offsets = torch.tensor([[2.0, 3.0]]), torch.tensor([[1.0, 0.5]])
    weights = Weights(codes, None, scales, offsets, bits=4, group=16, order=torch.arange(18).roll(2))
    assert weights.dense().tolist() == [[-15] * 14 + [21.5, 0.5, -15, -15]]
    table = Weights(codes, None, scales, bits=4, group=16, levels=torch.arange(16.0) ** 2)
    assert table.dense().tolist() == [[0] * 16 + [675, 192]]


@pytest.mark.parametrize("form", FORMS)
def test_outputs_can_be_parted_and_joined(form):
    weights = random_weights(form, 10, 160)
    parts = [weights.take_outputs(rows) for rows in (slice(4, 10), torch.arange(4))]
    x = torch.randn(3, 160)
    torch.testing.assert_close(product(Weights.join(parts), x), product(weights, x).roll(-4, 1))


@pytest.mark.parametrize("form", [form for form in FORMS if form != "gptq"])
def test_products_of_runs_of_inputs_add_up(form):
    weights, x = random_weights(form, 10, 304), torch.randn(3, 304)
    parts = [product(weights.take_inputs(a, b), x[:, a:b]) for a, b in ((0, 128), (128, 304))]
    torch.testing.assert_close(sum(parts), product(weights, x))


@pytest.mark.parametrize(
    ("make", "reason"),
    [
        (lambda: Weights(CODES), "without scales"),
        (lambda: Weights(CODES, scales=torch.ones(2, 3), group=32), r"scales of shape \(2, 3\)"),
        (lambda: Weights(CODES, scales=torch.ones(2, 8), group=8), "groups of 8"),
        (lambda: Weights(CODES, scales=torch.ones(2, 1), bits=1), "1 bits"),
        (lambda: random_weights("q4_0", 2, 64).take_inputs(0, 16), "not whole groups"),
        (lambda: random_weights("gptq", 2, 256).take_inputs(0, 128), "not whole groups"),
        (lambda: Weights.join([random_weights("gptq", 2, 256, seed=seed) for seed in (0, 1)]), "joined"),
    ],
)
def test_what_does_not_fit_together_is_refused(make, reason):
    with pytest.raises(ValueError, match=reason):
        make()
