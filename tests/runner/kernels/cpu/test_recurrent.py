import pytest
import torch

from runner.kernels.cpu.recurrent import NativeRecurrences
from runner.kernels.recurrent import ReferenceRecurrences
from tests.runner.kernels.recurrences import (
    CASES,
    assert_matches_reference,
    assert_padding_changes_nothing,
    batch_of,
    run,
)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@pytest.mark.parametrize("name", CASES)
def test_output_and_states_match_the_reference(library, name, dtype):
    assert_matches_reference(name, dtype, kernels=NativeRecurrences(library))


@pytest.mark.parametrize("name", CASES)
def test_keeping_states_on_the_way_changes_no_bit(library, name):
    kept, plain = (
        run(NativeRecurrences(library), name, sequences=[(0, it)]) for it in ([2, 3, 4], [-1, -1, 4])
    )
    assert kept[0].equal(plain[0])
    assert kept[1][4].equal(plain[1][4])


@pytest.mark.parametrize("name", CASES)
def test_a_graphs_padding_changes_nothing(library, name):
    for kernels in (NativeRecurrences(library), ReferenceRecurrences()):
        assert_padding_changes_nothing(name, kernels=kernels)


def test_states_of_another_shape_are_refused(library):
    batch = batch_of([(0, [1])])
    with pytest.raises(ValueError, match=r"a tensor of \(3, 8\) here"):
        NativeRecurrences(library).convolve(
            torch.zeros(1, 8), torch.zeros(8, 4), None, torch.zeros(2, 2, 8), batch, activate=True
        )
