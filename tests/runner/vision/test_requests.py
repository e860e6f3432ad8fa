"""What requests with images do to each other, and to contexts and slots."""

import gc
import threading
import weakref
from queue import SimpleQueue
from types import SimpleNamespace

import pytest

from runner import GenerationError, InvalidRequestError, LLMPipeline, Reply, StateError
from runner.engine.cost import Meter, StepCost, Work
from runner.engine.pacing import Pacer
from runner.model.vision.tower import Tower
from tests.e2e.worker import wait_until
from tests.images import image_part, text_part
from tests.oracle import engine_of, settled_stats
from tests.seeing import IMAGE, noise, plain_greedy, user

TEXT = [user("No picture here.")]


@pytest.fixture(scope="module")
def llm(seeing):
    with LLMPipeline(seeing("qwen3_vl")[0], dtype="float32", max_num_seqs=8) as llm:
        yield llm


@pytest.fixture
def oracle(seeing):
    return seeing("qwen3_vl")[1]


class HeldTower:
    """Each image waits in its first slice until `go` is set. `began` gets its size, and `ended` its error."""

    def __init__(self, monkeypatch):
        self.go, self.began, self.ended = threading.Event(), SimpleQueue(), SimpleQueue()
        encode = Tower.encode

        def held(tower, image, after_slice):
            self.began.put(image.size)
            self.go.wait()
            try:
                rows = encode(tower, image, after_slice)
            except Exception as error:
                self.ended.put(error)
                raise
            self.ended.put(None)
            return rows

        monkeypatch.setattr(Tower, "encode", held)
        monkeypatch.setattr("runner.model.vision.tower._SLICE_PRODUCTS", {"cpu": 1})


@pytest.fixture
def tower(monkeypatch):
    tower = HeldTower(monkeypatch)
    yield tower
    tower.go.set()


def test_other_requests_start_and_end_while_the_tower_works(llm, oracle, tower):
    system = {"role": "system", "content": "A system prompt that fills several blocks of the cache."}
    seeing, reading = [system, user(noise(20), "?")], [system, *TEXT]
    with llm.stream(seeing, plain_greedy(4)) as stream:
        tower.began.get()
        oracle.check(reading, llm.generate(reading, plain_greedy(4)))
        tower.go.set()
        oracle.check(seeing, Reply.from_chunks(stream))


def test_requests_take_turns_at_the_tower_an_image_at_a_time(llm, tower):
    album = [user(*(noise(seed, (16, 16)) for seed in range(21, 24)))]
    with (
        llm.stream(album, plain_greedy(1)) as first,
        llm.stream([user(noise(24))], plain_greedy(1)) as second,
    ):
        while settled_stats(llm).running < 2:
            pass
        tower.go.set()
        list(first), list(second)
    assert [tower.began.get() for _ in range(4)] == [(16, 16), (56, 40), (16, 16), (16, 16)]


def test_a_cancelled_request_stops_the_tower_and_frees_its_blocks(llm, oracle, tower):
    messages = [user(noise(25))]
    with llm.stream(messages, plain_greedy(4)):
        tower.began.get()
    assert settled_stats(llm).blocks_used == 0
    tower.go.set()
    assert tower.ended.get() is not None
    oracle.check(messages, llm.generate(messages, plain_greedy(4)))


def test_an_image_that_fails_in_the_tower_fails_only_its_request(llm, oracle, monkeypatch):
    broken, sound, encode = [user(noise(26, (24, 24)))], [user(noise(27))], Tower.encode

    def failing(tower, image, after_slice):
        if image.size == (24, 24):
            raise MemoryError
        return encode(tower, image, after_slice)

    with monkeypatch.context() as patch:
        patch.setattr(Tower, "encode", failing)
        first, second = llm.submit_all([llm.prepare(each, plain_greedy(4)) for each in (broken, sound)])
        with pytest.raises(GenerationError, match=r"reading an image failed \(MemoryError\)"):
            list(first)
        oracle.check(sound, Reply.from_chunks(second))
    oracle.check(broken, llm.generate(broken, plain_greedy(4)))


def test_features_are_shared_only_as_cached_prefixes_are(llm, encoded):
    image, counts = noise(28), []
    for opening, options in enumerate([{}, {}, {"cache_salt": "another"}, {"cache_prompt": False}]):
        llm.generate([user(str(opening), image, image)], plain_greedy(1), **options)
        counts.append(len(encoded))
    assert counts == [1, 1, 2, 3]
    assert engine_of(llm).loop.call(lambda: dict(engine_of(llm)._images._held)) == {}


def test_under_a_speed_promise_the_tower_rests_between_slices(llm, monkeypatch):
    features, rests = engine_of(llm)._images, []
    monkeypatch.setattr("runner.batching.images.time", SimpleNamespace(sleep=rests.append))
    monkeypatch.setattr(features, "_pacer", pacer := Pacer(StepCost(), Meter(), 256, 9.5))
    pacer.cost.rates, job = Work(steps=0.075), SimpleNamespace(is_cancelled=False)
    for streams in (3, 0):
        pacer.budget(streams, context=30)
        features._after_slice(job, 0.02)
    assert rests == [pytest.approx(0.06)], "the streams need three quarters of the time"


def test_a_data_url_is_the_same_as_its_pillow_image(llm, oracle):
    sent = [{"role": "user", "content": [image_part(noise(29)), text_part("?")]}]
    oracle.check([user(noise(29), "?")], llm.generate(sent, plain_greedy(4)))


def test_a_typed_placeholder_stays_text(llm):
    tokens = llm.tokenize([user("<|image_pad|>", noise(29))])
    assert tokens.count(IMAGE) == llm.tokenize([user(noise(29))]).count(IMAGE) == 35


def test_images_that_overfill_the_context_are_refused_before_any_is_resized(llm, encoded):
    with pytest.raises(InvalidRequestError, match="prompt is too long"):
        llm.generate([user(*[noise(29)] * 30)])
    assert not encoded


def test_truncation_drops_the_image_that_it_cuts(llm, encoded):
    messages = [user(noise(30), "between", noise(31, (32, 32)), "?")]
    whole = llm.tokenize(messages)
    after_first = whole.index(IMAGE) + 35
    params = plain_greedy(2, truncate_prompt_tokens=len(whole) - after_first + 10)
    assert llm.prepare(messages, params).prompt_token_ids == tuple(whole[after_first:])
    llm.generate(messages, params)
    assert [image.size for image in encoded] == [(32, 32)]


def test_a_context_keeps_its_images_through_forks_evictions_and_other_images(llm, oracle):
    first, second = [user(noise(32), "?")], [user(noise(33), "?")]
    with llm.context() as context:
        expected, _ = oracle.generate(first, 6)
        assert context.generate(first, plain_greedy(3)).token_ids == expected[:3]
        with context.fork() as fork:
            engine = engine_of(llm)
            engine.loop.call(lambda: engine._scheduler.remove(engine.contexts.sequences[fork._cache.id]))
            fork.eval(expected[3:4])
            assert fork.generate(None, plain_greedy(2)).token_ids == expected[4:]
        oracle.check(second, context.generate(second, plain_greedy(4)))


def test_a_context_is_not_cut_inside_an_image_nor_saved_with_one(llm):
    with llm.context() as context:
        context.generate([user("Look:", noise(34))], plain_greedy(1))
        start = context.tokens.index(IMAGE)
        with pytest.raises(InvalidRequestError, match=f"inside an image; keep at most {start} tokens"):
            context.truncate(start + 5)
        with pytest.raises(StateError, match="with images cannot be saved"):
            context.save_state()
        context.truncate(start)
        state, logits = context.save_state(), context.logits
        context.reset()
        context.load_state(state)
        assert context.logits.allclose(logits, atol=1e-4)


@pytest.fixture
def no_garbage_collection():
    gc.disable()
    yield
    gc.enable()


@pytest.mark.parametrize("read", [list, next], ids=["finished", "cancelled"])
def test_an_ended_requests_images_are_freed_at_once_though_a_slot_follows_it(
    llm, no_garbage_collection, read
):
    slot, request = llm.slot(), llm.prepare([user(noise(36), "?")], plain_greedy(20))
    image = weakref.ref(request._inputs.embeddings[0].image)
    with llm.submit(request) as stream:
        slot.assign(stream)
        read(stream)
    del request, stream
    llm.generate("The engine has let the first request go before it starts this one.", plain_greedy(2))
    wait_until(lambda: image() is None, "the image is freed", timeout=20)
    assert slot.n_decoded


def test_a_slot_with_images_is_not_saved_and_is_erased_whole(llm, tmp_path, encoded):
    slot, messages = llm.slot(), [user(noise(35), "?")]
    with llm.stream(messages, plain_greedy(2), cache_salt="slot") as stream:
        slot.assign(stream)
        list(stream)
    with pytest.raises(StateError, match="with images cannot be saved"):
        slot.save(tmp_path / "slot")
    slot.erase()
    assert llm.generate(messages, plain_greedy(2), cache_salt="slot").usage.cached_tokens == 0
    assert len(encoded) == 2
