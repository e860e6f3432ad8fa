import logging
import random

import pytest
import torch
from accelerate import cpu_offload

from dev.card import Card
from runner.engine.plan import Span
from runner.kernels.capture import GraphRecorder
from runner.kernels.cuda import attention_kernel
from runner.model.graphs.buckets import DECODE_TOKENS, MIXED_TOKENS, Buckets, GraphLimits
from runner.model.graphs.executor import GraphExecutor
from runner.model.graphs.recording import graph_limits, with_graphs
from tests.runner.model.paged_model import BLOCK_SIZE, CONTEXT, paged_model
from tests.runner.model.steps import forward
from tests.tiny import save_tiny_model


@pytest.fixture(autouse=True)
def _one_thread(_restore_threads):
    """On a busy machine, threads that wait for each other make these tiny operations twenty times slower."""
    torch.set_num_threads(1)


def steps(guesses):
    """Five prompts, then decoding across block boundaries, as sequences guess and leave."""
    draw = random.Random(0)
    each = CONTEXT // BLOCK_SIZE
    tokens = [draw.choices(range(256), k=CONTEXT) for _ in range(5)]
    spans = [
        Span.of(key, tokens[key], 0, size, list(range(key * each, (key + 1) * each)), 1)
        for key, size in enumerate((3, 30, 8, 17, 2))
    ]
    yield spans
    for live, drafts in [(5, ()), (5, ()), (5, (9, 8, 7)), (3, ()), (3, ()), (1, ()), (1, (4,))]:
        drafts = drafts if guesses else ()
        spans = [
            Span.of(
                it.key, tokens[it.key], it.stop, it.stop + 1, it.tables[0].blocks, 1 + len(drafts), drafts
            )
            for it in spans[:live]
        ]
        yield spans


@pytest.mark.parametrize("family", ["llama", "gemma3", "qwen3_5"])
def test_replayed_steps_match_eager_ones(gpu, tmp_path, monkeypatch, family):
    monkeypatch.setattr("runner.model.graphs.buckets.DECODE_TOKENS", DECODE_TOKENS)
    monkeypatch.setattr("runner.model.graphs.buckets.MIXED_TOKENS", MIXED_TOKENS)
    model, probe, executor = paged_model(save_tiny_model(tmp_path, family), attention_kernel(), "cuda")
    graphs = with_graphs(executor(), probe, Buckets(GraphLimits(64), 8, CONTEXT))
    assert isinstance(graphs, GraphExecutor)
    eager = executor()
    plans = list(steps(guesses=not eager.cache.states))
    expected = [forward(eager, spans) for spans in plans]
    passes = []
    model.register_forward_pre_hook(lambda *_: passes.append(1))
    actual = [forward(graphs, spans) for spans in plans]  # all kept, so a later step must not overwrite one
    torch.testing.assert_close(actual, expected, atol=2e-4, rtol=2e-4)
    assert not passes  # none ran the model's Python
    actual[-1].zero_()  # The sampler works in place.


@pytest.fixture
def assert_steps_down(cards, caplog):
    def check(folder, reason, *, change=None, blocks=256):
        model, probe, executor = paged_model(folder, attention_kernel(), "cuda")
        if change:
            change(model)
        eager = executor(blocks)
        with caplog.at_level(logging.INFO):
            assert with_graphs(eager, probe, Buckets(GraphLimits(32), 8, CONTEXT)) is eager
        assert reason in caplog.text

    cards(Card())
    return check


def test_one_wrong_graph_among_right_ones_is_caught(tiny_model, assert_steps_down):
    def spoil(_, __, logits):
        return -logits if torch.cuda.is_current_stream_capturing() and logits.shape[1] == 8 else logits

    assert_steps_down(tiny_model, "off by", change=lambda model: model.lm_head.register_forward_hook(spoil))


@pytest.mark.parametrize("read", [float, torch.Tensor.tolist])
def test_a_model_that_branches_on_a_tensor_is_not_recorded(tiny_model, assert_steps_down, read):
    def branch(model):
        model.lm_head.register_forward_hook(lambda _, __, logits: logits if read(logits.max()) else -logits)

    assert_steps_down(tiny_model, "reads a tensor's values on the host", change=branch)


def test_an_offloaded_model_is_not_recorded(tiny_model, assert_steps_down):
    assert_steps_down(
        tiny_model, "offloaded", change=lambda model: cpu_offload(model.model.layers[1], "cuda")
    )


def test_a_cache_smaller_than_the_probe_is_not_written_past(tiny_model, assert_steps_down):
    assert_steps_down(tiny_model, "too small", blocks=3)


def test_a_wrong_prompt_graph_leaves_the_decode_graphs(cards, tiny_model, caplog):
    def spoil(_, __, logits):
        return -logits if torch.cuda.is_current_stream_capturing() and logits.shape[1] == 32 else logits

    cards(Card())
    model, probe, executor = paged_model(tiny_model, attention_kernel(), "cuda")
    model.lm_head.register_forward_hook(spoil)
    graphs = with_graphs(executor(), probe, Buckets(GraphLimits(32), 8, CONTEXT))
    assert (len(graphs.buckets.decode), graphs.buckets.mixed) == (2, [])
    assert "without CUDA graphs for prompts: it is off by" in caplog.text


@pytest.mark.parametrize(
    ("token_seconds", "room", "tokens"),
    [
        (1e-6, 2**30, [2048]),
        (5e-5, 2**30, range(1024, 1500)),
        (1e-3, 2**30, [256]),
        (1e-6, 2**23, [256, 512]),
    ],
    ids=["fast card", "slower card", "slowest card", "no room"],
)
def test_steps_are_replayed_while_their_launches_matter_and_their_memory_does_not(
    cards, tiny_model, monkeypatch, token_seconds, room, tokens
):
    def seconds(work, *_):
        work()
        return max(0.044, token_seconds * sum(span.width for span in work.args[0].spans))

    cards(Card())
    monkeypatch.setattr("runner.kernels.timing.seconds", seconds)
    _, _, executor = paged_model(tiny_model, attention_kernel(), "cuda")
    assert graph_limits(executor(), 2048, CONTEXT, {0: room}).tokens in tokens


def test_the_device_is_usable_after_cuda_voids_a_capture(gpu):
    device, stream = torch.device("cuda"), torch.cuda.current_stream()
    x = torch.ones(4, device=device)
    with pytest.raises(RuntimeError):
        GraphRecorder(device)(lambda: (x + 1, torch.cuda.current_stream().synchronize()))
    assert torch.cuda.current_stream() == stream
    assert torch.rand(4, device=device).isfinite().all()
    GraphRecorder(device)(lambda: x.add_(1))()
    assert x.tolist() == [3] * 4  # the warm-up and one replay
