"""Adapters' products on the CPU, natively and by torch."""

import pytest
import torch

from runner.kernels.cpu.lora import NativeLora
from runner.kernels.lora import LoraStack, ReferenceLora, adapter_routes
from tests.runner.kernels.lora_cases import check_lora


@pytest.mark.parametrize(("inputs", "outputs"), [(128, 192), (77, 91), (3, 1)])
def test_each_row_gets_its_own_adapters_product(library, inputs, outputs):
    check_lora(NativeLora(library), inputs, [outputs])


def test_the_reference_gives_each_part_of_a_merged_product_its_own():
    check_lora(ReferenceLora(), 77, [40, 8, 13])


def test_rows_that_are_not_the_routes_tokens_are_refused(library):
    stack = LoraStack(8, [4], count=1, max_rank=2, dtype=torch.float32, device=torch.device("cpu"))
    routes = adapter_routes(torch.zeros(2, dtype=torch.int64), 1)
    with pytest.raises(ValueError, match="for 2 tokens"):
        NativeLora(library).add(torch.ones(3, 8), torch.ones(3, 4), stack, routes)
