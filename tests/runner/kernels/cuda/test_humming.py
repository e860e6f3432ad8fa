"""Our weights in Humming's form: with its stand-in on a simulated card, and with itself on a real one."""

from dataclasses import replace

import pytest
import torch

from runner.kernels.matrix import Routes, RowMatrix
from tests.weights import QUANTISED, assert_near, product, random_weights, routed_product

pytest.importorskip("triton")

from runner.kernels.capture import GraphRecorder
from runner.kernels.cuda.humming_form import form_of
from runner.kernels.cuda.humming_matrix import HummingKernels, HummingMatrix, import_humming

TOLERANCES = {torch.float16: 4e-3, torch.bfloat16: 2e-2}
FORMS = [form for form in QUANTISED if form != "nf4"]
SHAPE = (72, 384)  # which Humming must pad


def on_card(stack, dtype):
    return RowMatrix(stack, torch.device("cuda", 0), dtype)


def held_by_humming(stack, dtype, row_counts=(8, 256)):
    source = on_card(stack, dtype)
    return HummingMatrix(
        HummingKernels(import_humming(), form_of(source), source.values.device, row_counts), source
    )


def assert_products_match(weights, dtype, spread=1):
    matrix = held_by_humming([weights], dtype)
    for rows in (1, 9, 300):
        x = (spread * torch.randn(1, rows, weights.inputs)).to(dtype)
        assert_near(matrix.multiply(x.cuda()), product(weights, x), TOLERANCES[dtype])
    return matrix


def with_whole_offsets(weights):
    """As AWQ and GPTQ store them."""
    zero_points = torch.randint(2**weights.bits, weights.scales.shape)
    return replace(weights, offsets=(2 ** (weights.bits - 1) - zero_points) * weights.scales.float())


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_the_dense_product_and_its_rows(humming, form):
    weights, ids = random_weights(form, *SHAPE), torch.tensor([[71, 0, 5]])
    matrix = assert_products_match(weights, torch.float16)
    assert_near(matrix.rows(ids.cuda()), weights.dense()[ids], TOLERANCES[torch.float16])


@pytest.mark.parametrize("form", FORMS)
def test_each_form_gives_each_pair_its_own_expert_or_zeros(humming, form):
    stack = [random_weights(form, *SHAPE, seed=seed) for seed in range(3)]
    matrix = held_by_humming(stack, torch.bfloat16)
    for tokens, rows in ((1, 1), (4, 8), (5, 5), (150, 300)):  # a row for each token, or for each pair
        choices, x = torch.randint(4, (tokens, 2)), torch.randn(rows, SHAPE[1]).bfloat16()
        actual = matrix.multiply_routed(x.cuda(), Routes(choices.cuda(), 3))
        assert_near(actual, routed_product(stack, x, choices), TOLERANCES[torch.bfloat16])


@pytest.mark.parametrize("form", ["q3_k", "q4_0", "q8_0"])
def test_offsets_of_whole_steps_become_integer_zero_points(humming, form):
    weights = with_whole_offsets(random_weights(form, 96, 256))
    weights.scales[0, 0] = weights.offsets[0, 0] = 0
    assert form_of(on_card([weights], torch.bfloat16)).zero_points == "integer"
    assert_products_match(weights, torch.bfloat16)
    symmetric = replace(weights, offsets=0 * weights.offsets)
    assert form_of(on_card([symmetric], torch.bfloat16)).zero_points == "none"


@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
def test_a_group_with_an_offset_and_no_scale_keeps_its_weights(humming, dtype):
    weights = random_weights("q4_k", *SHAPE, bias=False)
    weights.scales[:, ::2] = weights.scales[3] = 0
    weights.offsets[:, 0] = 0
    assert_products_match(weights, dtype)


def test_mxfp4s_scales_take_a_byte_each(humming):
    weights = random_weights("mxfp4", *SHAPE)
    weights = replace(weights, scales=weights.scales.abs().log2().round().exp2())
    assert assert_products_match(weights, torch.bfloat16).weight_scale.dtype == torch.float8_e8m0fnu


def test_large_inputs_do_not_overflow_float16_before_a_rows_only_scale(humming):
    assert_products_match(random_weights("int8", *SHAPE), torch.float16, spread=200)


def test_inputs_may_be_strided_unaligned_or_none(humming):
    weights, x = random_weights("q4_0", *SHAPE), torch.randn(2, 400).half()
    matrix = held_by_humming([weights], torch.float16)
    for rows in (2, 1, 0):
        assert_near(matrix.multiply(x.cuda()[:rows, 3:387]), product(weights, x[:rows, 3:387]), 4e-3)


@pytest.mark.parametrize(
    ("form", "shape", "dtype"),
    [
        ("nf4", SHAPE, torch.float16),
        ("float16", SHAPE, torch.float16),
        ("q4_0", SHAPE, torch.float32),
        ("q4_0", (20, 128), torch.float16),
        ("gptq", (64, 192), torch.float16),
        ("int8", (64, 36), torch.bfloat16),
    ],
    ids=["a table", "plain", "float32", "odd outputs", "a short last group", "odd inputs"],
)
def test_what_humming_cannot_hold_has_no_form(gpu, form, shape, dtype):
    assert form_of(on_card([random_weights(form, *shape)], dtype)) is None


@pytest.mark.parametrize("tokens", [3, 200])
def test_a_graph_replays_new_routes_and_a_padding_row_harms_no_other(humming, tokens):
    stack = [random_weights("q4_0", *SHAPE, seed=seed) for seed in range(3)]
    matrix = held_by_humming(stack, torch.bfloat16)
    x = torch.zeros((tokens, SHAPE[1]), dtype=torch.bfloat16, device="cuda")
    choices = torch.zeros((tokens, 2), dtype=torch.int64, device="cuda")
    results = []
    replay = GraphRecorder(x.device)(lambda: results.append(matrix.multiply_routed(x, Routes(choices, 3))))
    given, chosen = torch.randn(tokens, SHAPE[1]).bfloat16(), torch.randint(3, (tokens, 2))
    given[-1] = torch.finfo(torch.bfloat16).max
    x.copy_(given)
    choices.copy_(chosen)
    replay()
    assert_near(results[-1][:-2], routed_product(stack, given[:-1], chosen[:-1]), 2e-2)


@pytest.mark.parametrize(
    ("name", "change"),
    [
        ("inputs", lambda x: x.new_zeros(x.numel() + 1)[1:].view(x.shape)),
        ("inputs", lambda x: x.bfloat16()),
        ("weight", lambda x: x.T.contiguous()),
        ("weight_scale", lambda x: x[:, : SHAPE[0]].contiguous()),
        ("bias", lambda x: x.repeat(2)[::2]),
    ],
    ids=["unaligned", "type", "shape", "unpadded", "strided"],
)
def test_the_launcher_refuses_a_tensor_that_its_kernel_cannot_take(humming, monkeypatch, name, change):
    matrix, ops = (
        held_by_humming([random_weights("q4_0", *SHAPE)], torch.float16),
        import_humming().ops,
    )
    launch = ops.launch_kernel
    monkeypatch.setattr(ops, "launch_kernel", lambda **given: launch(**given | {name: change(given[name])}))
    with pytest.raises(RuntimeError):
        matrix.multiply(torch.zeros((2, SHAPE[1]), dtype=torch.float16, device="cuda"))
