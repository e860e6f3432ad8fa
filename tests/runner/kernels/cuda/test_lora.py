"""Adapters' products in Triton's interpreter, compiled, and on a card."""

import pytest
import torch

from runner.kernels.lora import LoraStack, adapter_routes
from tests.runner.kernels.cuda.without_gpu import CAPABILITIES
from tests.runner.kernels.lora_cases import check_lora

pytest.importorskip("triton")


def check_kernels(device, dtype):
    from runner.kernels.cuda.lora import TritonLora

    check_lora(TritonLora(), 600, [136, 8], dtype, device)  # Some splits take a second turn.
    check_lora(
        TritonLora(), 130, [5, 3], dtype, device, cases=[[0] * 250 + [-1, 1, 2] * 4]
    )  # too many to split


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_interpreted_kernels_give_each_token_its_own_adapters_product(interpreted, dtype):
    interpreted(check_kernels, "cpu", dtype)


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16, torch.bfloat16])
def test_kernels_give_the_same_on_a_card(gpu, dtype):
    check_kernels("cuda", dtype)


def launch(dtype):
    from runner.kernels.cuda.lora import TritonLora

    for inputs, widths, count in ((256, [256, 64, 64], 5), (1024, [256], 1)):
        stack = LoraStack(inputs, widths, count=count, max_rank=32, dtype=dtype, device=torch.device("cpu"))
        for tokens in (1, 7, 16, 300):
            x, out = (torch.empty((tokens, width), dtype=dtype) for width in (inputs, stack.outputs))
            TritonLora().add(x, out, stack, adapter_routes(torch.zeros(tokens, dtype=torch.int64), count))


@pytest.mark.parametrize("capability", CAPABILITIES)
def test_each_compiles_once_for_few_tokens_and_once_for_many_and_stays_in_registers(compiled, capability):
    binaries = compiled(capability, launch, torch.bfloat16 if capability >= 80 else torch.float16)
    own = [(binary.name, binary.spilled_bytes) for binary in binaries if binary.name != "sort_pairs"]
    assert own == [("lora_expand", 0)] * 2 + [("lora_shrink", 0)] * 2
