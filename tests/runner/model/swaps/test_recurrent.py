"""The swaps for recurrent layers, as a pipeline on a card makes them."""

from collections import Counter

import pytest
import torch
from torch.nn.functional import softplus

from dev.card import Card
from dev.card.stand_ins import STAND_INS
from runner import LLMPipeline
from runner.engine.plan import Plan, Span
from runner.model.paged.executor import PagedExecutor
from runner.model.probe import spread
from runner.model.swaps.lazy import Lazy
from tests import tiny
from tests.oracle import TINY_TOKENS, Oracle, greedy, runtime_of, tiny_prompt

SMALL = {"max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 64}
FUSED = {"fused gated norm", "fused gates"}
# As in the real models, the narrow projections have outputs enough to be merged with the wide ones.
HEADS = {"linear_num_key_heads": 4, "linear_num_value_heads": 8, "linear_value_head_dim": 16}
KIMI = {
    **tiny._LATENT,
    "v_head_dim": 12,
    "q_lora_rank": None,
    "layer_types": ["linear_attention", "full_attention"],
    "linear_head_dim": 16,
    "linear_num_heads": 2,
    "num_local_experts": 4,
}


def saved(folder, family, monkeypatch):
    monkeypatch.setitem(tiny._CONFIGS, "kimi_linear", ("kimi_linear", KIMI))
    return tiny.save_tiny_model(folder, family, **HEADS if family.startswith("qwen") else {})


def launches_in(mixer, llm, machine):
    """What the module launches in a step of two streams."""
    served, counts = runtime_of(llm).model.executor, Counter()
    eager = PagedExecutor(served.model, served.cache, served.threads)
    module = served.model.model.layers[0].get_submodule(mixer)
    module.register_forward_pre_hook(lambda *_: counts.subtract(machine.launches))
    module.register_forward_hook(lambda *_: counts.update(machine.launches))
    eager.forward(Plan([spread(Span.of(key, [5], 0, 1, [key], 1), served.cache.layout) for key in range(2)]))
    return +counts


@pytest.mark.parametrize(
    ("family", "mixer", "most"),
    [("qwen3_5", "linear_attn", 6), ("qwen3_next", "linear_attn", 10), ("granite4", "mamba", 11)],
)
def test_a_recurrent_layers_decode_step_takes_few_launches(cards, tmp_path, monkeypatch, family, mixer, most):
    model, machine = saved(tmp_path, family, monkeypatch), cards(Card())
    with LLMPipeline(model, **SMALL) as llm:
        assert llm.info.dtype == "bfloat16"
        launches = launches_in(mixer, llm, machine)
    assert launches["mm"] == 2
    assert launches.total() <= most, launches


@pytest.mark.parametrize("family", ["nemotron_h", "kimi_linear"])
def test_fused_layers_match_generate(gpu, tmp_path, monkeypatch, family):
    oracle, prompt = Oracle(saved(tmp_path, family, monkeypatch)), tiny_prompt(40)
    with LLMPipeline(tmp_path, dtype="float32", **SMALL) as llm:
        assert set(llm.info.kernels) >= FUSED
        reply = llm.generate(prompt, greedy(6))
    assert reply.token_ids == oracle.generate(prompt, 6, TINY_TOKENS)


def test_gates_that_come_out_wrong_are_left_to_the_model(cards, tmp_path, monkeypatch):
    oracle, prompt = Oracle(saved(tmp_path, "qwen3_5", monkeypatch)), tiny_prompt(20)
    monkeypatch.setitem(STAND_INS, "scan_gates", lambda steps, beta, **_: (steps.fill_(-1), beta.fill_(1)))
    cards(Card())
    with LLMPipeline(tmp_path, dtype="float32", **SMALL) as llm:
        assert FUSED & set(llm.info.kernels) == {"fused gated norm"}
        reply = llm.generate(prompt, greedy(6))
    assert reply.token_ids == oracle.generate(prompt, 6, TINY_TOKENS)


@pytest.mark.parametrize(
    "use",
    [
        lambda x, row: -row.float().exp() * softplus(x.float() + row) * 2,
        lambda x, row: softplus(x, beta=3) + torch.sigmoid(x),
        lambda x, row: x.sigmoid().reshape(6, 2) + row[:2],
        lambda x, row: x.reshape(1, 6, 2).exp().transpose(1, 2),
        lambda x, row: x.reshape(-1).add_(1).sigmoid(),
        lambda x, row: torch.cat(torch.tensor_split(x.float().exp(), [3], dim=1), dim=1),
        lambda x, row: torch.tensor_split(x.exp(), [1], dim=1)[1],
        lambda x, row: torch.cat([x.view(1, 3, 2, 2).split([1, 1], dim=3)[1].reshape(6).neg()]),
    ],
)
def test_a_lazy_tensor_gives_the_same_result_whatever_is_done_with_it(use):
    def inputs():
        torch.manual_seed(0)
        return torch.randn(1, 3, 8).half()[..., :4], torch.randn(4).half()

    expected, actual = use(*inputs()), use(*map(Lazy.of, inputs()))
    assert (actual.shape, actual.dtype) == (expected.shape, expected.dtype)
    assert actual.equal(expected)
