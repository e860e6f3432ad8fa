import pytest
import torch

from dev.card import Card
from runner.kernels.matrix import Routes, RowMatrix
from runner.kernels.timing import gathered_trials
from runner.model.layers.packer import Packer
from tests.runner.kernels.cuda.without_gpu import CAPABILITIES, SHARED_BYTES
from tests.weights import QUANTISED, assert_near, product, random_weights, routed_product

pytest.importorskip("triton")

TOLERANCES = {torch.float32: 1e-5, torch.float16: 3e-3, torch.bfloat16: 2e-2}
# Between them they take every branch of the programs.
BRANCHES = ("gptq", "q3_k", "q6_k", "int8", "fp8", "nf4")
CHOICES = torch.tensor([[2, 0], [3, 2], [0, 3], *[[2, 2]] * 8])  # none for expert 1; 3 is no expert


def untuned(stack, device, dtype):
    from runner.kernels.cuda.matrix import TritonMatrix

    return TritonMatrix(stack, torch.device(device), dtype)


def every_config(matrix, generation=None):
    from runner.kernels.cuda.matrix import CANDIDATES

    generation = generation or (torch.cuda.get_device_capability()[0] if matrix.values.is_cuda else 8)
    return [
        config for config in dict.fromkeys(sum(CANDIDATES.values(), ())) if matrix.allows(config, generation)
    ]


def check_products(form, dtype, device="cpu", shape=(13, 299), rows=2):
    weights = random_weights(form, *shape)
    matrix, x = untuned([weights], device, dtype), torch.randn(1, rows, shape[1]).to(dtype)
    for config in every_config(matrix):
        assert_near(matrix.run(config, x.to(device)), product(weights, x), TOLERANCES[dtype])
    ids = torch.tensor([[12, 0, 5]])
    matrix.configs = {1: every_config(matrix)[0]}
    assert_near(matrix.rows(ids.to(device)), weights.dense()[ids], TOLERANCES[dtype])


def check_experts(form, dtype, device="cpu", shape=(8, 48)):
    stack = [random_weights(form, *shape, seed=seed) for seed in range(3)]
    matrix, routes = untuned(stack, device, dtype), Routes(CHOICES.to(device), 3)
    for index, config in enumerate(every_config(matrix)):
        x = torch.randn(len(CHOICES) * (1 + index % 2), shape[1]).to(dtype)  # for each token, or each pair
        assert_near(
            matrix.run(config, x.to(device), routes), routed_product(stack, x, CHOICES), TOLERANCES[dtype]
        )


@pytest.mark.parametrize("form", BRANCHES)
def test_every_interpreted_config_gives_the_dense_product(interpreted, form):
    interpreted(check_products, form, torch.float16 if form == "gptq" else torch.float32)


@pytest.mark.parametrize("form", ["float16", "gptq"])
def test_every_interpreted_config_gives_each_pair_its_own_expert(interpreted, form):
    interpreted(check_experts, form, torch.float16 if form == "float16" else torch.float32)


@pytest.mark.gpu
@pytest.mark.parametrize("dtype", TOLERANCES, ids=str)
@pytest.mark.parametrize("form", QUANTISED)
def test_every_config_gives_the_dense_product_on_a_gpu(form, dtype):
    check_products(form, dtype, "cuda")
    check_products(form, dtype, "cuda", (1024, 4096), rows=150)


@pytest.mark.gpu
@pytest.mark.parametrize("form", ["bfloat16", "mxfp4", "gptq"])
def test_every_config_gives_each_pair_its_own_expert_on_a_gpu(form):
    check_experts(form, torch.bfloat16, "cuda", (200, 1024))


def test_hopper_also_tries_torchs_grouped_product(cards):
    machine = cards(Card(capability=(9, 0)))
    check_experts("bfloat16", torch.bfloat16, "cuda")
    assert machine.launches["_grouped_mm"] == 1


def launch(cases, generation):
    """A case is a form, a count of experts and a config's number. No count of rows needs another binary."""
    dtype = torch.bfloat16 if generation >= 8 else torch.float16
    for form, experts, number in cases:
        matrix = untuned([random_weights(form, 64, 1024, bias=False)] * experts, "cpu", dtype)
        for rows in (1, 8, 11):
            routes = Routes(CHOICES[:rows], experts) if experts > 1 else None
            matrix.run(every_config(matrix, generation)[number], torch.zeros(rows, 1024, dtype=dtype), routes)


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_programs_compile_and_fit_the_card(compiled, capability):
    cases = [("nf4", 1, 0), ("q5_k", 1, 2), ("fp8", 1, 3 if capability < 80 else 4), ("q4_k", 4, 2)]
    binaries = compiled(capability, launch, cases, capability // 10)
    names = ["dequantise_rows", *["multiply_rows"] * 3, "sort_pairs"]
    assert [binary.name for binary in binaries] == names
    assert max(binary.shared_bytes for binary in binaries) <= SHARED_BYTES[capability]
    assert not any(binary.spilled_bytes for binary in binaries)
    assert sum(binary.loads_ahead for binary in binaries) == (2 if capability >= 80 else 0)


def packed_on_a_card(form, experts=1, quantization="none", known=None):
    stack = [random_weights(form, 48, 128, seed=seed) for seed in range(experts)]
    matrix = Packer(torch.float16, native=True).pack(stack, 0, quantization)
    return stack, matrix.autotune({} if known is None else known)


@pytest.mark.parametrize(("form", "experts"), [("gptq", 1), ("fp8", 1), ("float16", 3), ("gptq", 3)])
@pytest.mark.parametrize("tokens", [1, 11, 2048])
def test_a_graph_replays_the_product_with_new_inputs_and_choices(gpu, form, experts, tokens):
    from runner.kernels.capture import GraphRecorder

    stack, matrix = packed_on_a_card(form, experts)
    x = torch.zeros((tokens, 128), dtype=torch.float16, device="cuda")
    choices = torch.zeros((tokens, 2), dtype=torch.int64, device="cuda")
    results = []
    replay = GraphRecorder(x.device)(
        lambda: results.append(
            matrix.multiply_routed(x, Routes(choices, 3)) if experts > 1 else matrix.multiply(x)
        )
    )
    x.copy_(given := torch.randn(tokens, 128).half())
    choices.copy_(chosen := CHOICES[torch.arange(tokens) % len(CHOICES)])
    expected = routed_product(stack, given, chosen) if experts > 1 else product(stack[0], given)
    replay()
    assert_near(results[-1], expected, 3e-3)


@pytest.mark.parametrize("quantization", ["int8", "nf4", "int4"])
def test_a_card_quantises_as_the_cpu_does(gpu, quantization):
    stack, matrix = packed_on_a_card("float16", quantization=quantization)
    expected = RowMatrix(stack, torch.device("cpu"), torch.float32, quantization).rows(torch.arange(48))
    assert_near(matrix.rows(torch.arange(48, device="cuda")), expected, 0.03)


def test_a_shape_is_tried_once_and_the_faster_config_is_kept(cards):
    from runner.kernels.cuda.matrix import DEQUANTISED, Tiling

    machine, known = cards(Card(), timed=True), {}
    machine.duration = lambda name, _: 1e-3 if name == "multiply_rows" else 1e-6
    with gathered_trials() as trials:
        assert packed_on_a_card("q4_0", known=known)[1].configs[16] == DEQUANTISED
        timed = sum(bool(trial.seconds) for trial in trials)
        packed_on_a_card("q4_0", known=known)
    assert sum(bool(trial.seconds) for trial in trials) == timed > 0
    machine.duration = lambda name, _: 1e-3 if name == "dequantise_rows" else 1e-6
    assert all(isinstance(config, Tiling) for config in packed_on_a_card("q4_0")[1].configs.values())


def test_torch_multiplies_where_the_programs_are_wrong(cards, monkeypatch, caplog):
    from dev.card.stand_ins import STAND_INS

    cards(Card())
    for name in ("multiply_rows", "dequantise_rows"):
        monkeypatch.setitem(STAND_INS, name, lambda out, **_: out.zero_())
    [weights], matrix = packed_on_a_card("q4_0")
    x = torch.randn(2, 128).half()
    assert_near(matrix.multiply(x.cuda()), product(weights, x), 3e-3)
    assert "Running without Triton's" in caplog.text


def test_cublas_is_given_whole_multiples_of_128_rows(cards, monkeypatch):
    from runner.kernels.cuda import matrix

    machine, heights = cards(Card()), []
    monkeypatch.setattr(matrix, "_DEQUANTISED_WEIGHTS", 300 * 128)
    weights, x = random_weights("q4_0", 640, 128, bias=False), torch.randn(2, 128).half()
    packed = untuned([weights], "cuda", torch.float16)
    machine.duration = lambda name, arguments: (name == "mm" and heights.append(arguments[1].shape[1])) or 0
    assert_near(packed.run(matrix.DEQUANTISED, x.cuda()), product(weights, x), 3e-3)
    assert heights == [256, 256, 128]


def test_merged_matrices_share_their_memory_with_the_parts(gpu):
    packer, x = Packer(torch.float16, native=True), torch.randn(2, 128).half()
    parts = [random_weights("q5_k", outputs, 128) for outputs in (48, 16)]
    first, second = (packer.pack([weights], 0) for weights in parts)
    whole = first.merge([second])
    assert_near(whole.multiply(x.cuda()), torch.cat([product(it, x) for it in parts], dim=1), 3e-3)
    assert_near(second.multiply(x.cuda()), product(parts[1], x), 3e-3)
    assert whole.values[48:].data_ptr() == second.values.data_ptr()
    assert first.merge([packer.pack([random_weights("q4_0", 16, 128)], 0)]) is None
