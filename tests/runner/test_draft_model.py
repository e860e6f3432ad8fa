"""A draft model changes how fast tokens come, and never which."""

import json
from dataclasses import replace

import pytest

from dev.card import Card
from runner import LLMPipeline, ModelLoadError, SamplingParams, check_machine
from runner.batching import draft_model
from runner.engine.cost import StepCost, Work
from runner.engine.draft_length import DraftLength
from tests.oracle import engine_held, greedy, runtime_of, settled_stats, tiny_prompt
from tests.tiny import save_tiny_model

OPTIONS = {"dtype": "float32", "speculation": "off", "max_num_seqs": 8, "max_model_len": 256}
SAMPLED = SamplingParams(max_tokens=40, temperature=0.9, seed=5, ignore_eos=True)
SETTINGS = [
    greedy(40),
    greedy(40, repetition_penalty=1.3, logprobs=2),
    SAMPLED,
    replace(SAMPLED, top_p=0.8, top_k=20, frequency_penalty=0.5),
    replace(SAMPLED, mirostat=2),
    replace(SAMPLED, ignore_eos=False, stop=("a", "e"), logit_bias={2: 3}),
    replace(SAMPLED, regex="[a-m]{30}"),
    replace(SAMPLED, n=2),
]


@pytest.fixture
def always(monkeypatch):
    """Tiny models are equally fast, so the cost model would never draft."""
    monkeypatch.setattr(draft_model, "best_length", lambda *_: DraftLength(3, 1.0))


def replies(llm, settings=SETTINGS):
    with engine_held(llm):
        streams = [llm.stream(tiny_prompt(5 + 9 * seed), params) for seed, params in enumerate(settings)]
    return [[(chunk.index, chunk.token_ids) for chunk in stream] for stream in streams]


def tokens(llm, settings=SETTINGS):
    return [
        [[token for at, ids in chunks if at == index for token in ids] for index in range(2)]
        for chunks in replies(llm, settings)
    ]


def drafter(llm):
    return runtime_of(llm).engine._scheduler._proposers[-1]


@pytest.mark.parametrize(("family", "speculation"), [("llama", "auto"), ("gemma3", "off")])
def test_replies_are_those_without_a_draft(always, tmp_path, family, speculation):
    """On the CPU a draft is rounded to 8 bits, so even the model's own copy is sometimes wrong."""
    model = save_tiny_model(tmp_path, family)
    with LLMPipeline(model, **OPTIONS) as llm:
        expected = tokens(llm)
    with LLMPipeline(model, **OPTIONS | {"speculation": speculation}, draft_model=model) as llm:
        assert llm.info.draft_model == str(model)
        assert tokens(llm) == expected
        stats, pool = settled_stats(llm), drafter(llm)._tables.pool
        assert stats.guessed_tokens > stats.accepted_guesses > 30
        assert (stats.blocks_used, pool.free) == (0, pool.size)


def test_an_exact_copy_is_always_right_when_sampling_too(always, tiny_model):
    with LLMPipeline(tiny_model, **OPTIONS, native_kernels="off", draft_model=tiny_model) as llm:
        replies(llm, SETTINGS[:5])
        stats = settled_stats(llm)
    assert stats.guessed_tokens == stats.accepted_guesses > 120


def test_on_a_card_the_draft_replays_graphs_and_replies_are_the_same(always, cards, monkeypatch, tiny_model):
    settings, options = (
        [greedy(12), replace(SAMPLED, max_tokens=12)],
        OPTIONS | {"max_num_batched_tokens": 32},
    )
    with LLMPipeline(tiny_model, **OPTIONS) as llm:
        expected = tokens(llm, settings)
    cards(Card())
    with LLMPipeline(tiny_model, **options, draft_model=tiny_model) as llm:
        assert "CUDA graphs" in runtime_of(llm).model.draft.info.kernels
        assert tokens(llm, settings) == expected
        stats = settled_stats(llm)
    assert stats.guessed_tokens == stats.accepted_guesses > 8


def costing(step, token):
    """A `StepCost` that is told these seconds, from the warm-up on, whatever the clock says."""

    class Fixed(StepCost):
        def observe(self, work, seconds):
            super().observe(work, step + token * work.tokens)

    return Fixed


def test_a_slow_model_is_drafted_for_until_the_draft_proves_useless(monkeypatch, tiny_model, tmp_path):
    monkeypatch.setattr("runner.batching.client.StepCost", costing(0.01, 0.004))
    monkeypatch.setattr(draft_model, "StepCost", costing(0.001, 0))

    def guessed(draft):
        with LLMPipeline(tiny_model, **OPTIONS, draft_model=draft) as llm:
            llm.generate(tiny_prompt(3), greedy(100))
            return llm.stats().guessed_tokens

    assert guessed(tiny_model) > 30 > guessed(save_tiny_model(tmp_path, "qwen3"))


def test_a_draft_whose_cost_was_misjudged_is_soon_tried_again(tiny_model):
    with LLMPipeline(tiny_model, **OPTIONS, draft_model=tiny_model) as llm:
        drafter(llm)._pacer.cost.rates = Work(steps=60)
        llm.generate(tiny_prompt(3), greedy(24))
        assert llm.stats().guessed_tokens > 0


def test_a_draft_that_fails_or_has_no_room_only_stops_drafting(always, monkeypatch, tiny_model):
    monkeypatch.setattr("runner.model.draft._CACHE_TOKENS", 64)
    with LLMPipeline(tiny_model, **OPTIONS) as llm:
        expected = tokens(llm)
    with LLMPipeline(tiny_model, **OPTIONS, draft_model=tiny_model) as llm:
        assert tokens(llm) == expected
        guessed = llm.stats().guessed_tokens
        assert guessed > 0
        monkeypatch.setattr(runtime_of(llm).model.draft.executor, "forward", lambda *_: 1 / 0)
        assert tokens(llm, SETTINGS[:1]) == expected[:1]
        assert llm.stats().guessed_tokens == guessed


@pytest.mark.parametrize("device", ["cpu", "card"])
def test_a_prompt_with_an_id_that_the_draft_has_no_row_for_is_not_drafted_for(
    always, cards, tiny_model, tiny_llm, tmp_path, caplog, device
):
    prompts = [[5, 270, 6], [5, 7, 6]]  # The model has 272 rows, and the draft 260.
    expected = [reply.token_ids for reply in tiny_llm.generate_batch(prompts, greedy(12))]
    draft = save_tiny_model(tmp_path, vocab_size=260)
    if device == "card":
        cards(Card())
    with LLMPipeline(tiny_model, **OPTIONS, max_num_batched_tokens=32, draft_model=draft) as llm:
        assert llm.generate(prompts[0], greedy(12)).token_ids == expected[0]
        assert llm.stats().guessed_tokens == 0
        assert [reply.token_ids for reply in llm.generate_batch(prompts, greedy(12))] == expected
        assert llm.stats().guessed_tokens > 0
    assert "failed" not in caplog.text


def test_a_context_goes_on_and_back_with_a_draft(always, tiny_model, tiny_llm):
    def story(llm):
        with llm.context() as context:
            first = context.generate(tiny_prompt(20), greedy(30)).token_ids
            context.truncate(25)
            return first, context.generate([7], SAMPLED).token_ids

    with LLMPipeline(tiny_model, **OPTIONS, draft_model=tiny_model) as llm:
        assert story(llm) == story(tiny_llm)
        assert llm.stats().accepted_guesses > 0


def test_another_vocabulary_is_refused_at_the_start(tiny_model, tmp_path):
    file = save_tiny_model(tmp_path) / "tokenizer.json"
    tokenizer = json.loads(file.read_text())
    words = tokenizer["model"]["vocab"]
    words["a"], words["b"] = words["b"], words["a"]
    file.write_text(json.dumps(tokenizer))
    with pytest.raises(ModelLoadError, match=r"draft model .* differs from the model's in 2 tokens"):
        LLMPipeline(tiny_model, draft_model=tmp_path)
    assert "differs" in check_machine(tiny_model, draft_model=tmp_path)[-1].detail


def test_the_draft_comes_out_of_the_memory_budget(tiny_model):
    def fits(**options):
        return check_machine(tiny_model, max_memory=24 * 2**20, kv_cache_bytes=20 * 2**20, **options)[-1]

    assert fits().ok
    assert not fits(draft_model=tiny_model).ok
    assert "a draft model that takes" in fits(draft_model=tiny_model, max_model_len=64).detail
    with pytest.raises(ModelLoadError, match="the draft model needs"):
        LLMPipeline(tiny_model, max_memory=4 * 2**20, draft_model=tiny_model)


@pytest.mark.parametrize("families", [("lfm2", "llama"), ("llama", "bloom")])
def test_a_model_that_cannot_go_back_is_served_without_a_draft(tmp_path, caplog, families):
    model, draft = (save_tiny_model(tmp_path / family, family) for family in families)
    with LLMPipeline(model, **OPTIONS, draft_model=draft) as llm:
        assert llm.info.draft_model is None
        assert len(llm.generate(tiny_prompt(3), greedy(4)).token_ids) == 4
    assert "Serving without DRAFT_MODEL" in caplog.text
