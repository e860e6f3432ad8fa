import inspect
import sys
from importlib import import_module
from types import SimpleNamespace

import pytest
import torch
from transformers import AutoModelForCausalLM
from transformers.integrations.hub_kernels import use_kernel_func_from_hub_with_fallback

from dev.card import Card
from runner import LLMPipeline
from runner.model.layers.rebind import _local_function
from tests.oracle import TINY_TOKENS, Oracle, greedy, tiny_prompt
from tests.tiny import save_tiny_model


def install(monkeypatch, family, name, package, exported):
    """As if the package had been there when transformers' file was imported. Returns its calls."""
    file, calls = import_module(f"transformers.models.{family}.modeling_{family}"), []

    def kernel(*args, **_):
        calls.append(name)
        raise RuntimeError(f"{package} was called")

    exports = SimpleNamespace(**{exported: kernel})
    exports.ops = exports.gated_delta_rule = exports
    monkeypatch.setitem(sys.modules, package, exports)
    own = inspect.unwrap(_local_function(vars(file), name))
    monkeypatch.setattr(file, name, use_kernel_func_from_hub_with_fallback(exported, package)(own))
    return calls


@pytest.mark.parametrize(
    ("family", "function"),
    [
        ("qwen3_next", ("torch_chunk_gated_delta_rule", "fla", "chunk_gated_delta_rule")),
        ("jamba", ("causal_conv1d_update", "causal_conv1d", "causal_conv1d_update")),
    ],
    ids=["the probe's reference", "the fallback"],
)
def test_an_installed_package_is_called_by_other_models_but_not_by_ours(
    cards, tmp_path, monkeypatch, family, function
):
    prompt = tiny_prompt(9)
    expected = Oracle(save_tiny_model(tmp_path, family)).generate(prompt, 4, TINY_TOKENS)
    calls = install(monkeypatch, family, *function)
    cards(Card())
    small = {"max_num_seqs": 2, "max_num_batched_tokens": 16, "max_model_len": 64}
    with LLMPipeline(tmp_path, dtype="float32", **small) as llm:
        assert llm.info.paged == (family != "jamba")
        assert (llm.generate(prompt, greedy(4)).token_ids, calls) == (expected, [])
        other = AutoModelForCausalLM.from_pretrained(tmp_path).to("cuda")
        with pytest.raises(RuntimeError, match="was called"):
            other.generate(torch.tensor([prompt], device="cuda"), max_new_tokens=2, min_new_tokens=2)
