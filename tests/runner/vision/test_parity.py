"""With images, greedy output equals `generate()` however the engine comes to run them."""

import pytest

from dev.card import Card
from runner import LLMPipeline, Reply
from runner.model.graphs.recording import GRAPHS
from tests.oracle import engine_held, runtime_of
from tests.seeing import FAMILIES, IMAGE, RELATIVES, noise, plain_greedy, user

ONE = [user(noise(1), "What is this?")]
THREE = [
    user("Compare\n", noise(2, (30, 70)), noise(3, (64, 64)), " with each other."),
    {"role": "assistant", "content": "Both are noise."},
    user("And this one?", noise(4, (90, 20))),
]
TEXTS = [[user("Hi")], [user("A question without a picture, which takes more than one chunk.")]]
SMALL = {"dtype": "float32", "max_num_seqs": 8, "max_model_len": 512, "vision": "on"}
# Bytes for some 350 tokens.
SMALL_CACHES = dict.fromkeys(FAMILIES, 180_000) | {"gemma3": 125_000, "gemma4": 265_000, "qwen3_vl": 270_000}


def check_together(llm, oracle, conversations, count=8, **options):
    requests = [llm.prepare(messages, plain_greedy(count), **options) for messages in conversations]
    with engine_held(llm):
        streams = llm.submit_all(requests)
    for messages, stream in zip(conversations, streams, strict=True):
        oracle.check(messages, Reply.from_chunks(stream))


@pytest.fixture(scope="module", params=FAMILIES)
def served(request, seeing):
    folder, oracle = seeing(request.param)
    with LLMPipeline(folder, **SMALL) as llm:
        yield llm, oracle


@pytest.mark.parametrize("messages", [ONE, THREE], ids=["one", "three"])
def test_alone(served, messages):
    llm, oracle = served
    assert llm.tokenize(messages) == oracle.inputs(messages)["input_ids"][0].tolist()
    oracle.check(messages, llm.generate(messages, plain_greedy(8), cache_prompt=False))


def test_in_a_crowd_with_text_requests(served):
    check_together(*served, [TEXTS[0], ONE, TEXTS[1], THREE], cache_prompt=False)


def test_each_of_several_choices(served):
    llm, oracle = served
    oracle.check(THREE, llm.generate(THREE, plain_greedy(8, n=3), cache_prompt=False))


def test_a_fork_of_a_context_goes_on_after_its_images(served):
    llm, oracle = served
    expected, _ = oracle.generate(THREE, 6)
    with llm.context() as context:
        context.generate(THREE, plain_greedy(3))
        with context.fork() as fork:
            assert fork.generate(None, plain_greedy(3)).token_ids == expected[3:]


def test_a_later_turn_runs_no_tower_and_no_prefill_for_its_images(served, encoded, monkeypatch):
    llm, oracle = served
    monkeypatch.setattr("runner.batching.images._CACHED_ROWS", 0)  # so that only the blocks can spare it
    first = [*THREE, {"role": "assistant", "content": "That is more of the same."}, user("Sure?")]
    length = llm.generate(first, plain_greedy(1), cache_salt="turns").usage.prompt_tokens
    later = [*first, {"role": "assistant", "content": "Yes."}, user("Thanks.")]
    reply = llm.generate(later, plain_greedy(8), cache_salt="turns")
    oracle.check(later, reply)
    assert len(encoded) == 3
    assert reply.usage.cached_tokens > length - 2 * llm.info.block_size


def test_a_cached_prefix_may_end_inside_an_image(served, encoded):
    llm, oracle = served
    opening = "x"
    while (last_image_token(llm, [user(opening, noise(5))]) + 1) % llm.info.block_size != 6:
        opening += "x"
    llm.generate([user(opening, noise(5))], plain_greedy(1))
    asked = [user(opening, noise(5), "Another question")]
    reply = llm.generate(asked, plain_greedy(8))
    oracle.check(asked, reply)
    assert reply.usage.cached_tokens == last_image_token(llm, asked) - 5
    assert len(encoded) == 1, "its features are still at hand"


def test_a_step_that_runs_out_of_memory_is_retried_in_parts(served, monkeypatch):
    """Gemma's largest image here has 68 tokens, which cannot be parted."""
    llm, oracle = served
    executor = runtime_of(llm).model.executor
    forward, refused = executor.forward, []

    def short_of_memory(plan, drawn):
        if sum(span.width for span in plan.spans) > 70:
            refused.append(plan)
            raise MemoryError
        return forward(plan, drawn)

    llm.generate([user("So that all features are ready"), *THREE], plain_greedy(1), cache_salt="parts")
    monkeypatch.setattr(executor, "forward", short_of_memory)
    oracle.check(THREE, llm.generate(THREE, plain_greedy(4), cache_salt="parts"))
    assert refused


def last_image_token(llm, messages):
    return max(position for position, token in enumerate(llm.tokenize(messages)) if token == IMAGE)


def test_two_images_of_one_size_share_no_blocks(served):
    llm, oracle = served
    for seed in (6, 7):
        messages = [user(noise(seed), "The same question")]
        reply = llm.generate(messages, plain_greedy(8), cache_salt="two")
        oracle.check(messages, reply)
        assert reply.usage.cached_tokens == 0


@pytest.mark.parametrize("family", FAMILIES)
def test_chunked_and_preempted_on_the_reference_kernels(seeing, family):
    """The cache holds a prompt, but not the replies of all its choices."""
    folder, oracle = seeing(family)
    options = {"max_num_batched_tokens": 13, "block_size": 4, "native_kernels": "off"}
    with LLMPipeline(folder, **SMALL, **options, kv_cache_bytes=SMALL_CACHES[family]) as llm:
        check_together(llm, oracle, [TEXTS[1], ONE], count=4)
        for messages, count in ((ONE, 44), (THREE, 20)):
            before = llm.stats().preemptions
            oracle.check(messages, llm.generate(messages, plain_greedy(count, n=8), cache_prompt=False))
            assert llm.stats().preemptions > before


@pytest.mark.parametrize("family", FAMILIES)
def test_on_a_card_whose_streams_replay_graphs(seeing, cards, family):
    folder, oracle = seeing(family)
    machine = cards(Card())
    with LLMPipeline(folder, **SMALL, max_num_batched_tokens=48) as llm:
        assert {GRAPHS, "triton attention"} <= set(llm.info.kernels)
        before = machine.cards[0].replays
        check_together(llm, oracle, [ONE], count=4)
        assert machine.cards[0].replays >= before + 3
        check_together(llm, oracle, [TEXTS[0], THREE], count=4)


@pytest.mark.parametrize("family", RELATIVES)
def test_the_families_relatives(seeing, family):
    folder, oracle = seeing(family)
    with LLMPipeline(folder, **SMALL) as llm:
        oracle.check(THREE, llm.generate(THREE, plain_greedy(8)))
