"""Experts that are packed for the CPU, rearranged and multiplied on a card."""

import pytest
import torch

from dev.card import Card
from runner.kernels.matrix import Routes
from runner.model.layers.packer import Packer
from tests.runner.kernels.cuda.without_gpu import CAPABILITIES
from tests.weights import FORMS, assert_near, random_weights, routed_product

pytest.importorskip("triton")


def packed_for_the_cpu(form, outputs=40, inputs=160, experts=3, seed=0):
    """By default its last panel and its last group are both short."""
    stack = [random_weights(form, outputs, inputs, seed=seed + expert) for expert in range(experts)]
    return stack, Packer(torch.float32, native=True).pack(stack, "cpu")


def rearranged(source, device):
    from runner.kernels.cuda.panels import PanelCopy

    copy = PanelCopy(source, torch.float32)
    copy.place(torch.empty(copy.size, dtype=torch.uint8, device=device))
    for first, chunk in zip((0, 2), source.memory.to(device).split(2 * source.layout.size), strict=False):
        copy.fill(first, chunk)
    return copy


def check_rows(device):
    for form in FORMS:
        _, source = packed_for_the_cpu(form)
        ids = torch.arange(source.count * source.outputs)
        assert_near(rearranged(source, device).rows(ids.to(device)), source.rows(ids), 1e-6)


def test_every_form_of_weights_is_rearranged_exactly(interpreted):
    interpreted(check_rows, "cpu")


@pytest.mark.gpu
def test_a_card_rearranges_every_form_of_weights_exactly():
    check_rows("cuda")


def rearrange(*forms):
    for form in forms:
        rearranged(packed_for_the_cpu(form, experts=1)[1], "cpu")


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_the_program_compiles(compiled, capability):
    forms, planes = (("q4_k", "q3_k", "q8_0"), 4) if capability == 86 else (("q4_k",), 1)
    binaries = compiled(capability, rearrange, *forms)
    assert [binary.name for binary in binaries] == ["panels_to_rows"] * planes
    assert not any(binary.spilled_bytes for binary in binaries)


def test_layers_of_several_kinds_take_turns_in_one_buffer(gpu, monkeypatch):
    from runner.kernels.cuda import visiting

    stacks, sources = zip(*map(packed_for_the_cpu, ("gptq", "bfloat16", "mxfp4")), strict=True)
    monkeypatch.setattr("runner.kernels.cpu.matrix._CHUNK_BYTES", 1)  # so the pinned buffers are reused
    buffer = visiting.SharedBuffer(
        sources, visiting.Uploader(sources, torch.device("cuda", 0)), torch.float16
    )
    x, choices = torch.randn(9, 160).half(), torch.randint(3, (9, 2))
    routes = Routes(choices.cuda(), 3)
    products = [buffer.multiply_routed(source, x.cuda(), routes) for source in sources]
    for stack, product in zip(stacks, products, strict=True):
        assert_near(product, routed_product(stack, x, choices), 3e-3)


def test_the_next_matrix_arrives_while_the_card_multiplies_the_last(cards):
    from runner.kernels.cuda.visiting import SharedBuffer, Uploader

    machine = cards(Card())
    _, source = packed_for_the_cpu("float16")
    uploader = Uploader([source], torch.device("cuda", 0))
    buffers = [SharedBuffer([source], uploader, torch.float16) for _ in range(2)]
    buffers[0].autotune({})
    buffers[1].autotune({})
    x, routes = torch.randn(9, 160).half().cuda(), Routes(torch.randint(3, (9, 2)).cuda(), 3)
    machine.duration = lambda name, _: 1000.0 * (name == "multiply_rows")
    for buffer in buffers:
        buffer.multiply_routed(source, x, routes)
    assert uploader.stream.queue.time < machine.now() + 500 < torch.cuda.current_stream().queue.time
