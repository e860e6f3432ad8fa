"""A request's own inputs reach every rank, and a step on ranks returns hidden states."""

import numpy as np
import pytest
import torch

from dev.card import Card
from dev.card.nccl import simulated_nccl
from runner.engine.inputs import RequestInputs
from runner.engine.sequence import Sequence
from tests.oracle import runtime_of
from tests.runner.model.parallel.test_simulated_cards import ON_CARDS
from tests.runner.model.steps import own_model
from tests.runner.model.test_step_seam import CROWD, PROMPT, SMALL, Engine, assert_close, own_logits, picture
from tests.tiny import save_tiny_model

MROPE = {
    "rope_type": "default",
    "rope_theta": 100.0,
    "partial_rotary_factor": 0.5,
    "mrope_section": [3, 3, 2],
}


@pytest.fixture
def read_on_ranks(two_ranks, caplog):
    def read(model, sequence, prelude="", **options):
        with two_ranks(model, prelude, **SMALL, **options) as llm:
            assert len(llm.info.device_map) == 2, caplog.text
            runtime, crowd = runtime_of(llm), [Sequence(list(tokens)) for tokens in CROWD]
            return runtime.engine.loop.call(lambda: Engine(runtime.model).read(sequence, *crowd))[0]

    return read


def test_embeddings_that_span_several_chunks_keep_their_rotary_positions(read_on_ranks, tmp_path):
    model = save_tiny_model(tmp_path, "qwen3_5", rope_parameters=MROPE, linear_value_head_dim=64)
    grid = np.indices((1, 4, 6)).reshape(3, 24)
    runs = (picture(5, 1, grid), picture(31, 2, grid))
    text = [np.tile(np.arange(*ends), (3, 1)) for ends in ((0, 5), (11, 13), (19, 34))]
    positions = np.concatenate([text[0], 5 + grid, text[1], 13 + grid, text[2]], axis=1)
    logits, _ = read_on_ranks(model, Sequence(list(PROMPT), request_inputs=RequestInputs(runs)))
    own = own_model(model).requires_grad_(False)
    assert_close(logits, own_logits(own, runs, torch.from_numpy(positions)[:, None]))


def test_on_cards_a_prompt_with_embeddings_gives_its_hidden_state(read_on_ranks, cards, tiny_model):
    own, run = own_model(tiny_model).requires_grad_(False), picture(20, 1)
    expected = own_logits(own, [run])
    sequence = Sequence(list(PROMPT), request_inputs=RequestInputs((run,)), wants_hidden_states=True)
    with simulated_nccl(cards(Card(), Card())):
        logits, hidden_state = read_on_ranks(tiny_model, sequence, ON_CARDS, max_memory=None)
    assert_close(logits, expected)
    assert_close(own.lm_head(hidden_state), expected)
