"""A step carries a request's own inputs and returns hidden states, as the scheduler plans it."""

import numpy as np
import pytest
import torch

from dev.card import Card
from runner.engine.cache.tables import BlockTables
from runner.engine.cost import StepCost
from runner.engine.inputs import Embeddings, RequestInputs
from runner.engine.pacing import Pacer
from runner.engine.scheduler import Scheduler
from runner.engine.sequence import Sequence
from tests.runner.model.steps import load, own_model, random_tokens
from tests.tiny import save_tiny_model

SMALL = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 128}
PROMPT, CROWD = random_tokens(70), [random_tokens(length, seed=length) for length in (3, 20, 45)]


class ReadyFeatures:
    """Here an image is its own features."""

    def ready_until(self, sequence):
        return len(sequence.tokens)

    def rows(self, sequence, run):
        return run.image[:, None]

    def release(self, sequence):
        pass

    forget = release


class Engine:
    def __init__(self, served):
        self.executor = served.executor
        pacer = Pacer(StepCost(), served.executor.meter, served.info.max_num_batched_tokens)
        self.scheduler = Scheduler(BlockTables(served.layout), pacer, max_sequences=4, images=ReadyFeatures())

    def read(self, *sequences):
        """Each sequence's last logits, and its last hidden state if that step had any."""
        by_key, results = {sequence.key: sequence for sequence in sequences}, {}
        for sequence in sequences:
            self.scheduler.add(sequence)
        while len(results) < len(sequences):
            plan = self.scheduler.plan()
            if plan.copies:
                self.executor.copy_blocks(plan.copies)
            output, row = self.executor.forward(plan), -1
            for span in plan.spans:
                row += span.outputs
                self.scheduler.advance(by_key[span.key], span)
                if span.stop == span.length:
                    results[span.key] = [None if rows is None else rows[row].cpu() for rows in output]
                    self.scheduler.remove(by_key[span.key])
        return [results[key] for key in by_key]


@pytest.fixture(params=["cpu", "card"])
def serve(request, tmp_path):
    def start(family, **settings):
        own = own_model(save_tiny_model(tmp_path, family, **settings)).requires_grad_(False)
        if request.param == "cpu":
            return Engine(load(tmp_path, **SMALL)), own
        request.getfixturevalue("cards")(Card())
        return Engine(load(tmp_path, **SMALL, max_memory=None)), own

    return start


def assert_close(actual, expected):
    torch.testing.assert_close(actual, expected, atol=5e-4, rtol=0)


@pytest.mark.parametrize("family", ["llama", "qwen3_5"])
def test_a_prompts_last_hidden_state_is_that_of_transformers_alone_and_in_a_crowd(serve, family):
    engine, own = serve(family)
    expected = own.model(torch.tensor([PROMPT]), use_cache=False).last_hidden_state[0, -1]
    for neighbours in ([], CROWD):
        reader = Sequence(list(PROMPT), salt=None, wants_hidden_states=True)
        (_, hidden_state), *_ = engine.read(reader, *(Sequence(list(tokens)) for tokens in neighbours))
        assert_close(hidden_state, expected)
    assert engine.read(Sequence(list(PROMPT)))[0][1] is None


def picture(start, seed, rotary_offsets=None):
    rows = torch.randn((24, 64), generator=torch.Generator().manual_seed(seed))
    return Embeddings(start + np.arange(24), bytes([seed]), rotary_offsets, image=rows)


def own_logits(own, runs, position_ids=None):
    embeddings = own.get_input_embeddings()(torch.tensor([PROMPT]))
    for run in runs:
        embeddings[0, run.start : run.stop] = run.image
    mask = torch.ones(1, len(PROMPT))  # or transformers would take a repeated position for another sequence
    output = own(inputs_embeds=embeddings, position_ids=position_ids, attention_mask=mask, use_cache=False)
    return output.logits[0, -1]


def test_embeddings_replace_their_tokens_and_are_part_of_the_block_hashes(serve):
    engine, own = serve("llama")
    for runs, cached in [([picture(20, 1)], 0), ([picture(20, 1)], 64), ([picture(20, 2)], 16), ([], 16)]:
        sequence = Sequence(list(PROMPT), request_inputs=RequestInputs(tuple(runs)))
        (logits, _), (neighbours, _) = engine.read(sequence, Sequence(list(CROWD[1]), salt=None))
        assert_close(logits, own_logits(own, runs))
        assert_close(neighbours, own(torch.tensor([CROWD[1]])).logits[0, -1])
        assert sequence.cached_tokens == cached


def test_embeddings_may_have_rotary_positions_on_several_axes_which_shift_the_later_tokens(serve):
    rope = {
        "rope_type": "default",
        "rope_theta": 100.0,
        "partial_rotary_factor": 0.5,
        "mrope_section": [3, 3, 2],
    }
    engine, own = serve("qwen3_5", rope_parameters=rope)
    grid = np.indices((1, 4, 6)).reshape(3, 24)
    runs = [picture(5, 1, grid), picture(31, 2, grid)]
    text = [np.tile(np.arange(*ends), (3, 1)) for ends in ((0, 5), (11, 13), (19, 34))]
    positions = np.concatenate([text[0], 5 + grid, text[1], 13 + grid, text[2]], axis=1)
    sequence = Sequence(list(PROMPT), request_inputs=RequestInputs(tuple(runs)))
    (logits, _), *_ = engine.read(sequence, *(Sequence(list(tokens)) for tokens in CROWD))
    assert_close(logits, own_logits(own, runs, torch.from_numpy(positions)[:, None]))
    assert not torch.allclose(logits, own_logits(own, runs), atol=1e-2)
