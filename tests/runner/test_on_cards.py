"""The whole pipeline on simulated cards, placed by the planner and hooked by accelerate."""

import pytest
import torch
from transformers import LlamaConfig

from dev.card import Card
from dev.card.machine import MEASURED_LAUNCH_SECONDS
from dev.card.stand_ins import STAND_INS
from runner import LLMPipeline, LoadOptions, SamplingParams
from runner.checkpoint.contents import Checkpoint
from runner.checkpoint.pretrained import build_skeleton
from runner.engine.cost import StepCost
from runner.engine.proposers import PromptLookup
from runner.kernels.top_filter import reference_top_filter
from runner.model.backends import choose_top_filter
from runner.model.memory.plan import plan_load
from tests.oracle import TINY_TOKENS, Oracle, engine_held, greedy, runtime_of, tiny_prompt
from tests.tiny import FALLBACK_FAMILIES, FAMILIES, LLAMA_8B, save_tiny_model

SMALL = {"dtype": "float32", "max_num_seqs": 4, "max_num_batched_tokens": 32, "max_model_len": 128}
LONGROPE = {
    "rope_type": "longrope",
    "rope_theta": 1e4,
    "original_max_position_embeddings": 32,
    "short_factor": [1.0] * 8,
    "long_factor": [2.0] * 8,
}
DYNAMIC_ROPE = {"rope_type": "dynamic", "rope_theta": 1e4, "factor": 2.0}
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
            assert machine.launches["graph"] == count * steps
            assert bool(machine.launches["top_filter_rows"]) == ("top_p" in sampling)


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
def test_triton_filters_top_p_only_where_it_is_right_and_faster(cards, monkeypatch, trouble):
    def top_filter_rows(amounts, **others):
        is_wrong = trouble == ("wrong top-k" if others["COUNT"] else "wrong top-p")
        right(amounts=amounts * (0.9 if is_wrong else 1), **others)

    right = STAND_INS["top_filter_rows"]
    monkeypatch.setitem(STAND_INS, "top_filter_rows", top_filter_rows)
    cards(Card(), timed=True).duration = lambda name, _: (
        0.1 if (name, trouble) == ("top_filter_rows", "slow") else 1e-5
    )
    assert (choose_top_filter([0], 3000, LoadOptions()) is reference_top_filter) == bool(trouble)
    assert choose_top_filter([0], 3000, LoadOptions(native_kernels="off")) is reference_top_filter


def test_a_step_is_charged_its_own_time_its_padding_and_any_launch_from_python(
    cards, tiny_model, monkeypatch
):
    charged = []
    machine = cards(Card())
    with LLMPipeline(tiny_model, **SMALL | {"max_num_batched_tokens": 40}) as llm:
        machine.pace(lambda tokens: 0.5 if tokens == 40 else 1e-3)
        monkeypatch.setattr(StepCost, "observe", lambda _, *step: charged.append(step))
        llm.generate(tiny_prompt(43), greedy(2))  # a chunk that no graph holds, and a short one
    works, seconds = zip(*charged, strict=True)
    assert seconds[0] >= 1 > seconds[1]
    assert [(work.eager, work.tokens) for work in works] == [(1, 40), (0, 32), (0, 2)]


@pytest.mark.parametrize("family", FAMILIES)
def test_a_prompt_beside_eight_streams_is_one_replay_and_one_wait(cards, tmp_path, monkeypatch, family):
    oracle, machine = Oracle(model := save_tiny_model(tmp_path, family)), cards(Card())
    machine.launch_seconds = MEASURED_LAUNCH_SECONDS
    monkeypatch.setattr("runner.model.graphs.buckets.DECODE_TOKENS", (16,))
    monkeypatch.setattr("runner.model.graphs.buckets.MIXED_TOKENS", (128,))
    requests = [*((tiny_prompt(5, seed), 4) for seed in range(8)), (tiny_prompt(100), 2)]
    steps, streams = [], []
    with LLMPipeline(
        model, **SMALL | {"max_num_seqs": 9, "max_num_batched_tokens": 128}, speculation="off"
    ) as llm:
        executor = runtime_of(llm).model.executor
        forward = executor.forward

        def watched(plan, drawn):
            steps.append([span.width for span in plan.spans])
            if len(steps) == 1:
                streams.append(llm.stream(requests[8][0], greedy(2)))
            return forward(plan, drawn)

        monkeypatch.setattr(executor, "forward", watched)
        machine.syncs.clear()
        machine.launches.clear()
        with engine_held(llm):
            streams += [llm.stream(prompt, greedy(count)) for prompt, count in requests[:8]]
        replies = [tuple(token for chunk in stream for token in chunk.token_ids) for stream in streams]
    assert steps[1] == [1] * 8 + [100]
    assert (machine.launches["graph"], machine.launches["attend"]) == (len(steps), 0)
    assert machine.syncs == {"event": len(steps)}
    assert replies == oracle.generate_each(requests, TINY_TOKENS)


@pytest.mark.parametrize("family", FALLBACK_FAMILIES)
def test_a_fallback_model_serves(gpu, tmp_path, family):
    oracle = Oracle(model := save_tiny_model(tmp_path, family))
    with LLMPipeline(model, **SMALL) as llm:
        assert (llm.info.paged, list(llm.info.device_map)) == (False, ["cuda:0"])
        assert_matches_generate(llm, oracle)


@pytest.mark.parametrize(
    ("rope", "context"),
    [(LONGROPE, 16), (LONGROPE, 128), (DYNAMIC_ROPE, 128)],
    ids=["short", "long", "dynamic"],
)
def test_a_model_whose_frequencies_can_change_is_replayed(cards, tmp_path, rope, context):
    oracle, machine = Oracle(model := save_tiny_model(tmp_path, rope_parameters=rope)), cards(Card())
    prompts = [tiny_prompt(length) for length in (3, 40) if length < context]
    with LLMPipeline(model, **SMALL | {"max_model_len": context}) as llm:
        machine.launches.clear()
        replies = llm.generate_batch(prompts, greedy(10))
    assert machine.launches["graph"] > 0 == machine.launches["attend"]
    assert [reply.token_ids for reply in replies] == [oracle.generate(it, 10, TINY_TOKENS) for it in prompts]


@pytest.mark.parametrize(
    ("capability", "slow", "kernel"),
    [
        ((8, 6), ("attend", "cudnn"), "flash"),
        ((9, 0), ("attend", "flash"), "cuDNN"),
        ((8, 6), ("flash", "cudnn"), None),
        ((7, 5), ("attend",), "torch"),
    ],
)
def test_long_chunks_go_to_the_attention_that_is_timed_to_be_fastest(
    cards, tiny_model, monkeypatch, capability, slow, kernel
):
    def duration(name, arguments):
        is_slow = any(each in name for each in slow) and max(arguments[0].shape) >= 100
        return (3e-3 if name == "attend" else 1e-3) if is_slow else 1e-9

    def busy_seconds(work, *_):
        before = machine.cards[0].queued_seconds
        work()
        return machine.cards[0].queued_seconds - before

    machine = cards(Card(capability=capability))
    machine.duration = duration
    monkeypatch.setattr("runner.kernels.timing.seconds", busy_seconds)
    options = {"dtype": "float16", "max_num_seqs": 4, "max_num_batched_tokens": 160, "max_model_len": 400}
    scored = SamplingParams(max_tokens=1, prompt_logprobs=0)
    with LLMPipeline(tiny_model, **options) as llm:
        chosen = [name.split()[0] for name in llm.info.kernels if name.endswith("for long prompts")]
        machine.duration = lambda *_: 0
        machine.launches.clear()
        reply = llm.generate(prompt := tiny_prompt(320), scored)
    assert chosen == ([kernel] if kernel else [])
    assert bool(machine.launches["attend"]) == (kernel is None)
    expected = Oracle(tiny_model).logits(prompt).log_softmax(1)[range(319), prompt[1:]]
    actual = torch.tensor([each.logprob for each in reply.prompt_logprobs[-319:]])
    assert (actual - expected).abs().mean() < 0.02
