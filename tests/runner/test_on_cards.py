"""The whole pipeline on simulated cards, placed by the planner and hooked by accelerate."""

import pytest
import torch
from transformers import LlamaConfig

from dev.card import Card
from dev.card.stand_ins import STAND_INS
from runner import LLMPipeline, LoadOptions, SamplingParams
from runner.checkpoint.contents import Checkpoint
from runner.checkpoint.pretrained import build_skeleton
from runner.engine.cost import StepCost
from runner.engine.proposers import PromptLookup
from runner.kernels.cut import reference_cut
from runner.model.backends import choose_cut
from runner.model.memory.plan import plan_load
from tests.oracle import TINY_TOKENS, Oracle, engine_held, greedy, tiny_prompt
from tests.tiny import FAMILIES, LLAMA_8B, save_tiny_model

SMALL = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 128}
FAST = {
    "triton attention",
    "fused norm",
    "fused rotary",
    "merged projections",
    "fused residual",
    "triton top-p",
    "CUDA graphs",
}


def assert_matches_generate(llm, oracle):
    prompts = [tiny_prompt(length) for length in (3, 40)]
    replies = llm.generate_batch(prompts, greedy(10))
    assert [reply.token_ids for reply in replies] == [oracle.generate(it, 10, TINY_TOKENS) for it in prompts]


@pytest.mark.parametrize("family", FAMILIES)
def test_on_two_cards_every_paged_family_matches_generate(cards, tmp_path, caplog, family):
    oracle = Oracle(model := save_tiny_model(tmp_path, family))
    machine = cards(Card(), Card())
    with LLMPipeline(model, **SMALL, pipeline_parallel_size=2) as llm:
        assert all("layer" in llm.info.device_map[card] for card in ("cuda:0", "cuda:1"))
        assert llm.info.paged
        assert "Running without" not in caplog.text
        before = [card.replays for card in machine.cards]
        assert_matches_generate(llm, oracle)
    assert all(card.replays > count for card, count in zip(machine.cards, before, strict=True))


def test_the_plan_for_an_8b_model_on_two_24_gb_cards_is_paged_with_a_graph_on_each(cards, tmp_path):
    """Planned at full size, and then run with a narrow model that has every eighth layer."""
    model = save_tiny_model(tmp_path, num_hidden_layers=4, tie_word_embeddings=False)
    machine = cards(Card(), Card(), timed=True)
    checkpoint = Checkpoint(build_skeleton(LlamaConfig(**LLAMA_8B), False), stated_dtype=torch.bfloat16)
    planned = plan_load(checkpoint, LoadOptions()).device_map
    device_map = {name: card for name, card in planned.items() if ".layers." not in name}
    device_map |= {f"model.layers.{index}": planned[f"model.layers.{8 * index}"] for index in range(4)}
    with LLMPipeline(model, **SMALL, device_map=device_map) as llm:
        assert llm.info.device_map["cuda:1"] == "layers 2-3, norm, lm_head"
        assert llm.info.paged
        assert set(llm.info.kernels) >= FAST
        before = [card.replays for card in machine.cards]
        llm.generate([5], greedy(3))
    assert [card.replays - count for card, count in zip(machine.cards, before, strict=True)] == [3, 3]


@pytest.mark.parametrize("kernels", ["auto", "off"])
def test_two_cards_and_the_cpu_match_generate(cards, tmp_path, kernels):
    oracle = Oracle(model := save_tiny_model(tmp_path, num_hidden_layers=3, tie_word_embeddings=False))
    cards(Card(), Card())
    places = {"embed_tokens": 0, "rotary_emb": 0, "layers.0": 0, "layers.1": "cpu", "layers.2": 1, "norm": 1}
    device_map = {f"model.{name}": place for name, place in places.items()} | {"lm_head": 1}
    with LLMPipeline(model, **SMALL, device_map=device_map, native_kernels=kernels) as llm:
        assert llm.info.paged
        assert ("merged projections" in llm.info.kernels) == (kernels == "auto")
        assert_matches_generate(llm, oracle)


@pytest.mark.parametrize(
    ("family", "quantization", "count"), [("qwen3", "none", 2), ("llama", "int8", 1), ("mixtral", "nf4", 1)]
)
def test_a_decode_step_is_a_replay_and_one_wait_greedy_or_top_p(cards, tmp_path, family, quantization, count):
    model, machine = save_tiny_model(tmp_path, family), cards(*(Card() for _ in range(count)))
    with LLMPipeline(model, **SMALL, quantization=quantization, pipeline_parallel_size=count) as llm:
        for sampling in ({"temperature": 0}, {"top_p": 0.9, "seed": 1}):
            machine.syncs.clear()
            machine.launches.clear()
            before = llm.stats().steps
            params = SamplingParams(max_tokens=10, ignore_eos=True, **sampling)
            with engine_held(llm):
                streams = [llm.stream(tiny_prompt(length), params) for length in (3, 5, 9)]
            assert [len(list(stream)) for stream in streams] == [10] * 3
            steps = llm.stats().steps - before
            assert machine.syncs == {"event": steps}
            assert machine.launches["graph"] == count * (steps - 1)
            assert bool(machine.launches["cut_rows"]) == ("top_p" in sampling)


def test_drafts_are_verified_in_their_steps_one_wait(cards, tiny_model, monkeypatch):
    monkeypatch.setattr(PromptLookup, "propose", lambda _, tokens, most: (7,) * min(most, 4))
    machine = cards(Card())
    with LLMPipeline(tiny_model, **SMALL) as llm:
        machine.syncs.clear()
        llm.generate([7] * 20, SamplingParams(max_tokens=20, top_p=0.9, logit_bias={7: 100}))
        stats = llm.stats()
    assert stats.accepted_guesses > stats.steps
    assert machine.syncs == {"event": stats.steps}


@pytest.mark.parametrize("trouble", [None, "slow", "wrong top-k", "wrong top-p"])
def test_triton_cuts_top_p_only_where_it_is_right_and_faster(cards, monkeypatch, trouble):
    def cut_rows(amounts, **others):
        is_wrong = trouble == ("wrong top-k" if others["COUNT"] else "wrong top-p")
        right(amounts=amounts * (0.9 if is_wrong else 1), **others)

    right = STAND_INS["cut_rows"]
    monkeypatch.setitem(STAND_INS, "cut_rows", cut_rows)
    cards(Card(), timed=True).duration = lambda name, _: (
        0.1 if (name, trouble) == ("cut_rows", "slow") else 1e-5
    )
    assert (choose_cut([0], 3000, LoadOptions()) is reference_cut) == bool(trouble)
    assert choose_cut([0], 3000, LoadOptions(native_kernels="off")) is reference_cut


def test_a_step_is_charged_its_own_time_and_its_launch_from_python(cards, tiny_model, monkeypatch):
    charged = []
    machine = cards(Card())
    with LLMPipeline(tiny_model, **SMALL) as llm:
        machine.pace(lambda tokens: 0.5 if tokens == 32 else 1e-3)
        monkeypatch.setattr(StepCost, "observe", lambda _, *step: charged.append(step))
        llm.generate(tiny_prompt(35), greedy(2))  # a full chunk, which draws nothing, and a short one
    works, seconds = zip(*charged, strict=True)
    assert seconds[0] >= 1 > seconds[1]
    assert [work.eager for work in works] == [True, True, False]
