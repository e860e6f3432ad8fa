"""The simulated card must refuse what a real one gets wrong, or the tests that run on it prove nothing."""

from concurrent.futures import ThreadPoolExecutor
from contextlib import nullcontext

import pytest
import torch

from dev.card import Card, CardFault
from dev.card.stand_ins import STAND_INS


@pytest.fixture
def machine(cards):
    return cards(Card(), Card())


def assert_fault(machine, words, action):
    with pytest.raises(CardFault, match=words):
        action()
    assert len(machine.faults) == 1
    machine.faults.clear()


def ones(device=0):
    return torch.ones(4, device=device)


def test_tensors_know_their_card_and_refuse_to_mix(machine):
    assert (ones(1) * torch.tensor(2.0)).device == torch.device("cuda", 1)
    for other in (ones(1), ones("cpu")):
        with pytest.raises(RuntimeError, match="same device"):
            ones(0) + other
    with pytest.raises(RuntimeError, match="indices should be"):
        ones(1)[ones(0).long()]
    with pytest.raises(TypeError, match="cuda:0"):
        ones().numpy()


def test_memory_is_counted_and_runs_out(cards):
    cards(Card(memory=2**20, taken=2**19))
    kept = torch.empty(2**16, device="cuda")[:1]
    assert torch.cuda.mem_get_info() == (2**18, 2**20)
    with pytest.raises(torch.OutOfMemoryError):
        torch.empty(2**16 + 1, device="cuda")
    del kept
    assert torch.cuda.memory_allocated() == 0


@pytest.mark.parametrize(
    ("action", "syncs"),
    [
        (lambda x: (x + 1).view(2, 2).sum(0), 0),
        (lambda x: x.copy_(torch.ones(4), non_blocking=True), 0),
        (lambda x: x.__setitem__(x > 0, 2), 0),
        (lambda x: x.to(1), 0),
        (lambda x: x.tolist(), 1),
        (lambda x: bool(x[0]), 1),
        (lambda x: x[x > 0], 1),
        (lambda x: x[[0, 2]], 1),
        (lambda x: torch.tensor([1], device=x.device), 1),
        (lambda x: torch.ones(2**15).to(x.device, non_blocking=True), 1),
    ],
)
def test_what_makes_the_host_wait_is_counted_on_any_thread(machine, action, syncs):
    with ThreadPoolExecutor(1) as thread:
        thread.submit(lambda: action(ones())).result()
    assert machine.syncs.total() == syncs


def test_a_launch_ends_later_and_its_result_must_be_waited_for(machine):
    machine.duration = lambda name, _: {"mul": 0.05, "div": 1e6}.get(name, 0)
    start, end, never = (torch.cuda.Event(enable_timing=True) for _ in range(3))
    start.record()
    result = (ones() * 3).to("cpu", non_blocking=True)
    end.record()
    ones() / 3
    never.record()
    assert result.isnan().all()
    assert_fault(machine, "without waiting", result.tolist)
    end.synchronize()
    assert result.tolist() == [3] * 4
    assert start.elapsed_time(end) >= 50
    assert not never.query()


def test_a_pinned_buffer_may_not_change_until_its_copy_has_been_waited_for(machine):
    staged = torch.zeros(4, pin_memory=True)
    ones().copy_(staged, non_blocking=True)
    staged.numpy()[0] = 1
    assert_fault(machine, "changed pinned memory", torch.cuda.synchronize)


def test_streams_must_wait_for_each_other(machine):
    side, x = torch.cuda.Stream(), ones()
    with torch.cuda.stream(side):
        assert_fault(machine, "another stream", lambda: x + 1)
        side.wait_stream(torch.cuda.default_stream())
        assert (x + 1).tolist() == [2] * 4


def test_a_graph_runs_only_when_replayed_and_only_over_live_tensors(machine):
    graph, kept = torch.cuda.CUDAGraph(), [ones()]
    with torch.cuda.graph(graph):
        doubled = kept[0].add_(1) * 2
    assert kept[0].tolist() == [1] * 4
    assert doubled.isnan().all()
    kept[0].fill_(5)
    graph.replay()
    assert doubled.tolist() == [12] * 4
    kept.clear()
    assert_fault(machine, "freed", graph.replay)


@pytest.mark.parametrize("action", [torch.Tensor.tolist, lambda x: x.to(1), lambda x: x[[0, 1]]])
def test_a_capture_refuses_to_wait_or_to_leave_its_card(machine, action):
    x = ones()
    with pytest.raises(RuntimeError, match="captur"), torch.cuda.graph(torch.cuda.CUDAGraph()):
        action(x)


def test_triton_interprets_a_program_with_no_stand_in_on_the_current_card(machine, monkeypatch):
    fused = pytest.importorskip("runner.kernels.cuda.fused")
    x, weight = torch.randn(3, 24, device=1), torch.rand(24, device=1)
    expected = fused.rms_norm(x, weight=weight, epsilon=1e-5, offset=1.0)
    monkeypatch.delitem(STAND_INS, "_rms_norm")
    torch.testing.assert_close(fused.rms_norm(x, weight=weight, epsilon=1e-5, offset=1.0), expected)
    monkeypatch.setattr(torch.cuda, "device_of", lambda _: nullcontext())
    assert_fault(machine, "launched on cuda:0", lambda: fused.rms_norm(x, weight=weight, epsilon=0, offset=0))


def test_a_softmax_widens_float16_as_a_real_card_does(machine):
    assert torch.softmax(ones().half(), 0, dtype=torch.float32).tolist() == [0.25] * 4
