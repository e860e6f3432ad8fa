from concurrent.futures import ThreadPoolExecutor

import pytest
import torch

from runner.engine.layout import Held
from runner.engine.plan import Plan
from tests.runner.model.steps import (
    assert_step_matches,
    load,
    own_model,
    random_tokens,
    relative_error,
    span,
)
from tests.tiny import FALLBACK_FAMILIES, FAMILIES, save_tiny_model

A, B, C = random_tokens(70, seed=1), random_tokens(9, seed=2), random_tokens(35, seed=3)


def assert_mixed_steps_match(executor, model):
    assert_step_matches(executor, model, span(0, A, 0, 21, outputs=0))
    assert_step_matches(executor, model, span(0, A, 21, 67), span(1, B, 0, 6, outputs=6))
    assert_step_matches(executor, model, span(1, B, 6, 7), span(2, C, 0, 33), span(0, A, 67, 68))
    assert_step_matches(executor, model, span(0, A, 68, 69), span(1, B, 7, 8), span(2, C, 33, 34))
    assert_step_matches(executor, model, span(2, C, 34), span(1, B, 8, outputs=3, drafts=(7, 8)))


@pytest.mark.parametrize("kernels", ["off", "auto"])
@pytest.mark.parametrize("family", FAMILIES + FALLBACK_FAMILIES)
def test_chunked_and_mixed_steps_match_the_models_own_logits(tmp_path, family, kernels):
    loaded = load(save_tiny_model(tmp_path, family), native_kernels=kernels)
    assert loaded.info.paged == (family in FAMILIES)
    assert_mixed_steps_match(loaded.executor, own_model(tmp_path))


@pytest.mark.parametrize("family", ["llama", "gemma3", "gpt2", "jamba"])
def test_a_bfloat16_checkpoint_computes_exactly_as_its_float32_copy(tmp_path, family):
    own_model(save_tiny_model(tmp_path, family, hidden_size=96)).bfloat16().save_pretrained(tmp_path)
    loaded = load(tmp_path)
    assert loaded.info.dtype == "float32"
    assert_mixed_steps_match(loaded.executor, own_model(tmp_path))


@pytest.mark.parametrize("kernels", ["off", "auto"])
def test_a_layer_offloaded_to_disk_changes_nothing(tiny_model, kernels):
    resident = ("model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head")
    device_map = {**dict.fromkeys(resident, "cpu"), "model.layers.1": "disk"}
    loaded = load(tiny_model, device_map=device_map, native_kernels=kernels)
    assert loaded.info.paged
    assert loaded.info.device_map["disk"] == "layer 1"
    assert_mixed_steps_match(loaded.executor, own_model(tiny_model))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16"])
@pytest.mark.parametrize("family", ["llama", "bloom"])
def test_a_short_prompt_beside_a_long_one_in_half_precision_is_as_alone(tmp_path, family, dtype):
    loaded = load(save_tiny_model(tmp_path, family), dtype=dtype)
    assert (loaded.info.dtype, loaded.info.paged) == (dtype, family == "llama")
    short, long = random_tokens(4), random_tokens(301)
    for start, cut in ((0, 1), (None, 0)):  # the prompts, then one more token each
        spans = [
            span(key, tokens, len(tokens) - 1 if start is None else start, len(tokens) - cut)
            for key, tokens in enumerate((short, short, long))
        ]
        alone, together = (loaded.executor.forward(Plan(each)).logits for each in (spans[:1], spans[1:]))
        assert together.dtype == torch.float32
        assert together.isfinite().all()
        assert relative_error(together[0], alone[0]) < 0.05


@pytest.fixture(scope="module", params=["off", "auto"])
def executor(request, tiny_model):
    return load(tiny_model, native_kernels=request.param).executor


def test_copied_blocks_continue_a_sequence(executor, tiny_model):
    first, middle, last = span(0, C, 0, 20), span(1, C), span(2, C, 20)
    executor.forward(Plan([first]))
    old, between, new = (each.tables[0].blocks for each in (first, middle, last))
    pairs = [*zip(old, between, strict=True), *zip(between, new, strict=True)]
    executor.copy_blocks(pairs)
    assert_step_matches(executor, own_model(tiny_model), last)


def test_a_cache_read_from_one_kernel_continues_on_another(executor, tiny_model):
    source = load(tiny_model, native_kernels="off", block_size=8).executor
    source.forward(Plan([first := span(0, A, 0, 37)]))
    saved = source.read_cache(Held(37, first.tables))
    assert {name: tensor.shape for name, tensor in saved.items()} == {
        f"{kind}.{layer}": (37, 2, 16) for kind in ("keys", "values") for layer in (0, 1)
    }
    executor.write_cache(Held(37, (rest := span(3, A, 37)).tables), saved)
    assert_step_matches(executor, own_model(tiny_model), rest)


@pytest.mark.parametrize(
    "change",
    [{"values.1": torch.zeros(5, 2, 8)}, {"keys.2": torch.zeros(5, 2, 16)}, {"keys.1": torch.zeros(())}],
)
def test_a_cache_of_another_shape_is_refused_before_anything_is_written(executor, change):
    executor.forward(Plan([own := span(0, B)]))
    before = executor.read_cache(Held(5, own.tables))
    with pytest.raises(ValueError, match="layers and heads"):
        executor.write_cache(
            Held(5, own.tables), {name: tensor + 1 for name, tensor in before.items()} | change
        )
    torch.testing.assert_close(executor.read_cache(Held(5, own.tables)), before)


def test_another_thread_gets_the_thread_count_and_logits_that_it_may_edit(executor):
    def step():
        torch.set_num_threads(3)
        logits = executor.forward(Plan([span(0, B)])).logits.zero_()
        return torch.get_num_threads(), logits.requires_grad

    with ThreadPoolExecutor(1) as pool:
        assert pool.submit(step).result() == (1, False)
