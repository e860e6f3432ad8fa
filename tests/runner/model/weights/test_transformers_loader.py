import logging
import threading
from concurrent.futures import ThreadPoolExecutor

import torch
from transformers import LlamaForCausalLM, modeling_utils

from dev.card import Card
from runner import LoadOptions
from runner.checkpoint.contents import open_checkpoint
from runner.checkpoint.pretrained import quiet_libraries
from runner.model.memory.plan import plan_load
from runner.model.weights.network import load_network


def network(folder, **settings):
    options = LoadOptions(**settings)
    checkpoint = open_checkpoint(folder, options)
    plan = plan_load(checkpoint, options)
    return load_network(checkpoint, plan.packing, plan.device_map)


def process_settings():
    patched = (torch.nn.Module.register_parameter, torch.linspace, modeling_utils.caching_allocator_warmup)
    return (*patched, torch.get_default_dtype(), logging.getLogger("transformers").level)


def test_no_block_is_reserved_for_all_of_a_cards_weights(cards, tiny_model, monkeypatch):
    cards(Card())
    sizes, count = [], modeling_utils.get_total_byte_count
    monkeypatch.setattr(
        modeling_utils, "get_total_byte_count", lambda *given: sizes.append(count(*given)) or {}
    )
    model = network(tiny_model)
    assert (type(model), model.device.type, sizes) == (LlamaForCausalLM, "cuda", [])
    LlamaForCausalLM.from_pretrained(tiny_model, device_map={"": 0}, use_kernels=False)
    assert sizes, "which is what transformers does by itself"


def test_loads_at_once_leave_the_process_as_it_was(tiny_model):
    before, together = process_settings(), threading.Barrier(4)

    def load(dtype):
        with quiet_libraries():
            together.wait()
            return network(tiny_model, dtype=dtype, native_kernels="off")

    dtypes = ["bfloat16", "float16"] * 2
    with ThreadPoolExecutor(4) as pool:
        models = list(pool.map(load, dtypes))
    assert [{str(it.dtype) for it in model.parameters()} for model in models] == [
        {f"torch.{it}"} for it in dtypes
    ]
    assert process_settings() == before
