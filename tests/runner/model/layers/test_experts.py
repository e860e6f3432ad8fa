import pytest
import torch
from transformers import AutoConfig, AutoModelForCausalLM

from runner.model.layers.experts import expert_projections, expert_weights, packed_experts
from runner.model.layers.packer import Packer
from tests.weights import assert_near

SMALL = {
    "vocab_size": 64,
    "hidden_size": 64,
    "num_hidden_layers": 1,
    "intermediate_size": 48,
    "num_attention_heads": 2,
    "num_key_value_heads": 2,
    "num_experts_per_tok": 2,
    "pad_token_id": 0,
}
ROUTED = {"n_routed_experts": 4, "moe_intermediate_size": 48, "n_group": 1, "topk_group": 1}
FAMILIES = {
    "mixtral": {"num_local_experts": 4},
    "qwen3_moe": {"num_experts": 4, "moe_intermediate_size": 48},
    "granitemoe": {"num_local_experts": 4},
    "gpt_oss": {"num_local_experts": 4},
    "llama4_text": {"num_local_experts": 4, "intermediate_size_mlp": 48},
    "deepseek_v3": {**ROUTED, "first_k_dense_replace": 0, "q_lora_rank": 16, "kv_lora_rank": 16},
    "nemotron_h": {**ROUTED, "layers_block_type": ["moe"], "moe_shared_expert_intermediate_size": 48},
}


def block_of_experts(family):
    """A layer's router and experts, with weights large enough to reach gpt-oss's clamps."""
    torch.manual_seed(0)
    config = AutoConfig.for_model(family, **SMALL | FAMILIES[family])
    model = AutoModelForCausalLM.from_config(config, experts_implementation="eager").requires_grad_(False)
    [name] = [name for name, module in model.named_modules() if expert_projections(module)]
    block = model.get_submodule(name.rpartition(".")[0])
    for parameter in block.parameters():
        parameter.normal_(std=0.5)
    return block


def output(block, x):
    result = block(x)
    return result[0] if isinstance(result, tuple) else result


@pytest.mark.parametrize("family", FAMILIES)
@pytest.mark.parametrize(("quantization", "tolerance"), [("none", 1e-5), ("int8", 0.05)])
def test_packed_experts_compute_what_the_models_own_do(family, quantization, tolerance):
    block, packer = block_of_experts(family), Packer(torch.float32, native=True)
    own, x = block.experts, torch.randn(1, 9, 64)
    expected = output(block, x)
    stacks = [
        expert_weights(own, getattr(own, name), getattr(own, f"{name}_bias", None))
        for name in expert_projections(own)
    ]
    block.experts = packed_experts(own, *(packer.pack(stack, "cpu", quantization) for stack in stacks))
    assert not list(block.experts.parameters())
    assert_near(output(block, x), expected, tolerance)
    block.experts = own
    assert output(block, x).equal(expected)
