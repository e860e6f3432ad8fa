"""Adapters come and go while the model serves, and each keeps its cache blocks and its states to itself."""

import shutil
import threading
from contextlib import contextmanager
from dataclasses import replace

import pytest
import torch
from safetensors.torch import load_file

from dev.card import Card
from runner import InvalidRequestError, LLMPipeline, LoadOptions, ModelLoadError, Reply, StateError
from runner.model.local import plan_whole
from tests.adapters import GREEDY, PROMPT, error

ROOM = {"enable_lora": True, "max_loras": 2, "max_lora_rank": 17}
SMALL = {"max_num_seqs": 8, "kv_cache_bytes": 2**22, "dtype": "float32"}


@pytest.fixture
def llm(tiny_model):
    with LLMPipeline(tiny_model, **ROOM, **SMALL) as llm:
        yield llm


@contextmanager
def paused(llm):
    """No request can end inside the block."""
    resumed = threading.Event()
    llm._lease.runtime.engine.loop.post(resumed.wait)
    try:
        yield
    finally:
        resumed.set()


def test_requests_finish_on_the_adapter_that_they_began_with(llm, four):
    modules, models = four
    llm.load_adapter("a", modules["all"])
    params = replace(GREEDY, n=2)
    with paused(llm):
        first, waiting = llm.stream(PROMPT, params, adapter="a"), llm.prepare(PROMPT, GREEDY, adapter="a")
        llm.load_adapter("a", modules["wide"], replace=True)
        second = llm.stream(PROMPT, params, adapter="a")
        llm.unload_adapter("a")
        llm.load_adapter("b", modules["one"])
    for stream, name in ((llm.submit(waiting), "all"), (first, "all"), (second, "wide")):
        assert all(error(models[name], PROMPT, it) < 1e-4 for it in Reply.from_chunks(stream).choices)
    assert llm.adapters == ("b",)
    with pytest.raises(InvalidRequestError, match="no adapter named 'a'"):
        llm.generate(PROMPT, adapter="a")


def test_blocks_are_shared_by_content_and_never_by_name(llm, four, tmp_path):
    modules, models = four

    def cached(name, expected):
        reply = llm.generate(PROMPT, GREEDY, adapter=name)
        assert error(models[expected], PROMPT, reply.choices[0]) < 1e-4
        return reply.usage.cached_tokens

    llm.load_adapter("a", modules["wide"])
    assert [cached(None, None), cached("a", "wide"), cached("a", "wide")] == [0, 0, 32]
    for other in ("all", "one", "query"):  # The last takes the first one's index, with fewer layers.
        llm.load_adapter("a", modules[other], replace=True)
        assert cached("a", other) == 0
    copy = shutil.copytree(modules["wide"], tmp_path / "copy")
    torch.save(load_file(copy / "adapter_model.safetensors"), copy / "adapter_model.bin")
    (copy / "adapter_model.safetensors").unlink()
    llm.load_adapter("b", copy)
    assert cached("b", "wide") == 32


def test_room_is_bounded_and_is_given_back_once_nothing_uses_it(llm, four, tmp_path):
    modules, models = four
    llm.load_adapter("a", modules["all"])
    llm.load_adapter("b", modules["wide"])
    with pytest.raises(ModelLoadError, match=r"'c': MAX_LORAS \(2\) are loaded"):
        llm.load_adapter("c", modules["one"])
    with pytest.raises(ModelLoadError, match="'a': one of that name is loaded"):
        llm.load_adapter("a", modules["one"])

    late, context, slot = llm.prepare(PROMPT, adapter="a"), llm.context(adapter="a"), llm.slot()
    slot.assign(llm.stream(PROMPT, GREEDY, adapter="a"))
    with paused(llm):
        stream = llm.stream(PROMPT, GREEDY, adapter="b")
        llm.load_adapter("a", modules["one"], replace=True)
        llm.unload_adapter("b")
        with pytest.raises(ModelLoadError, match="still use the adapters that were unloaded"):
            llm.load_adapter("c", modules["query"])
    assert error(models["wide"], PROMPT, Reply.from_chunks(stream).choices[0]) < 1e-4
    assert error(models["all"], PROMPT, context.generate(PROMPT, GREEDY).choices[0]) < 1e-4

    context.close()
    llm.load_adapter("c", modules["query"])
    with pytest.raises(InvalidRequestError, match="has been unloaded"):
        llm.submit(late)
    with pytest.raises(StateError, match="has been unloaded"):
        slot.save(tmp_path / "state")


def test_a_context_keeps_its_adapter_through_every_call(llm, four):
    modules, models = four
    llm.load_adapter("a", modules["all"])
    with llm.context(adapter="a") as context:
        context.generate([{"role": "user", "content": "Hello"}], GREEDY)
        context.truncate(5)
        context.eval(PROMPT)
        with context.fork() as fork:
            fork.eval([7])
            assert fork.logits.allclose(models["all"](torch.tensor([fork.tokens])).logits[0, -1], atol=1e-4)
        context.reset()
        assert error(models["all"], PROMPT, context.generate(PROMPT, GREEDY).choices[0]) < 1e-4


def test_a_state_opens_only_with_the_adapter_that_it_was_saved_with(llm, tiny_model, four, tmp_path):
    modules, models = four
    llm.load_adapter("a", modules["all"])
    states = {}
    for name in (None, "a"):
        with llm.context(adapter=name) as context:
            context.eval(PROMPT)
            states[name] = context.save_state()
    (tmp_path / "state").write_bytes(states["a"])

    renamed = {"a": modules["one"], "b": modules["all"]}
    with LLMPipeline(tiny_model, lora_modules=renamed, **SMALL) as other:
        for name, state in ((None, states["a"]), ("a", states["a"]), ("b", states[None])):
            with other.context(adapter=name) as context, pytest.raises(StateError, match="different adapter"):
                context.load_state(state)
        slot = other.slot()
        slot.restore(tmp_path / "state")
        assert other.generate(PROMPT, GREEDY, adapter="b").usage.cached_tokens == 32
        assert other.generate(PROMPT, GREEDY).usage.cached_tokens == 0
        slot.erase()
        assert other.generate(PROMPT, GREEDY, adapter="b").usage.cached_tokens == 0
        for name, saved, model in ((None, None, None), ("b", "a", "all")):
            with other.context(adapter=name) as context:
                context.load_state(states[saved])
                assert error(models[model], PROMPT, context.generate(params=GREEDY).choices[0]) < 1e-4
        other.unload_adapter("b")
        with pytest.raises(StateError, match="different adapter"):
            slot.restore(tmp_path / "state")


def test_a_step_without_adapters_launches_nothing_more_and_one_with_them_is_one_graph(
    cards, tiny_model, four
):
    machine, recorded = cards(Card()), []
    machine.hollow = lambda launches: recorded.append([launch.name for launch in launches])

    def last_step(llm, **choice):
        machine.launches.clear()
        llm.generate(PROMPT[:5], GREEDY, **choice)
        assert not any("lora" in name for name in machine.launches)
        return recorded[-1]

    options = SMALL | {"max_num_batched_tokens": 32, "max_model_len": 64, "speculation": "off"}
    with LLMPipeline(tiny_model, **options) as llm:
        plain = last_step(llm)
    with LLMPipeline(tiny_model, lora_modules={"a": four[0]["all"]}, **options) as llm:
        assert last_step(llm) == plain
        adapted = last_step(llm, adapter="a")
    products = 2 * 4  # layers, each with merged Q, K and V, and merged gate and up
    assert [adapted.count(name) for name in ("sort_pairs", "lora_shrink", "lora_expand")] == [
        1,
        products,
        products,
    ]
    assert len(adapted) == len(plain) + 2 * products + 2


def test_the_plan_sets_aside_the_room_that_is_then_taken(llm, tiny_llm, tiny_model):
    room = llm.info.weight_bytes - tiny_llm.info.weight_bytes
    rank_row = 2 * (64 + 64) + 2 * (64 + 32) + 3 * (64 + 128)  # Q and O; K and V; the MLP
    assert room == 3 * 2 * 17 * rank_row * 4  # adapters, layers, rank, and bytes
    plans = (plan_whole(tiny_model, LoadOptions(**options))[1] for options in (ROOM, {}))
    with_room, without = (plan.forecast.weights.total() for plan in plans)
    assert with_room - without == room
