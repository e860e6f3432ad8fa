import pytest
import torch

from runner.kernels.cpu.recurrent import NativeRecurrences
from runner.kernels.recurrent import NO_SLOT, ReferenceRecurrences
from tests.runner.kernels import recurrences
from tests.runner.kernels.recurrences import CASES, SCANS, SLOTS, Layer, batch_of


@pytest.fixture
def native(library):
    return NativeRecurrences(library)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_output_and_states_match_the_reference(native, name, dtype):
    recurrences.assert_matches_reference(name, dtype, kernels=native)
    if name in SCANS:
        recurrences.assert_prompts_match_reference(name, dtype, kernels=native)


@pytest.mark.parametrize("name", CASES)
def test_neither_saving_states_nor_staying_in_a_slot_changes_a_bit(native, name):
    kept, plain = Layer(native, name), Layer(native, name)
    assert kept.step([(0, [2, 3, 4])]).equal(plain.step([(0, [NO_SLOT, NO_SLOT, 4])]))
    assert kept.step([(4, [5])]).equal(plain.step([(4, [4 + SLOTS])]))
    assert kept.step([(5, [6])], seed=2).equal(plain.step([(4 + SLOTS, [4])], seed=2))
    assert kept.states([6]).equal(plain.states([4]))


@pytest.mark.parametrize("name", CASES)
def test_a_stream_stays_in_its_slot_and_its_steps_can_be_retried(native, name):
    for kernels in (native, ReferenceRecurrences()):
        recurrences.assert_a_stream_stays_in_its_slot(name, kernels=kernels)


@pytest.mark.parametrize("name", CASES)
def test_neither_a_graphs_padding_nor_a_neighbour_changes_anything(native, name):
    for kernels in (native, ReferenceRecurrences()):
        recurrences.assert_padding_changes_nothing(name, kernels=kernels)
        recurrences.assert_a_neighbours_nan_stays_its_own(name, kernels=kernels)


def test_states_of_another_shape_are_refused(native):
    x, weight, states = torch.zeros(1, 8), torch.zeros(8, 4), torch.zeros(2, 2, 8)
    with pytest.raises(ValueError, match=r"a tensor of \(2, 3, 8\) here"):
        native.convolve(x, weight, None, states, batch_of([(0, [1])]), activate=True)
