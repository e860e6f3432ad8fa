"""Rank 0 alone has the tower, and every rank reads its features."""

import pytest

from tests.runner.vision.test_parity import SMALL, THREE
from tests.seeing import SeeingOracle, plain_greedy, save_seeing_model

NO_TOWER = "undo.enter_context(patch('runner.model.tower_loading.Tower', lambda *_: sys.exit(1)))"


@pytest.mark.parametrize("family", ["qwen3_vl", "gemma3"])
def test_images_match_generate(two_ranks, tmp_path, caplog, family):
    oracle = SeeingOracle(save_seeing_model(tmp_path, family, head_dim=32, intermediate_size=256))
    with two_ranks(tmp_path, NO_TOWER, **SMALL, max_num_batched_tokens=48) as llm:
        assert len(llm.info.device_map) == 2, caplog.text
        oracle.check(THREE, llm.generate(THREE, plain_greedy(6)))
