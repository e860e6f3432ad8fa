import random
from dataclasses import replace
from itertools import combinations

import pytest
import torch

from runner.engine.layout import Window
from runner.kernels.paged import HeadShape
from runner.model.paged.groups import group_layers
from runner.model.paged.layers import AttentionLayer

LOCAL = Window(1024)


def layers(count, period, local=(16, 256), full=(16, 256), cards=1):
    """Every `period`th layer sees everything."""
    made = []
    for index in range(count):
        window, (heads, dim) = (LOCAL, local) if (index + 1) % period else (None, full)
        device = torch.device("cuda", index * cards // count)
        made.append(AttentionLayer(32, HeadShape(heads, dim, dim), torch.bfloat16, device, 1.0, window))
    return made


@pytest.mark.parametrize(
    ("model", "groups"),
    [
        (layers(24, 2), 2),
        (layers(62, 6), 7),
        (layers(60, 6, full=(4, 512)), 11),
        (layers(48, 6, cards=2), 6),
        (layers(8, 99), 1),
    ],
    ids=["gpt-oss", "Gemma 3", "Gemma 4", "two cards", "only windows"],
)
def test_groups_keep_their_kind_never_overlap_and_waste_little(model, groups):
    plan = group_layers(model, 16_000)
    assert len(plan.windows) == groups
    assert [plan.windows[plan.places[index].group] for index in range(len(model))] == [
        it.window for it in model
    ]
    assert groups * plan.token_bytes.total() < 1.15 * sum(layer.token_bytes for layer in model)
    parts = [(layer.device, *plan.places[index], layer.token_bytes) for index, layer in enumerate(model)]
    assert all(offset + size <= plan.rows[device, row] for device, _, row, offset, size in parts)
    for one, other in combinations(sorted(parts, key=lambda part: part[3]), 2):
        assert one[:3] != other[:3] or one[3] + one[4] <= other[3]


@pytest.mark.parametrize("model", [layers(24, 2), layers(48, 6, cards=2), layers(60, 6, full=(4, 512))])
def test_windows_still_free_blocks_whichever_layers_of_an_8_bit_cache_stay_exact(model):
    draw = random.Random(0)
    for count in range(len(model)):
        exact = draw.sample(range(len(model)), count)
        mixed = [replace(layer, quantised=index not in exact) for index, layer in enumerate(model)]
        assert LOCAL in group_layers(mixed, 16_000).windows, exact


@pytest.mark.parametrize(
    ("model", "context"),
    [(layers(12, 6), 1024), (layers(40, 40), 16_000)],
    ids=["never left", "too many groups"],
)
def test_windows_that_are_not_worth_freeing_share_one_table_and_waste_nothing(model, context):
    plan = group_layers(model, context)
    assert (plan.windows, plan.token_bytes.total()) == ((None,), sum(layer.token_bytes for layer in model))
