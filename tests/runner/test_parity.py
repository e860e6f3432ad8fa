"""In float32, greedy output equals `model.generate()` token for token, however a request is scheduled."""

import random
from dataclasses import dataclass

import pytest
import torch

from runner import LLMPipeline, Reply
from runner.model.memory import sizing
from tests.conftest import SMOL
from tests.oracle import TINY_TOKENS, Oracle, engine_held, greedy, runtime_of, tiny_prompt
from tests.tiny import FALLBACK_FAMILIES, FAMILIES, save_tiny_model

GPT2 = "distilbert/distilgpt2"
PROSE = (
    "The ferry left before dawn, and by the time the fog lifted nobody could see the harbour. A girl counted "
    "gulls while her uncle read the tide tables aloud. In the engine room, two men argued about a valve that "
    "had leaked since March. Coffee cost three coins; the sandwiches were free, being yesterday's. "
    "At noon the island came into view, low and green, with one white tower and a line of boats drawn up on "
    "the sand. The captain slowed, sounded the horn twice, and waited for somebody to answer from the shore."
)
TWO_GPUS = pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two CUDA devices")


@dataclass
class Case:
    """A model with 32 prompts of mixed lengths, and `llm` on it with small steps and a small cache."""

    model: object
    options: dict
    oracle: Oracle
    llm: LLMPipeline
    prompts: list
    counts: list
    token_limit: int | None

    def expected(self, indices):
        requests = [(self.prompts[index], self.counts[index]) for index in indices]
        return self.oracle.generate_each(requests, self.token_limit)

    def check(self, llm, indices, cache_salt):
        with engine_held(llm):
            streams = [
                llm.stream(self.prompts[i], greedy(self.counts[i]), cache_salt=cache_salt) for i in indices
            ]
        replies = [Reply.from_chunks(stream) for stream in streams]
        assert [reply.token_ids for reply in replies] == self.expected(indices)
        return replies


def tiny_variants():
    yield from ((family, {}) for family in (*FAMILIES, *FALLBACK_FAMILIES))
    yield "llama", {"native_kernels": "off"}


CASES = [
    pytest.param((SMOL, {}), id="smollm2"),
    pytest.param((GPT2, {}), id="distilgpt2"),
    *(pytest.param(case, id="-".join([case[0], *case[1].values()])) for case in tiny_variants()),
    *(
        pytest.param(
            (family, {"native_kernels": kernels, "gpu": True}), id=f"cuda-{family}-{kernels}", marks=marks
        )
        for marks in [pytest.mark.gpu]
        for family in (*FAMILIES, "bloom")
        for kernels in ("auto", "off")
    ),
]


@pytest.fixture(scope="module", params=CASES)
def case(request, tmp_path_factory):
    model, options = request.param[0], dict(request.param[1], dtype="float32", block_size=8)
    device = "cuda" if options.pop("gpu", False) else "cpu"
    options["device_map"] = {"": 0 if device == "cuda" else "cpu"}
    is_real = model in (SMOL, GPT2)
    if not is_real:
        model = save_tiny_model(tmp_path_factory.mktemp(model), model)
    rng = random.Random(0)
    lengths = [
        80,
        32,
        1,
        3,
        *rng.sample([2, 7, 8, 17, 25, 39, 57] * 4, 28),
    ]  # around blocks' and windows' ends
    counts = [24] * 4 + [rng.randint(2, 6 if is_real else 12) for _ in range(28)]
    with LLMPipeline(model, **options, max_num_batched_tokens=48) as llm:
        text = llm.tokenize(PROSE)[1:]
        prompts = [text[i : i + n] if is_real else tiny_prompt(n, i) for i, n in enumerate(lengths)]
        assert llm.info.paged == (request.param[0] not in FALLBACK_FAMILIES)
        yield Case(
            model, options, Oracle(model, device), llm, prompts, counts, None if is_real else TINY_TOKENS
        )


def test_alone_matches_generate(case):
    case.check(case.llm, [1], "alone")


def test_among_32_of_mixed_lengths_matches_generate(case):
    before = case.llm.stats().steps
    case.check(case.llm, range(32), "crowd")
    assert case.llm.stats().steps - before < sum(case.counts) * 0.75, "they did not share steps"


def test_late_joiner_matches_generate(case):
    with case.llm.stream(case.prompts[2], greedy(900), cache_salt="late") as early:
        chunks = [next(early) for _ in range(3)]
        case.check(case.llm, [3], "late")
        chunks += [next(early) for _ in range(21)]
    assert [Reply.from_chunks(chunks).token_ids] == case.expected([2])


def test_chunked_prompt_matches_generate(case):
    assert len(case.prompts[0]) > case.llm.info.max_num_batched_tokens
    case.check(case.llm, [0], "chunked")


def test_cached_prefix_matches_generate(case):
    _, again = (case.check(case.llm, [1], "cached")[0] for _ in range(2))
    assert again.usage.prompt_tokens == 32
    # A model on the fallback may have recurrent state, which cannot be resumed from a prefix.
    assert again.usage.cached_tokens == (24 if case.llm.info.paged else 0)


def test_preempted_matches_generate(case, monkeypatch):
    """The cache holds four sequences as they start, and only two as they end."""
    blocks = 9 * len(runtime_of(case.llm).model.layout.windows)
    monkeypatch.setattr(sizing, "count_blocks", lambda *_: blocks)
    with LLMPipeline(case.model, **case.options) as llm:
        case.check(llm, [2, 3, 2, 3, 1], "preempted")
        assert llm.stats().preemptions > 0


@pytest.mark.parametrize(
    ("model", "layers", "count", "others"),
    [
        (SMOL, "model.layers", 30, ["model.embed_tokens", "model.norm", "model.rotary_emb", "lm_head"]),
        (GPT2, "transformer.h", 6, ["transformer.wte", "transformer.wpe", "transformer.ln_f", "lm_head"]),
    ],
    ids=["smollm2", "distilgpt2"],
)
def test_offloaded_layers_match_generate(model, layers, count, others):
    device_map = dict.fromkeys(others, "cpu") | {
        f"{layers}.{index}": "disk" if index in (1, count - 1) else "cpu" for index in range(count)
    }
    oracle = Oracle(model)
    with LLMPipeline(model, dtype="float32", device_map=device_map) as llm:
        assert llm.info.paged
        assert "disk" in llm.info.device_map
        prompts = [llm.tokenize(PROSE)[:length] for length in (5, 40)]
        replies = llm.generate_batch(prompts, greedy(8))
    assert [reply.token_ids for reply in replies] == [oracle.generate(prompt, 8) for prompt in prompts]


@pytest.mark.gpu
@pytest.mark.parametrize("second", [pytest.param(1, marks=TWO_GPUS), "cpu"])
def test_sharded_matches_generate(tiny_model, second):
    first = ["model.embed_tokens", "model.rotary_emb", "model.layers.0", "model.norm", "lm_head"]
    oracle, prompts = Oracle(tiny_model, "cuda"), [tiny_prompt(length) for length in (3, 40, 300)]
    with LLMPipeline(
        tiny_model, dtype="float32", device_map=dict.fromkeys(first, 0) | {"model.layers.1": second}
    ) as llm:
        assert llm.info.paged
        replies = llm.generate_batch(prompts, greedy(24))
    assert [r.token_ids for r in replies] == [oracle.generate(prompt, 24, TINY_TOKENS) for prompt in prompts]


def test_longrope_matches_a_fresh_forward_on_both_sides_of_its_switch(tmp_path):
    rope = {
        "rope_type": "longrope",
        "rope_theta": 10_000.0,
        "short_factor": [1.0] * 8,
        "long_factor": [4.0] * 8,
        "original_max_position_embeddings": 32,
    }
    model = save_tiny_model(tmp_path, "phi3", rope_parameters=rope, original_max_position_embeddings=32)
    oracle, longest = Oracle(model), tiny_prompt(70)
    prompts = [longest, longest[:5], longest[:24]]  # the last crosses the switch as it grows
    with LLMPipeline(model, dtype="float32", max_num_batched_tokens=24) as llm:
        replies = llm.generate_batch(prompts, greedy(16))
    for prompt, reply in zip(prompts, replies, strict=True):
        tokens = list(prompt)
        for _ in range(16):
            tokens.append(int(oracle.logits(tokens)[-1, :TINY_TOKENS].argmax()))
        assert list(reply.token_ids) == tokens[len(prompt) :]
